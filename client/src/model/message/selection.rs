//! Decides which declared message type a received message has, from its type header, its `type`
//! property, Spring's `__TypeId__` header and its routing key. The payload is never inspected,
//! because one type's payload can be valid for another.

use std::borrow::Cow;

use leveret_wire::{Text, Value};
use smallvec::SmallVec;

use super::{
    Message,
    descriptor::MessageDescriptor,
    type_name::{NameMatch, compare_names, is_same_except_for_version},
};
use crate::{
    envelope::Envelope,
    error::{BoxError, Result},
};

const SPRING_TYPE_HEADER: &str = "__TypeId__";
/// The alias that accepts every type name.
const ANY_TYPE: &str = "*";

/// Decodes one variant of an enum of messages.
pub(crate) type VariantDecoder<M> = fn(&Envelope) -> Result<M, BoxError>;

/// How well one declared type matches a message.
#[derive(Clone, Copy, Default)]
struct Candidate {
    variant_index: usize,
    name: &'static str,
    /// `None` if no type header is declared, or the message lacks that header.
    header_match: Option<NameMatch>,
    name_match: NameMatch,
    accepts_any_type: bool,
    matches_key: bool,
    /// The exchange routes by key, and the matched key template has literal text.
    is_identified_by_key: bool,
}

/// Fails if the message is marked as a type other than `M`.
#[inline]
pub fn check_message_type<M: Message>(envelope: &Envelope) -> Result<(), BoxError> {
    let descriptor = &M::DESCRIPTOR;
    let is_accepted = match envelope.properties().message_type() {
        Some(received) => received == descriptor.name,
        None => !descriptor.has_explicit_name,
    };
    if is_accepted && descriptor.type_header.is_none() {
        return Ok(());
    }
    select_variants(descriptor, envelope).map(drop)
}

/// Decodes the variant of `M` that the message is marked as. `decoders` has one entry per variant.
pub fn decode_variant<M: Message>(
    envelope: &Envelope,
    decoders: &[VariantDecoder<M>],
) -> Result<M, BoxError> {
    let mut result = None;
    for index in select_variants(&M::DESCRIPTOR, envelope)? {
        let Some(decode) = decoders.get(index) else { continue };
        result = match (result, decode(envelope)) {
            (Some(Ok(_)), Ok(_)) => {
                let markers = describe_markers(&M::DESCRIPTOR, envelope);
                return Err(format!("several variants match {markers}").into());
            }
            (Some(Ok(message)), Err(_)) => Some(Ok(message)),
            (_, latest_result) => Some(latest_result),
        };
    }
    result.unwrap_or_else(|| Err("the enum has no variants".into()))
}

/// Returns the indexes of the best-matching variants of `descriptor`, or an error if none matches.
fn select_variants(
    descriptor: &MessageDescriptor,
    envelope: &Envelope,
) -> Result<SmallVec<[usize; 4]>, BoxError> {
    let message_type = envelope.properties().message_type().filter(|name| *name != "");
    // Spring sends a Java class name, which a Rust type's default name is not expected to equal.
    let is_single_type = !descriptor.name.is_empty();
    let spring_type = envelope
        .header(SPRING_TYPE_HEADER)
        .and_then(Value::as_bytes)
        .filter(|_| descriptor.has_explicit_name || !is_single_type);
    let type_names = [message_type.map(Text::as_bytes), spring_type];

    let mut candidates = SmallVec::new();
    for (variant_index, variant) in descriptor.variants.iter().enumerate() {
        let inherited = Candidate { variant_index, ..Candidate::default() };
        let (inherited, header) = match_names(descriptor, inherited, None, &type_names, envelope);
        collect_candidates(variant, inherited, header, &type_names, envelope, &mut candidates);
    }
    candidates.retain(|candidate| candidate.header_match != Some(NameMatch::None));

    let iterate_key_matches = || {
        candidates.iter().filter(|candidate| candidate.matches_key).map(|candidate| candidate.name)
    };
    let is_key_unique = iterate_key_matches().min() == iterate_key_matches().max();
    // A routing key cannot override a type name that indicates a different type.
    let has_contradicting_name = |candidate: &Candidate| match message_type {
        Some(received) => is_same_except_for_version(received.as_bytes(), candidate.name),
        None => is_single_type,
    };
    let is_eligible = |candidate: &&Candidate| {
        let has_type_name =
            message_type.is_some() || spring_type.is_some() && candidate.header_match.is_none();
        match has_type_name && !candidate.accepts_any_type {
            _ if candidate.name_match > NameMatch::None => true,
            true => {
                candidate.is_identified_by_key
                    && is_key_unique
                    && !has_contradicting_name(candidate)
            }
            false => is_single_type || candidate.matches_key || candidate.header_match.is_some(),
        }
    };
    let get_score = |candidate: &Candidate| {
        (candidate.name_match, candidate.header_match, candidate.matches_key)
    };
    let iterate_eligible = || candidates.iter().filter(is_eligible);
    let Some(best_score) = iterate_eligible().map(get_score).max() else {
        let expected: Vec<&str> =
            descriptor.collect_leaves().iter().map(|leaf| leaf.name).collect();
        let markers = describe_markers(descriptor, envelope);
        return Err(format!(
            "unknown message type: {markers}; expected one of {expected:?}, or a name that is \
             listed in `aliases(..)`"
        )
        .into());
    };
    let mut indexes: SmallVec<_> = iterate_eligible()
        .filter(|candidate| get_score(candidate) == best_score)
        .map(|candidate| candidate.variant_index)
        .collect();
    indexes.dedup();
    Ok(indexes)
}

/// The value of a declared type header.
type HeaderValue<'a> = Option<Cow<'a, [u8]>>;

/// Appends one candidate for each leaf of `descriptor`. A leaf inherits the names of its ancestors.
fn collect_candidates<'a>(
    descriptor: &MessageDescriptor,
    inherited: Candidate,
    header: HeaderValue<'a>,
    type_names: &[Option<&[u8]>],
    envelope: &'a Envelope,
    candidates: &mut SmallVec<[Candidate; 8]>,
) {
    let (candidate, header) = match_names(descriptor, inherited, header, type_names, envelope);
    for variant in descriptor.variants {
        collect_candidates(variant, candidate, header.clone(), type_names, envelope, candidates);
    }
    if descriptor.variants.is_empty() {
        let matches_key = descriptor.matches_routing_key(envelope.routing_key().as_bytes());
        let is_identified_by_key =
            matches_key && envelope.exchange() != "" && descriptor.has_identifying_key();
        candidates.push(Candidate { matches_key, is_identified_by_key, ..candidate });
    }
}

/// Updates `candidate` with the name, aliases and type header of `descriptor` itself.
fn match_names<'a>(
    descriptor: &MessageDescriptor,
    mut candidate: Candidate,
    header: HeaderValue<'a>,
    type_names: &[Option<&[u8]>],
    envelope: &'a Envelope,
) -> (Candidate, HeaderValue<'a>) {
    let header = descriptor.type_header.and_then(|name| read_header(envelope, name)).or(header);
    let compare_with_declared = |received: &[u8]| {
        let declared =
            descriptor.aliases.iter().chain([&descriptor.name]).filter(|name| !name.is_empty());
        declared.map(|name| compare_names(received, name)).max().unwrap_or_default()
    };
    if !descriptor.name.is_empty() {
        candidate.name = descriptor.name;
    }
    candidate.accepts_any_type |= descriptor.aliases.contains(&ANY_TYPE);
    candidate.header_match =
        candidate.header_match.max(header.as_deref().map(compare_with_declared));
    for received in type_names.iter().flatten() {
        candidate.name_match = candidate.name_match.max(compare_with_declared(received));
    }
    (candidate, header)
}

/// Reads the header `name` as text. A schema version is often an integer.
fn read_header<'a>(envelope: &'a Envelope, name: &str) -> HeaderValue<'a> {
    Some(match envelope.header(name)? {
        Value::Void => return None,
        Value::F64(number) => number.to_string().into_bytes().into(),
        value => match value.as_i64() {
            Some(number) => number.to_string().into_bytes().into(),
            None => value.as_bytes().unwrap_or_default().into(),
        },
    })
}

/// Lists the parts of the message that indicate its type, for an error message.
fn describe_markers(descriptor: &MessageDescriptor, envelope: &Envelope) -> String {
    let headers =
        descriptor.type_header.into_iter().chain([SPRING_TYPE_HEADER]).filter_map(|name| {
            Some(format!("{name}={:?}", String::from_utf8_lossy(&read_header(envelope, name)?)))
        });
    let message_type = envelope.properties().message_type().map(|name| format!("type={name:?}"));
    let routing_key = format!("routing_key={:?}", envelope.routing_key());
    headers.chain(message_type).chain([routing_key]).collect::<Vec<_>>().join(", ")
}
