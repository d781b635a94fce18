//! Tests the client against the embedded broker, or against the broker at `AMQP_URL` if it is set.

mod connecting;
mod consuming;
mod delivery_limit;
mod derives;
mod dropping;
mod message_types;
mod messages;
mod publishing;
mod recovery;
mod retries;
mod routing;
mod rpc;
mod streams;
mod transactions;
mod workers;
