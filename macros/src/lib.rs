//! The derive macros of `leveret`. Use them through that crate's re-exports.

mod attrs;
mod binding;
mod context;
mod exchange;
mod message;
mod queue;
mod reference;
mod template;
mod topology;
mod units;

use proc_macro::TokenStream;
use syn::{DeriveInput, parse_macro_input};

use crate::context::Context;

/// Describes an exchange. The exchange is durable unless it has the `transient` option.
///
/// | `#[amqp(...)]` | Meaning |
/// |---|---|
/// | `name = "orders.{tenant}"` | the name; `{field}` is interpolated at run time |
/// | `kind = topic` | `direct`, `fanout`, `topic`, `headers`, or a plugin's exchange type as a string literal |
/// | `transient`, `auto_delete`, `internal` | the AMQP exchange flags |
/// | `alternate = Type` | the alternate exchange, which receives unroutable messages |
/// | `bind(exchange = Type, key = "...")` | a binding to a source exchange; may be repeated |
/// | `args("name" = value)` | any other arguments |
#[proc_macro_derive(Exchange, attributes(amqp))]
pub fn derive_exchange(input: TokenStream) -> TokenStream {
    run_derive(input, exchange::expand)
}

/// Describes a queue. The queue is durable unless it is `transient`, `exclusive` or `server_named`.
///
/// | `#[amqp(...)]` | Meaning |
/// |---|---|
/// | `name = "billing.{tenant}"` or `server_named` | the name; `{field}` is interpolated at run time |
/// | `classic`, `quorum`, `stream` | the queue type |
/// | `exclusive`, `auto_delete`, `transient`, `single_active_consumer` | the queue flags |
/// | `message = Type` | the message type |
/// | `bind(exchange = Type, key = "...")` | a binding by key; may be repeated |
/// | `bind(exchange = Type, all("name" = value))` | a binding that matches all headers; `any(...)` matches at least one |
/// | `retry("1s", "10s")` | the delays between a worker's attempts |
/// | `message_ttl = "30s"`, `expires = "1h"`, `max_age = "7d"` | the message TTL, the queue's idle timeout and a stream's retention period |
/// | `max_length = 1000`, `max_bytes = "10MiB"` | the maximum message count and total body size |
/// | `overflow = reject_publish` | the overflow mode; the others are `drop_head` and `reject_publish_dlx` |
/// | `max_priority = 5`, `delivery_limit = 10` | a classic queue's highest priority, and a quorum queue's delivery limit |
/// | `default_delivery_limit` | adds no `x-delivery-limit`, for a queue that other clients declare too |
/// | `dead_letter = Type`, `dead_letter_key = "..."` | an exchange or queue for dead letters |
/// | `args("name" = value)` | any other arguments |
#[proc_macro_derive(Queue, attributes(amqp))]
pub fn derive_queue(input: TokenStream) -> TokenStream {
    run_derive(input, queue::expand)
}

/// Describes a message: its destination and its encoding.
///
/// | `#[amqp(...)]` | Meaning |
/// |---|---|
/// | `exchange = Type` | the exchange; without this option, the routing key is a queue name |
/// | `routing_key = "order.{region}"` | the routing key; the value of a field must not contain a dot |
/// | `queue = Type` | publishes directly to that queue; replaces `exchange` and `routing_key` |
/// | `text`, `bytes`, `codec = Type` | an encoding other than JSON |
/// | `message_type = "order.created"` | the `type` property; by default the type's name |
/// | `aliases("OrderPlaced")` | other type names that are accepted on receipt; `"*"` accepts any |
/// | `type_header = "task"` | a header that holds the type name, or the alias of a variant |
/// | `reply = Type` | makes the message an RPC request with this reply type |
/// | on a field: `message_id`, `correlation_id`, `priority`, `header`, `header = "name"` | also sends the field as that property or header |
///
/// A JSON message can be received if it implements `Deserialize`. It can be sent if it implements
/// `Serialize` and has a destination: `exchange`, `queue` or `routing_key`.
///
/// On an enum with no attribute other than `type_header`, each variant holds one message and may
/// have `aliases`, and one queue can carry them all. An enum with other attributes is one message,
/// whose variants may each have a `routing_key`.
#[proc_macro_derive(Message, attributes(amqp))]
pub fn derive_message(input: TokenStream) -> TokenStream {
    run_derive(input, message::expand)
}

/// Groups exchanges, queues and other topologies: every field that is not `#[amqp(skip)]`, and
/// every value in `#[amqp(include(A, B))]`.
#[proc_macro_derive(Topology, attributes(amqp))]
pub fn derive_topology(input: TokenStream) -> TokenStream {
    run_derive(input, topology::expand)
}

/// Runs `expand` on `input`. The trait impls are emitted even after an attribute error, so that the
/// error does not cause further errors at every use of the type.
fn run_derive(
    input: TokenStream,
    expand: fn(&Context<'_>) -> proc_macro2::TokenStream,
) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    let context = Context::new(&input);
    let impls = expand(&context);
    context.finish(impls).into()
}
