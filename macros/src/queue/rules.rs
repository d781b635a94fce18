//! Validates the combination of a queue's options against RabbitMQ's restrictions.

use crate::{attrs::Attrs, context::Context};

/// The options that quorum queues and streams do not support.
const CLASSIC_ONLY_OPTIONS: [&str; 5] =
    ["exclusive", "server_named", "auto_delete", "transient", "max_priority"];
/// The further options that streams do not support.
const NON_STREAM_OPTIONS: [&str; 7] = [
    "message_ttl",
    "expires",
    "max_length",
    "overflow",
    "dead_letter",
    "single_active_consumer",
    "retry",
];
/// Pairs of an option and the option that it requires.
const OPTION_DEPENDENCIES: [(&str, &str); 3] =
    [("delivery_limit", "quorum"), ("max_age", "stream"), ("dead_letter_key", "dead_letter")];

/// Reports missing options, and options that cannot be combined.
pub(super) fn validate_options(context: &Context<'_>, attrs: &Attrs<'_>) {
    // After an earlier error, an option that appears to be missing may only be misspelled.
    if !context.has_errors() {
        if attrs.find_option("name").or(attrs.find_option("server_named")).is_none() {
            context.report_error(
                &context.input.ident,
                "a queue requires `#[amqp(name = \"...\")]` or `#[amqp(server_named)]`",
            );
        }
        for (option, required_option) in OPTION_DEPENDENCIES {
            if let (Some(option_ident), None) =
                (attrs.find_option(option), attrs.find_option(required_option))
            {
                context.report_error(
                    option_ident,
                    format_args!(
                        "RabbitMQ rejects `{option}` without `{required_option}`; add `{required_option}` or remove `{option}`"
                    ),
                );
            }
        }
    }
    attrs.forbid_combination("name", "server_named", "remove one of the options");
    attrs.forbid_combination(
        "delivery_limit",
        "default_delivery_limit",
        "remove one of the options",
    );
    attrs.forbid_combination(
        "server_named",
        "retry",
        "the delay queues require a fixed queue name to return messages to",
    );
    for (first, second) in [("classic", "quorum"), ("classic", "stream"), ("quorum", "stream")] {
        attrs.forbid_combination(first, second, "a queue has exactly one type");
    }
    for kind in ["quorum", "stream"] {
        for option in CLASSIC_ONLY_OPTIONS {
            attrs.forbid_combination(
                kind,
                option,
                "RabbitMQ supports the option only for classic queues",
            );
        }
    }
    for option in NON_STREAM_OPTIONS {
        attrs.forbid_combination(
            "stream",
            option,
            "a stream retains every message until `max_age` or `max_bytes` is exceeded",
        );
    }
}
