//! An AMQP 0-9-1 broker that behaves like RabbitMQ, to embed in a program or a test.
//!
//! ```
//! use leveret_broker::{Broker, Publication, QueueDefinition};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let broker = Broker::start().await?;
//! println!("any AMQP client can connect to {}", broker.url());
//!
//! broker.declare_queue(QueueDefinition::new("jobs"))?;
//! broker.publish(&Publication::new("", "jobs", "first")).await?;
//! broker.until_ready("jobs", 1).await?;
//! assert_eq!(broker.messages("jobs")?[0].text(), "first");
//! # Ok(())
//! # }
//! ```
//!
//! - [`Builder`] sets the options, including the data directory and TLS.
//! - [`VhostAdmin`], which a [`Broker`] dereferences to, declares, inspects, records and waits.
//! - [`Admin`] manages vhosts, users, policies and connections.
//! - [`Faults`] injects failures.
//!
//! The features, all enabled by default, are `cli` (the executable), `http` (the management API,
//! its web page and definitions files) and `tls`. A test needs none of them.

#![expect(clippy::mutable_key_type, reason = "a binding is hashed without the queue that it holds")]

mod admin;
mod amqp;
mod engine;
#[cfg(feature = "http")]
mod management;
mod model;
mod net;
mod server;
mod storage;
mod testing;

pub use bytes::Bytes;
pub use leveret_wire::{
    Array, DecodeError, EncodeError, Properties, PropertiesBuf, Property, Table, Text, Value,
    WriteValue, types,
};

#[cfg(feature = "http")]
pub use self::management::Definitions;
#[cfg(feature = "tls")]
pub use self::server::tls_config::Tls;
pub use self::{
    admin::{Admin, Disposal, Publication, Published, Status, VhostAdmin},
    engine::{
        channel_handle::ChannelInfo,
        connection_handle::{ConnectionInfo, ConnectionState},
        queue::{ConsumerInfo, QueueCounts, QueueInfo},
        recorder::Recorded,
        route_trace::Route,
    },
    model::{
        definition::{
            Binding, Destination, ExchangeDefinition, ExchangeKind, QueueDefinition, QueueKind,
            VhostDefinition,
        },
        error::{Error, Refusal},
        limit::{Limit, LimitKind},
        message_info::MessageInfo,
        password::{Hashing, PasswordHash},
        policy::{AppliedPolicies, Policy, PolicyDefinition, PolicyKind, PolicyTarget},
        resource_monitor::Alarm,
        rules::Rules,
        totals::Totals,
        user::{Grant, Permissions, TopicGrant, User},
    },
    server::{broker::Broker, builder::Builder},
    testing::{Faults, Recording, TimedOut, Wait},
};
