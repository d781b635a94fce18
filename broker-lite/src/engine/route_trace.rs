//! Tracing of a message's route, with the reason for each exchange that does not route it.

use std::fmt;

use leveret_wire::Text;

use crate::{
    engine::vhost::{Exchange, RoutingStep, Topology},
    model::{
        definition::{Binding, ExchangeKind},
        message::Message,
    },
};

/// The maximum number of unmatched bindings that one explanation lists.
const MAX_LISTED_BINDINGS: usize = 10;

/// The route of one message. Its `Display` output is a sentence.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Route {
    /// The names of the queues that the message reaches, sorted.
    pub queues: Vec<String>,
    /// The bindings that the message matches.
    pub bindings: Vec<Binding>,
    /// An explanation for each exchange that does not route the message.
    pub dead_ends: Vec<String>,
}

impl Route {
    pub(crate) fn trace_message(
        topology: &Topology,
        exchange: &Exchange,
        message: &Message,
    ) -> Self {
        let (mut route, mut matched_bindings) = (Self::default(), Vec::new());
        topology.route_message(exchange, message, |step| match step {
            RoutingStep::Queue(queue) => route.queues.push(queue.definition.name.clone()),
            RoutingStep::Matched(binding) => matched_bindings.push(binding),
            RoutingStep::Unmatched(exchange) => {
                route.dead_ends.push(describe_unmatched_exchange(exchange, message))
            }
            RoutingStep::MissingAlternate(name) => {
                route.dead_ends.push(format!("the alternate exchange '{name}' does not exist"));
            }
        });
        route.queues.sort();
        route.queues.dedup();
        matched_bindings.sort_by_key(|binding| binding.identity());
        matched_bindings.dedup();
        route.bindings = matched_bindings.into_iter().map(|binding| binding.to_binding()).collect();
        route
    }
}

fn describe_unmatched_exchange(exchange: &Exchange, message: &Message) -> String {
    let (name, kind) = (&exchange.definition.name, exchange.definition.kind);
    let (routing_key, bindings) = (Text::from(message.routing_key()), exchange.router.bindings());
    if name.is_empty() {
        return format!("the default exchange finds no queue named '{routing_key}'");
    }
    if bindings.is_empty() {
        return format!("exchange '{name}' has no bindings");
    }
    let match_input = match kind {
        ExchangeKind::Headers => format!("the headers {:?}", message.properties().headers()),
        _ => format!("the key '{routing_key}'"),
    };
    let mut binding_descriptions: Vec<_> = bindings
        .iter()
        .take(MAX_LISTED_BINDINGS)
        .map(|binding| binding.to_binding().to_string())
        .collect();
    binding_descriptions.sort();
    binding_descriptions.extend(
        bindings
            .len()
            .checked_sub(MAX_LISTED_BINDINGS + 1)
            .map(|excess_count| format!("{} more", excess_count + 1)),
    );
    format!(
        "no binding of {} exchange '{name}' matches {match_input} (it has {})",
        kind.as_str(),
        binding_descriptions.join(", ")
    )
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.queues[..], &self.dead_ends[..]) {
            ([], []) => {
                f.write_str("not routed: the matching bindings only form a cycle of exchanges")
            }
            ([], dead_ends) => write!(f, "not routed: {}", dead_ends.join("; ")),
            (queues, _) => write!(f, "routed to '{}'", queues.join("', '")),
        }
    }
}
