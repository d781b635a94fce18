//! RabbitMQ's checks on `queue.declare` and `basic.consume`, in the order in which it applies them.

use leveret_wire::types::{AMQPValue, FieldTable};

use super::Queue;
use crate::{
    engine::access::Principal,
    model::{
        arguments::{
            self, MAX_EXPIRY, check_equivalent_argument, check_equivalent_field, format_value,
            get_argument, get_type_name,
        },
        clock::Millis,
        definition::{QueueDefinition, QueueKind},
        error::{Refusal, Resource},
        rules::ReleaseBehavior,
    },
};

const QUEUE_TYPE_ARGUMENT: &str = "x-queue-type";
pub(super) const INITIAL_OFFSET_ARGUMENT: &str = "x-stream-initial-offset";
pub(super) const MAX_INITIAL_OFFSET: i64 = (1 << 62) - 1;
const MAX_NAME_PREFIX_BYTES: usize = 64;
const QUEUE_KINDS: [QueueKind; 3] = [QueueKind::Classic, QueueKind::Quorum, QueueKind::Stream];

/// Returns the arguments that a queue of type `kind` accepts, in the order in which a redeclaration
/// compares them.
#[rustfmt::skip]
fn get_queue_argument_names(kind: QueueKind) -> &'static [&'static str] {
    match kind {
        QueueKind::Classic => &[
            "x-expires", "x-message-ttl", "x-dead-letter-exchange", "x-dead-letter-routing-key",
            "x-max-length", "x-max-length-bytes", "x-max-priority", "x-overflow", "x-queue-mode",
            "x-queue-version", "x-single-active-consumer", QUEUE_TYPE_ARGUMENT,
            "x-queue-master-locator", "x-queue-leader-locator",
        ],
        QueueKind::Quorum => &[
            "x-dead-letter-exchange", "x-dead-letter-routing-key", "x-dead-letter-strategy",
            "x-expires", "x-max-length", "x-max-length-bytes", "x-max-in-memory-length",
            "x-max-in-memory-bytes", "x-overflow", "x-single-active-consumer", QUEUE_TYPE_ARGUMENT,
            "x-quorum-initial-group-size", "x-delivery-limit", "x-message-ttl",
            "x-queue-leader-locator",
        ],
        QueueKind::Stream => &[
            "x-max-length-bytes", QUEUE_TYPE_ARGUMENT, "x-max-age",
            "x-stream-max-segment-size-bytes", "x-initial-cluster-size", "x-queue-leader-locator",
        ],
    }
}

fn get_consumer_argument_names(kind: QueueKind) -> &'static [&'static str] {
    match kind {
        QueueKind::Stream => &["x-stream-offset", "x-stream-filter", "x-stream-match-unfiltered"],
        _ => &["x-priority"],
    }
}

/// Iterates over the `names` that all releases accept for `kind`, and then over those of
/// `added_arguments` that are for `kind`.
fn iter_argument_names(
    kind: QueueKind,
    names: &'static [&'static str],
    added_arguments: &'static [&'static [(QueueKind, &'static str)]],
) -> impl Iterator<Item = &'static str> {
    let added_arguments = added_arguments.iter().copied().flatten();
    let added_names =
        added_arguments.filter(move |(owner, _)| *owner == kind).map(|(_, name)| name);
    names.iter().chain(added_names).copied()
}

/// The constraint on the value of one argument.
#[derive(Clone, Copy)]
enum ArgumentRule {
    Integer,
    /// The inclusive minimum and maximum, and the name of the error for a value above the maximum.
    Between(i64, i64, &'static str),
    Bool,
    /// The name of an exchange, or a routing key.
    Name,
    OneOf(&'static [&'static str], &'static str),
    MaxAge,
    QueueMode,
    QueueVersion,
    PlacementTag,
    StreamOffset,
}

const NON_NEGATIVE: ArgumentRule = ArgumentRule::Between(0, i64::MAX, "");
const POSITIVE: ArgumentRule = ArgumentRule::Between(1, i64::MAX, "");
pub(crate) const LEADER_LOCATORS: &[&str] =
    &["client-local", "balanced", "random", "least-leaders"];
pub(crate) const OVERFLOW_MODES: &[&str] = &["drop-head", "reject-publish", "reject-publish-dlx"];
pub(crate) const DEAD_LETTER_STRATEGIES: &[&str] = &["at-most-once", "at-least-once"];

const ARGUMENT_RULES: &[(&str, ArgumentRule)] = &[
    ("x-expires", ArgumentRule::Between(1, MAX_EXPIRY, "value_too_large")),
    ("x-message-ttl", ArgumentRule::Between(0, MAX_EXPIRY, "value_too_large")),
    ("x-dead-letter-exchange", ArgumentRule::Name),
    ("x-dead-letter-routing-key", ArgumentRule::Name),
    ("x-dead-letter-strategy", ArgumentRule::OneOf(DEAD_LETTER_STRATEGIES, "invalid_dlx_strategy")),
    ("x-max-length", NON_NEGATIVE),
    ("x-max-length-bytes", NON_NEGATIVE),
    ("x-max-in-memory-length", NON_NEGATIVE),
    ("x-max-in-memory-bytes", NON_NEGATIVE),
    ("x-max-priority", ArgumentRule::Between(0, 255, "max_value_exceeded")),
    ("x-overflow", ArgumentRule::OneOf(OVERFLOW_MODES, "invalid_overflow")),
    ("x-queue-mode", ArgumentRule::QueueMode),
    ("x-queue-version", ArgumentRule::QueueVersion),
    ("x-single-active-consumer", ArgumentRule::Bool),
    ("x-consumer-timeout", NON_NEGATIVE),
    ("x-consumer-disconnected-timeout", NON_NEGATIVE),
    ("x-quorum-initial-group-size", POSITIVE),
    ("x-max-age", ArgumentRule::MaxAge),
    ("x-stream-max-segment-size-bytes", NON_NEGATIVE),
    ("x-stream-filter-size-bytes", NON_NEGATIVE),
    (INITIAL_OFFSET_ARGUMENT, NON_NEGATIVE),
    ("x-initial-cluster-size", POSITIVE),
    ("x-queue-leader-locator", ArgumentRule::OneOf(LEADER_LOCATORS, "invalid_queue_locator_arg")),
    ("x-member-placement-tag", ArgumentRule::PlacementTag),
    ("x-priority", ArgumentRule::Integer),
    ("x-stream-offset", ArgumentRule::StreamOffset),
];

impl ArgumentRule {
    /// Checks `value` against this rule. The error is the cause in RabbitMQ's wording.
    fn check_value(self, value: &AMQPValue, behavior: &ReleaseBehavior) -> Result<(), String> {
        let parse_integer = || {
            let type_error = || format!("\"expected integer, got {}\"", get_type_name(value));
            arguments::as_integer(value).ok_or_else(type_error)
        };
        let parse_string =
            || arguments::as_string_bytes(value).ok_or_else(|| format_type_error(value));
        let require =
            |is_valid: bool, cause: &str| if is_valid { Ok(()) } else { Err(cause.to_owned()) };
        let formatted_value = format_value(value);
        match self {
            Self::Integer => parse_integer().map(drop),
            Self::Between(minimum, maximum, overflow_error) => match parse_integer()? {
                number @ ..0 => Err(format!("{{value_negative,{number}}}")),
                number if number < minimum => Err(format!("{{value_zero,{number}}}")),
                number => require(number <= maximum, &format!("{{{overflow_error},{number}}}")),
            },
            Self::Bool => {
                require(matches!(value, AMQPValue::Boolean(_)), &format_type_error(value))
            }
            Self::Name => require(parse_string()?.len() <= 255, "longer_than_255_bytes"),
            Self::OneOf(allowed_values, cause) => {
                parse_string().and(require(allowed_values.contains(&&*formatted_value), cause))
            }
            Self::MaxAge => require(parse_age(parse_string()?).is_some(), "invalid_max_age"),
            Self::QueueMode => require(
                matches!(parse_string()?, b"default" | b"lazy"),
                &format!("\"unsupported queue mode '{formatted_value}'\""),
            ),
            Self::QueueVersion => NON_NEGATIVE.check_value(value, behavior).and(require(
                (behavior.min_queue_version..=2).contains(&parse_integer()?),
                &format!("\"unsupported queue version '{formatted_value}'\""),
            )),
            Self::PlacementTag => {
                require(!parse_string()?.is_empty(), "invalid_member_placement_tag_arg")
            }
            Self::StreamOffset => require(
                super::stream::StreamOffset::parse(value).is_some(),
                &format!(
                    "{{invalid_stream_offset_arg,{{{},<<\"{formatted_value}\">>}}}}",
                    get_type_name(value)
                ),
            ),
        }
    }
}

fn format_type_error(value: &AMQPValue) -> String {
    format!("{{unacceptable_type,{}}}", get_type_name(value))
}

fn invalid_argument_error(name: &str, resource: Resource<'_>, cause: &str) -> Refusal {
    Refusal::precondition(format!("invalid arg '{name}' for {resource}: {cause}"))
}

/// Parses a duration such as `7D` into milliseconds.
pub(crate) fn parse_age(text: &[u8]) -> Option<Millis> {
    const DAY: Millis = 86_400_000;
    let (unit, digits) = text.split_last()?;
    let unit_durations = [365 * DAY, 30 * DAY, DAY, 3_600_000, 60_000, 1000];
    let unit_duration = unit_durations[b"YMDhms".iter().position(|symbol| symbol == unit)?];
    let count: Millis = str::from_utf8(digits).ok()?.parse().ok()?;
    (count > 0).then(|| count.saturating_mul(unit_duration))
}

pub(super) fn parse_queue_kind(table: &FieldTable) -> Result<QueueKind, String> {
    let Some(value) = get_argument(table, QUEUE_TYPE_ARGUMENT) else {
        return Ok(QueueKind::Classic);
    };
    arguments::as_string_bytes(value).ok_or_else(|| format_type_error(value))?;
    format_value(value).parse().map_err(|refusal: Refusal| format!("\"{}\"", refusal.reason()))
}

/// Sets a missing `x-queue-type` to the vhost's `default_kind`, or to `classic` if the queue is
/// transient or auto-delete.
pub(crate) fn apply_default_queue_type(queue: &mut QueueDefinition, default_kind: QueueKind) {
    if !queue.arguments.contains_key(QUEUE_TYPE_ARGUMENT) {
        let kind =
            if queue.durable && !queue.auto_delete { default_kind } else { QueueKind::Classic };
        queue
            .arguments
            .insert(QUEUE_TYPE_ARGUMENT.into(), AMQPValue::LongString(kind.as_str().into()));
    }
}

pub(crate) fn check_server_named_type(table: &FieldTable) -> Result<(), Refusal> {
    match parse_queue_kind(table) {
        Ok(kind @ (QueueKind::Quorum | QueueKind::Stream)) => Err(Refusal::precondition(format!(
            "Cannot declare a server-named queue for type rabbit_{}_queue",
            kind.as_str()
        ))),
        _ => Ok(()),
    }
}

/// Removes `x-name-prefix` from `queue`, and returns the prefix for the name of a server-named
/// queue.
pub(crate) fn take_name_prefix(
    queue: &mut QueueDefinition,
    behavior: &ReleaseBehavior,
) -> Result<String, Refusal> {
    let mut prefix = String::new();
    if behavior.has_name_prefix && queue.arguments.contains_key("x-name-prefix") {
        let mut remaining_arguments = queue.arguments.inner().clone();
        if let Some(value @ AMQPValue::LongString(_)) = remaining_arguments.remove("x-name-prefix")
        {
            prefix = format_value(&value).to_string();
        }
        queue.arguments = remaining_arguments.into();
    }
    if queue.name.is_empty() && prefix.len() > MAX_NAME_PREFIX_BYTES {
        return Err(Refusal::precondition(format!(
            "Queue name prefix '{prefix}' exceeds the {MAX_NAME_PREFIX_BYTES}-byte limit"
        )));
    }
    Ok(if prefix.is_empty() { "amq.gen-".into() } else { prefix + "-" })
}

/// Checks the values of the arguments that `kind` accepts, and then refuses the arguments that only
/// other queue types accept.
fn check_arguments(
    table: &FieldTable,
    kind: QueueKind,
    get_accepted_names: fn(QueueKind) -> &'static [&'static str],
    added_arguments: &'static [&'static [(QueueKind, &'static str)]],
    resource: Resource<'_>,
    behavior: &ReleaseBehavior,
) -> Result<(), Refusal> {
    let accepts_argument = |kind, name: &str| {
        iter_argument_names(kind, get_accepted_names(kind), added_arguments)
            .any(|accepted| accepted == name)
    };
    for (name, rule) in ARGUMENT_RULES {
        if let Some(value) = get_argument(table, name)
            && accepts_argument(kind, name)
            && !behavior.unvalidated_arguments.contains(name)
        {
            rule.check_value(value, behavior)
                .map_err(|cause| invalid_argument_error(name, resource, &cause))?;
            if *name == "x-dead-letter-routing-key" && !table.contains_key("x-dead-letter-exchange")
            {
                return Err(invalid_argument_error(
                    name,
                    resource,
                    "routing_key_but_no_dlx_defined",
                ));
            }
        }
    }
    let mut names = table.inner().keys().map(|name| name.as_str());
    match names.find(|name| {
        !accepts_argument(kind, name)
            && QUEUE_KINDS.iter().any(|other_kind| accepts_argument(*other_kind, name))
    }) {
        Some(name) => Err(Refusal::precondition(format!(
            "invalid arg '{name}' for {resource} of queue type rabbit_{}_queue",
            kind.as_str()
        ))),
        None => Ok(()),
    }
}

/// Checks the declaration of a queue that does not exist yet.
pub(crate) fn check_declaration(
    queue: &QueueDefinition,
    is_exclusive: bool,
    resource: Resource<'_>,
    behavior: &ReleaseBehavior,
) -> Result<(), Refusal> {
    let table = &queue.arguments;
    let kind = parse_queue_kind(table)
        .map_err(|cause| invalid_argument_error(QUEUE_TYPE_ARGUMENT, resource, &cause))?;
    check_arguments(
        table,
        kind,
        get_queue_argument_names,
        behavior.added_queue_arguments,
        resource,
        behavior,
    )?;
    arguments::encode_table(table)?;
    let get_integer = |name| get_argument(table, name).and_then(arguments::as_integer);

    behavior
        .check_deprecated_feature("transient_nonexcl_queues", !queue.durable && !is_exclusive)?;
    behavior.check_deprecated_feature(
        "queue_master_locator",
        table.contains_key("x-queue-master-locator"),
    )?;
    let properties = [
        ("auto-delete", queue.auto_delete),
        ("exclusive-owner", is_exclusive),
        ("non-durable", !queue.durable),
    ];
    if kind != QueueKind::Classic
        && let Some((property, _)) = properties.iter().find(|(_, is_set)| *is_set)
    {
        return Err(Refusal::precondition(format!("invalid property '{property}' for {resource}")));
    }
    if kind == QueueKind::Stream {
        let (segment_size_argument, filter_size_argument) =
            ("x-stream-max-segment-size-bytes", "x-stream-filter-size-bytes");
        if get_integer(segment_size_argument).is_some_and(|size| size > 3_000_000_000) {
            return Err(Refusal::precondition(format!(
                "Exceeded max value for {segment_size_argument}"
            )));
        }
        let min_segment_size = behavior.min_stream_segment_bytes;
        if get_integer(segment_size_argument).is_some_and(|size| size < min_segment_size) {
            return Err(Refusal::precondition(format!(
                "Value for {segment_size_argument} is below the minimum of {min_segment_size}"
            )));
        }
        if behavior.adds_queue_argument(INITIAL_OFFSET_ARGUMENT)
            && get_integer(INITIAL_OFFSET_ARGUMENT)
                .is_some_and(|offset| offset > MAX_INITIAL_OFFSET)
        {
            return Err(Refusal::precondition(format!(
                "Exceeded max value for {INITIAL_OFFSET_ARGUMENT}"
            )));
        }
        if table.contains_key(filter_size_argument)
            && !matches!(get_integer(filter_size_argument), Some(16..=255))
        {
            return Err(Refusal::precondition(format!(
                "Invalid value for  {filter_size_argument}"
            )));
        }
    }
    Ok(())
}

impl Queue {
    pub(crate) fn check_exclusive_access(&self, principal: &Principal) -> Result<(), Refusal> {
        self.check_owner(self.owner.and(principal.connection))
    }

    fn check_owner(&self, owner: Option<u64>) -> Result<(), Refusal> {
        if self.owner == owner {
            return Ok(());
        }
        Err(Refusal::locked(format!(
            "cannot obtain exclusive access to locked {}. It could be originally declared on \
             another connection or the exclusive property value does not match that of the \
             original declaration.",
            self.resource()
        )))
    }

    /// Checks that a redeclaration with `requested` and `owner` is equivalent to this queue.
    pub(crate) fn check_equivalent(
        &self,
        requested: &QueueDefinition,
        owner: Option<u64>,
    ) -> Result<(), Refusal> {
        let (resource, current) = (self.resource(), &self.definition);
        self.check_owner(owner)?;
        check_equivalent_field("durable", resource, requested.durable, current.durable)?;
        check_equivalent_field(
            "auto_delete",
            resource,
            requested.auto_delete,
            current.auto_delete,
        )?;
        let (kind, behavior) = (self.settings.kind, self.behavior());
        let parse_max_age = |queue: &QueueDefinition| {
            get_argument(&queue.arguments, "x-max-age")
                .and_then(arguments::as_string_bytes)
                .and_then(parse_age)
        };
        let has_equal_max_age = behavior.normalizes_max_age
            && parse_max_age(current).is_some_and(|age| parse_max_age(requested) == Some(age));
        iter_argument_names(kind, get_queue_argument_names(kind), behavior.added_queue_arguments)
            .filter(|name| !(has_equal_max_age && *name == "x-max-age"))
            .try_for_each(|name| {
                check_equivalent_argument(name, resource, &requested.arguments, &current.arguments)
            })
    }

    /// Performs the checks on a new consumer that do not need the queue's lock.
    pub(super) fn check_consumer(
        &self,
        registration: &super::ConsumerRegistration,
    ) -> Result<(), Refusal> {
        let (resource, kind, behavior) = (self.resource(), self.settings.kind, self.behavior());
        check_arguments(
            &registration.arguments,
            kind,
            get_consumer_argument_names,
            behavior.added_consumer_arguments,
            resource,
            behavior,
        )?;
        if kind == QueueKind::Stream && registration.prefetch == 0 {
            let reason = format!("consumer prefetch count is not set for stream {resource}");
            return Err(Refusal::precondition(reason));
        }
        if kind == QueueKind::Stream && registration.no_ack {
            let reason = format!("automatic acknowledgement not supported by stream {resource}");
            return Err(Refusal::not_implemented(reason));
        }
        if kind != QueueKind::Classic && registration.channel.limiter.is_active() {
            return Err(Refusal::not_implemented(format!(
                "{resource} does not support global qos"
            )));
        }
        Ok(())
    }
}
