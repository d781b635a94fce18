//! The index of an `x-consistent-hash` exchange, which selects one binding for each message by
//! weighted rendezvous hashing.
//!
//! Invariant: the selected destination depends only on the hashed value and on the destinations'
//! names and weights. RabbitMQ's ring also depends on the order of the bindings, which neither the
//! store nor a definitions file preserves. The hash functions must never change, because an upgrade
//! would then move a key to another queue while its earlier messages are still in the previous one.

use std::{num::IntErrorKind, sync::Arc};

use foldhash::HashMap;
use leveret_wire::{Property, Value, types::FieldTable};
use sha2::{Digest, Sha256};

use super::ActiveBinding;
use crate::model::{arguments, error::Refusal, message::Message};

/// The largest binding weight, as in RabbitMQ 4.2.9.
const MAX_WEIGHT: i32 = 10_000;
/// The properties that the argument `hash-property` can name.
const HASHABLE_PROPERTIES: [Property; 3] =
    [Property::CorrelationId, Property::MessageId, Property::Timestamp];

/// The part of a message that the exchange hashes.
#[derive(Debug)]
enum HashInput {
    RoutingKey,
    Header(Box<[u8]>),
    Property(Property),
}

impl HashInput {
    /// Parses the exchange arguments `hash-header` and `hash-property`.
    fn from_arguments(table: &FieldTable) -> Result<Self, Refusal> {
        let get_string = |name| {
            let Some(value) = arguments::get_argument(table, name) else { return Ok(None) };
            arguments::as_string_bytes(value).map(Some).ok_or_else(|| {
                let type_name = arguments::get_type_name(value);
                Refusal::precondition(format!(
                    "invalid type '{type_name}' for arg '{name}'; expected longstr"
                ))
            })
        };
        match (get_string("hash-header")?, get_string("hash-property")?) {
            (None, None) => Ok(Self::RoutingKey),
            (Some(name), None) => Ok(Self::Header(name.into())),
            (None, Some(name)) => HASHABLE_PROPERTIES
                .into_iter()
                .find(|property| property.name().as_bytes() == name)
                .map(Self::Property)
                .ok_or_else(|| {
                    let name = String::from_utf8_lossy(name);
                    Refusal::precondition(format!("Unsupported property: {name}"))
                }),
            (Some(_), Some(_)) => {
                Err(Refusal::precondition("hash-header and hash-property are mutually exclusive"))
            }
        }
    }

    /// All messages that lack the header or property have the same hash.
    fn hash_message(&self, message: &Message) -> u64 {
        match self {
            Self::RoutingKey => hash_bytes(message.routing_key()),
            Self::Header(name) => message.properties().headers().get(name).map_or(0, hash_value),
            Self::Property(property) => message.properties().get(*property).map_or(0, hash_bytes),
        }
    }
}

/// The values of one binding that its score is computed from.
#[derive(Debug)]
struct Candidate {
    destination_hash: u64,
    weight: f64,
}

impl Candidate {
    /// Returns the score for `message_hash`. The probability that it is the highest one is
    /// proportional to `weight`.
    fn compute_score(&self, message_hash: u64) -> f64 {
        // This is SplitMix64's finalizer, which makes the candidates' scores independent.
        let mut bits = message_hash ^ self.destination_hash;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^= bits >> 31;
        let uniform_sample = bits as f64 / u64::MAX as f64;
        uniform_sample.ln() / self.weight
    }
}

#[derive(Debug)]
pub(super) struct ConsistentHashIndex {
    input: HashInput,
    /// Bindings to the same destination have the same `destination_hash`, so only the highest of
    /// their weights has an effect.
    candidates: HashMap<Arc<ActiveBinding>, Candidate>,
}

impl ConsistentHashIndex {
    /// `exchange_arguments` must have passed [`check_consistent_hash_arguments`].
    pub(super) fn new(exchange_arguments: &FieldTable) -> Self {
        let input = HashInput::from_arguments(exchange_arguments).unwrap_or(HashInput::RoutingKey);
        Self { input, candidates: HashMap::default() }
    }

    /// The key of `binding` must have passed [`parse_binding_weight`].
    pub(super) fn insert(&mut self, binding: &Arc<ActiveBinding>) {
        let Ok(weight) = parse_binding_weight(&binding.key) else { return };
        let destination = format!("{} {}", binding.destination.kind(), binding.destination.name());
        let destination_hash = hash_bytes(destination.as_bytes());
        self.candidates
            .insert(binding.clone(), Candidate { destination_hash, weight: weight.into() });
    }

    pub(super) fn remove(&mut self, binding: &ActiveBinding) {
        self.candidates.remove(binding);
    }

    /// Returns the binding with the highest score for `message`, or `None` if there are no
    /// bindings.
    pub(super) fn select_binding(&self, message: &Message) -> Option<&ActiveBinding> {
        let message_hash = self.input.hash_message(message);
        self.candidates
            .iter()
            .map(|(binding, candidate)| (binding, candidate.compute_score(message_hash)))
            .max_by(|(_, left_score), (_, right_score)| left_score.total_cmp(right_score))
            .map(|(binding, _)| binding.as_ref())
    }
}

/// Returns the first 64 bits of the SHA-256 digest. Unlike the hashers of hash maps, it is the same
/// in every process and release.
fn hash_bytes(bytes: &[u8]) -> u64 {
    Sha256::digest(bytes)[..8].iter().fold(0, |hash, byte| hash << 8 | u64::from(*byte))
}

/// Hashes a header value. As in RabbitMQ, the width of a number is ignored, a string equals a byte
/// array, and only the first element of an array or table counts.
fn hash_value(value: Value<'_>) -> u64 {
    let hash_number = |bits: u64| hash_bytes(&bits.to_be_bytes());
    match value {
        Value::Void => 0,
        Value::String(text) => hash_bytes(text.as_bytes()),
        Value::Bytes(bytes) => hash_bytes(bytes),
        Value::Array(array) => array.iter().next().map_or(0, hash_value),
        Value::Table(table) => table.iter().next().map_or(0, |(_, value)| hash_value(value)),
        Value::Bool(flag) => hash_number(flag.into()),
        Value::F32(number) => hash_number(f64::from(number).to_bits()),
        Value::F64(number) => hash_number(number.to_bits()),
        Value::Decimal(number) => hash_number(number.value.into()),
        Value::Timestamp(seconds) => hash_number(seconds),
        integer => hash_number(integer.as_i64().unwrap_or(0).cast_unsigned()),
    }
}

/// Checks the arguments of a new `x-consistent-hash` exchange.
pub(crate) fn check_consistent_hash_arguments(table: &FieldTable) -> Result<(), Refusal> {
    HashInput::from_arguments(table).map(drop)
}

/// Parses the key of a binding whose source is an `x-consistent-hash` exchange.
pub(crate) fn parse_binding_weight(key: &str) -> Result<i32, Refusal> {
    let requirement = match key.parse::<i32>().map_err(|error| *error.kind()) {
        Ok(weight @ 1..=MAX_WEIGHT) => return Ok(weight),
        Ok(..=0) | Err(IntErrorKind::NegOverflow) => "be greater than 0".into(),
        Ok(_) | Err(IntErrorKind::PosOverflow) => format!("not exceed {MAX_WEIGHT}"),
        Err(_) if key.is_empty() => "be an integer: <<>>".into(),
        Err(_) => format!("be an integer: <<\"{key}\">>"),
    };
    Err(Refusal::precondition(format!("The binding key must {requirement}")))
}
