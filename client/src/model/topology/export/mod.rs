//! Exports a topology as RabbitMQ definitions, as a Mermaid diagram, and as an AsyncAPI document.
//!
//! Invariant: every name is escaped for the output format, so that it is never parsed as syntax.

mod asyncapi;
mod definitions;
mod mermaid;

use super::{Topology, arguments::convert_to_json, binding::Selector, exchange::ExchangeSpec};
use crate::model::message::descriptor::MessageDescriptor;

/// Formats the binding key and the arguments of `selector` for display.
fn format_selector(selector: &Selector) -> String {
    let arguments =
        selector.arguments.iter().map(|(name, value)| format!("{name}={}", convert_to_json(value)));
    let parts: Vec<String> =
        [selector.key.clone()].into_iter().filter(|key| !key.is_empty()).chain(arguments).collect();
    parts.join(", ")
}

impl Topology {
    /// Finds the exchange that `descriptor` is published to. The lookup uses the name template, so
    /// it is independent of any name prefix.
    fn find_exchange(&self, descriptor: &MessageDescriptor) -> Option<&ExchangeSpec> {
        let template = descriptor.exchange.name?;
        self.exchanges().find(|spec| spec.metadata.template == Some(template))
    }
}
