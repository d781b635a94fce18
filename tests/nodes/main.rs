//! Tests the client against RabbitMQ nodes that the tests start, kill and cluster.

mod durability;
mod features;
mod node;
mod traffic;
