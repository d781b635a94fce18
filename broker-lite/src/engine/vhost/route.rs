//! Routing of a message through exchanges to queues.

use std::sync::Arc;

use foldhash::HashSet;

use super::{Exchange, Topology, Vhost};
use crate::{
    engine::{queue::Queue, routing::ActiveBinding},
    model::{error::Refusal, message::Message},
};

/// An event that routing reports to its visitor.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RoutingStep<'a> {
    /// The message is routed to this queue. The same queue may be reported more than once.
    Queue(&'a Arc<Queue>),
    /// This binding matches the message.
    Matched(&'a ActiveBinding),
    /// No binding of this exchange matches the message.
    Unmatched(&'a Exchange),
    /// The name of an alternate exchange that does not exist.
    MissingAlternate(&'a str),
}

impl Topology {
    /// Routes `message` from `first_exchange`, and calls `visit` for each step. Each exchange is
    /// visited at most once, so cycles terminate.
    #[inline]
    pub(crate) fn route_message<'a>(
        &'a self,
        first_exchange: &'a Exchange,
        message: &Message,
        mut visit: impl FnMut(RoutingStep<'a>),
    ) {
        let mut pending_exchanges = Vec::new();
        self.route_through_exchange(first_exchange, message, &mut pending_exchanges, &mut visit);
        if pending_exchanges.is_empty() {
            return;
        }
        let mut visited_exchanges = HashSet::from_iter([first_exchange.definition.name.as_str()]);
        while let Some(name) = pending_exchanges.pop() {
            match self.exchanges.get(name.as_bytes()) {
                _ if !visited_exchanges.insert(name) => {}
                // When used as an alternate exchange, the default exchange has no bindings.
                Some(exchange) if name.is_empty() => visit(RoutingStep::Unmatched(exchange)),
                Some(exchange) => self.route_through_exchange(
                    exchange,
                    message,
                    &mut pending_exchanges,
                    &mut visit,
                ),
                None => visit(RoutingStep::MissingAlternate(name)),
            }
        }
    }

    /// Matches `message` against `exchange`, and appends the names of the exchanges to visit next
    /// to `pending_exchanges`.
    #[inline]
    fn route_through_exchange<'a>(
        &'a self,
        exchange: &'a Exchange,
        message: &Message,
        pending_exchanges: &mut Vec<&'a str>,
        visit: &mut impl FnMut(RoutingStep<'a>),
    ) {
        let mut has_match = false;
        if exchange.definition.name.is_empty() {
            for key in message.routing_keys() {
                let named_queue = self.queues.get(key).map(|registration| &registration.queue);
                if let Some(queue) = named_queue.or_else(|| self.reply_queues.get(key)) {
                    has_match = true;
                    visit(RoutingStep::Queue(queue));
                }
            }
        } else {
            exchange.router.for_each_match(message, |binding| {
                has_match = true;
                visit(RoutingStep::Matched(binding));
                match &binding.queue {
                    Some(queue) => visit(RoutingStep::Queue(queue)),
                    None => pending_exchanges.push(binding.destination.name()),
                }
            });
        }
        if !has_match {
            visit(RoutingStep::Unmatched(exchange));
            pending_exchanges.extend(exchange.alternate_exchange.as_deref());
        }
    }
}

impl Vhost {
    /// Returns the exchange called `name`. Fails if it does not exist or is internal.
    #[inline]
    pub(crate) fn find_target_exchange<'a>(
        &self,
        topology: &'a Topology,
        name: &[u8],
    ) -> Result<&'a Exchange, Refusal> {
        match topology.exchanges.get(name) {
            Some(exchange) if !exchange.definition.internal => Ok(exchange),
            Some(exchange) => Err(Refusal::access_refused(format!(
                "cannot publish to internal {}",
                self.exchange_resource(&exchange.definition.name)
            ))),
            None => Err(self.exchange_resource(&String::from_utf8_lossy(name)).not_found_error()),
        }
    }
}
