//! The keys of a policy: their valid values, the queue types that support them, and their precedence.

use leveret_wire::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

use crate::{
    engine::queue::{DEAD_LETTER_STRATEGIES, LEADER_LOCATORS, OVERFLOW_MODES, parse_age},
    model::{
        arguments,
        definition::QueueKind,
        error::Refusal,
        policy::{Policy, PolicyDefinition, PolicyKind},
    },
};

/// The constraint on the value of one key.
#[derive(Clone, Copy)]
enum ValueRule {
    /// An integer between the inclusive minimum and maximum.
    Between(i64, i64),
    /// The name of an exchange, or a routing key.
    Name,
    OneOf(&'static [&'static str]),
    Age,
}

const NON_NEGATIVE: ValueRule = ValueRule::Between(0, i64::MAX);
const POSITIVE: ValueRule = ValueRule::Between(1, i64::MAX);

/// The keys that both kinds of policy accept.
const OPERATOR_KEYS: &[(&str, ValueRule)] = &[
    ("delivery-limit", ValueRule::Between(i64::MIN, i64::MAX)),
    ("expires", POSITIVE),
    ("max-in-memory-bytes", NON_NEGATIVE),
    ("max-in-memory-length", NON_NEGATIVE),
    ("max-length", NON_NEGATIVE),
    ("max-length-bytes", NON_NEGATIVE),
    ("message-ttl", NON_NEGATIVE),
    ("overflow", ValueRule::OneOf(OVERFLOW_MODES)),
    ("queue-version", ValueRule::Between(1, 2)),
    ("target-group-size", POSITIVE),
];

/// The keys that an operator policy does not accept.
const REGULAR_KEYS: &[(&str, ValueRule)] = &[
    ("alternate-exchange", ValueRule::Name),
    ("consumer-timeout", NON_NEGATIVE),
    ("dead-letter-exchange", ValueRule::Name),
    ("dead-letter-routing-key", ValueRule::Name),
    ("dead-letter-strategy", ValueRule::OneOf(DEAD_LETTER_STRATEGIES)),
    ("initial-cluster-size", NON_NEGATIVE),
    ("max-age", ValueRule::Age),
    ("queue-leader-locator", ValueRule::OneOf(LEADER_LOCATORS)),
    (
        "queue-master-locator",
        ValueRule::OneOf(&["balanced", "client-local", "min-masters", "random"]),
    ),
    ("queue-mode", ValueRule::OneOf(&["default", "lazy"])),
    ("stream-filter-size-bytes", ValueRule::Between(16, 255)),
    ("stream-max-segment-size-bytes", ValueRule::Between(0, 3_000_000_000)),
];

/// The keys with which a policy matches only classic queues.
#[rustfmt::skip]
const CLASSIC_ONLY_KEYS: &[&str] = &[
    "ha-mode", "ha-params", "ha-promote-on-failure", "ha-promote-on-shutdown", "ha-sync-mode",
    "max-priority", "queue-master-locator", "queue-mode",
];
#[rustfmt::skip]
const QUORUM_ONLY_KEYS: &[&str] = &[
    "dead-letter-strategy", "delivery-limit", "max-in-memory-bytes", "max-in-memory-length",
    "target-group-size",
];
const STREAM_ONLY_KEYS: &[&str] =
    &["initial-cluster-size", "max-age", "stream-max-segment-size-bytes"];
#[rustfmt::skip]
const NON_STREAM_KEYS: &[&str] = &[
    "dead-letter-exchange", "dead-letter-routing-key", "expires", "max-length", "message-ttl",
    "overflow",
];

impl ValueRule {
    /// Checks `value` against this rule. The error describes the valid values.
    fn check_value(self, value: &Value) -> Result<(), String> {
        let text = value.as_str();
        let (is_valid, expected) = match self {
            Self::Between(minimum, maximum) => (
                value.as_i64().is_some_and(|number| (minimum..=maximum).contains(&number)),
                match (minimum, maximum) {
                    (i64::MIN, _) => "an integer".into(),
                    (_, i64::MAX) => format!("an integer of at least {minimum}"),
                    _ => format!("an integer from {minimum} to {maximum}"),
                },
            ),
            Self::Name => {
                (text.is_some_and(|text| text.len() <= 255), "a string of at most 255 bytes".into())
            }
            Self::OneOf(allowed_values) => (
                text.is_some_and(|text| allowed_values.contains(&text)),
                format!("one of {}", allowed_values.join(", ")),
            ),
            Self::Age => (
                text.and_then(|text| parse_age(text.as_bytes())).is_some(),
                "a duration such as 7D, in the unit Y, M, D, h, m or s".into(),
            ),
        };
        if is_valid { Ok(()) } else { Err(expected) }
    }
}

fn find_rule(rules: &[(&str, ValueRule)], key: &str) -> Option<ValueRule> {
    rules.iter().find(|(name, _)| *name == key).map(|(_, rule)| *rule)
}

fn find_any_rule(key: &str) -> Option<ValueRule> {
    find_rule(OPERATOR_KEYS, key).or_else(|| find_rule(REGULAR_KEYS, key))
}

/// Checks the known keys of `policy` and their values.
pub(super) fn check_values(policy: &Policy) -> Result<(), Refusal> {
    if policy.definition.is_empty() {
        return Err(Refusal::precondition("no policy provided: the definition has no keys"));
    }
    policy.definition.iter().try_for_each(|(key, value)| {
        if policy.kind == PolicyKind::Operator && find_rule(REGULAR_KEYS, key).is_some() {
            return Err(Refusal::precondition(format!("an operator policy cannot set '{key}'")));
        }
        find_any_rule(key).map_or(Ok(()), |rule| rule.check_value(value)).map_err(|expected| {
            Refusal::precondition(format!("the policy key '{key}' must be {expected}, got {value}"))
        })
    })
}

/// Returns the keys of `policy` that RabbitMQ without plugins does not accept.
pub(crate) fn list_unknown_keys(policy: &Policy) -> Vec<&str> {
    policy
        .definition
        .keys()
        .map(String::as_str)
        .filter(|key| find_any_rule(key).is_none())
        .collect()
}

pub(crate) fn check_no_unknown_keys(policy: &Policy) -> Result<(), Refusal> {
    match list_unknown_keys(policy).as_slice() {
        [] => Ok(()),
        keys => Err(Refusal::precondition(format!("{keys:?} are not recognised policy settings"))),
    }
}

/// Returns whether a queue of type `kind` supports every key of `definition`. Otherwise the whole
/// policy does not match that queue.
pub(super) fn supports_all_keys(kind: QueueKind, definition: &PolicyDefinition) -> bool {
    let unsupported_keys: &[&[&str]] = match kind {
        QueueKind::Classic => &[QUORUM_ONLY_KEYS, STREAM_ONLY_KEYS],
        QueueKind::Quorum => &[CLASSIC_ONLY_KEYS, STREAM_ONLY_KEYS],
        QueueKind::Stream => &[CLASSIC_ONLY_KEYS, QUORUM_ONLY_KEYS, NON_STREAM_KEYS],
    };
    !definition.keys().any(|key| unsupported_keys.iter().any(|keys| keys.contains(&key.as_str())))
}

/// Returns the lower of two limits. A negative limit, which `delivery-limit` allows, is unlimited.
fn select_lower_limit(first: i64, second: i64) -> i64 {
    if first < 0 || second < 0 { first.max(second) } else { first.min(second) }
}

pub(super) fn merge_operator_definition(
    definition: &mut PolicyDefinition,
    operator_definition: &PolicyDefinition,
) {
    for (key, operator_value) in operator_definition {
        let numbers = definition.get(key).and_then(Value::as_i64).zip(operator_value.as_i64());
        let merged_value = match (key.as_str(), numbers) {
            ("queue-version", _) | (_, None) => operator_value.clone(),
            ("target-group-size", Some((first, second))) => first.max(second).into(),
            (_, Some((first, second))) => select_lower_limit(first, second).into(),
        };
        definition.insert(key.clone(), merged_value);
    }
}

/// Returns the effective arguments of a queue of type `kind`: `declared_arguments`, merged with
/// each key of `definition` as the argument `x-KEY`.
pub(crate) fn resolve_queue_arguments(
    kind: QueueKind,
    declared_arguments: &FieldTable,
    definition: &PolicyDefinition,
) -> FieldTable {
    let mut resolved_arguments = declared_arguments.clone();
    for (key, value) in definition.iter().filter(|(key, _)| find_any_rule(key).is_some()) {
        let name = format!("x-{key}");
        let has_precedence = match kind {
            QueueKind::Classic => false,
            QueueKind::Quorum => key == "overflow",
            QueueKind::Stream => key != "consumer-timeout",
        };
        let argument =
            arguments::get_argument(declared_arguments, &name).filter(|_| !has_precedence);
        let resolved_value = match (value.as_i64(), value.as_str()) {
            (Some(limit), _) => AMQPValue::LongLongInt(
                argument
                    .and_then(arguments::as_integer)
                    .map_or(limit, |declared_limit| select_lower_limit(limit, declared_limit)),
            ),
            (_, Some(text)) if argument.is_none() => AMQPValue::LongString(text.as_bytes().into()),
            _ => continue,
        };
        resolved_arguments.insert(ShortString::truncated(name), resolved_value);
    }
    resolved_arguments
}
