//! Detects dead letters that multiply in a loop, so that they cannot exhaust memory or the disk.
//!
//! Cycle detection ends every loop, but only after each ordering of its queues: one message in `n`
//! queues that dead-letter to their own fanout exchange yields more than `n!` copies.

use super::Queue;
use crate::{
    engine::{
        context::BrokerContext,
        vhost::{Exchange, RoutingStep, Topology},
    },
    model::{death, message::Message},
};

/// Returns whether messages use more than half of the memory limit, or an alarm is raised. A loop
/// that stops at that point does not block publishers.
pub(super) fn should_throttle_loops(context: &BrokerContext) -> bool {
    let monitor = &context.resource_monitor;
    monitor.memory_used() > monitor.memory_limit() / 2 || monitor.has_alarm()
}

/// Returns whether `dead_letter` has left several queues without a rejection, and `exchange` routes
/// it both back to one of them and to several other queues.
pub(super) fn would_multiply_in_loop(
    topology: &Topology,
    exchange: &Exchange,
    dead_letter: &Message,
) -> bool {
    if death::iter_deaths_since_rejection(dead_letter).count() < 2 {
        return false;
    }
    let (mut has_cycle, mut first_target_id, mut has_several_targets) = (false, None, false);
    topology.route_message(exchange, dead_letter, |step| match step {
        RoutingStep::Queue(queue) if death::would_cycle(dead_letter, &queue.definition.name) => {
            has_cycle = true;
        }
        RoutingStep::Queue(queue) => {
            has_several_targets |= *first_target_id.get_or_insert(queue.id) != queue.id;
        }
        _ => {}
    });
    has_cycle && has_several_targets
}

pub(super) fn log_throttled_loop(queue: &Queue) {
    tracing::warn!(
        "the dead letters of {} multiply in a loop, and are not routed while memory or disk space \
         is low; unbind or delete the queues of the loop",
        queue.resource().to_string().escape_debug()
    );
}
