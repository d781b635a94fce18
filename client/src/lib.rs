//! A RabbitMQ (AMQP 0-9-1) client for tokio with safe defaults: persistent messages, publisher
//! confirms, manual acknowledgements and automatic recovery.
//!
//! ```no_run
//! use leveret::{Connection, QueueSpec};
//!
//! # async fn hello() -> leveret::Result<()> {
//! let connection = Connection::connect("amqp://localhost").await?;
//! let channel = connection.channel().await?;
//! channel.declare(QueueSpec::new("hello")).await?;
//!
//! // `Ok` means that the broker has routed the message to a queue and confirmed it.
//! channel.publish("", "hello", "Hello World!").await?;
//!
//! let mut consumer = channel.consume("hello").await?;
//! while let Some(delivery) = consumer.next().await {
//!     let delivery = delivery?;
//!     println!("{}", delivery.text());
//!     delivery.ack()?;
//! }
//! connection.close().await
//! # }
//! ```
//!
//! | Task | Entry points |
//! |---|---|
//! | connect, with several hosts, TLS or custom timeouts | [`Connection`], [`ConnectionBuilder`] |
//! | publish and consume | [`Channel`], [`Publish`], [`Consumer`] |
//! | describe exchanges, queues and messages as types | [`Exchange`](derive@Exchange), [`Queue`](derive@Queue), [`Message`](derive@Message), [`Topology`](derive@Topology) |
//! | handle messages with retries | [`Worker`] |
//! | call and serve remote procedures | [`Rpc`], [`Worker::serve`] |
//!
//! # Features
//!
//! - `tls` (default): `amqps://` through rustls.
//! - `metrics`: counters, gauges and histograms through the `metrics` crate.
//! - `opentelemetry`: W3C trace context in message headers.

mod api;
mod config;
mod envelope;
mod error;
mod io;
mod model;
mod proto;
mod rpc;
mod telemetry;
mod worker;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use leveret_macros::{Exchange, Message, Queue, Topology};
pub use leveret_wire::{
    Array, Properties, Property, Table, Text, Value, protocol::BasicProperties, types,
};
#[cfg(feature = "tls")]
pub use tokio_rustls::rustls;

#[cfg(feature = "tls")]
pub use self::config::Tls;
pub use self::{
    api::{Channel, Confirm, Connection, Consumer, Delivery, Encode, Events, Publish, Returns},
    config::{ConnectionBuilder, Connector, Credentials, CredentialsProvider, Transport},
    envelope::Envelope,
    error::{BoxError, Error, ErrorKind, Outcome, Result},
    model::{
        Body, Codec, Declare, DeclaredQueue, Difference, Entity, Event, Exchange, ExchangeKind,
        ExchangeSpec, Message, Overflow, Queue, QueueKind, QueueSpec, Raw, Selector, Status,
        Topology, codec,
    },
    proto::Settled,
    rpc::{Request, Rpc},
    worker::{Failure, Handler, Permanent, Received, Worker, ok, shutdown_signal},
};

/// The builders and futures that Leveret's methods return. A builder has the options of its method,
/// and runs the operation when it is awaited.
pub mod calls {
    pub use crate::{
        api::{Consume, DeleteExchange, DeleteQueue, Get, OpenChannel, Pipelined, Publishing},
        rpc::Call,
    };
}

/// The traits that bound the arguments of Leveret's methods. Use them in your own generic
/// functions. They are sealed, so they cannot be implemented outside Leveret.
pub mod bounds {
    pub use leveret_wire::WriteValue;

    pub use crate::{
        model::{AsExchange, AsQueue, Carries, Content, Declared, ToText},
        worker::{HandlerOutput, IntoHandler},
    };
}

/// The items that the derives expand to. They are not a stable API.
#[doc(hidden)]
pub mod __private {
    pub use serde::{Serialize, de::DeserializeOwned};

    pub use crate::{
        api::derive_support::*,
        model::{
            ExchangeDescriptor, JSON, MessageDescriptor, Routing, check_message_type,
            decode_variant, from_json, to_json,
        },
    };
}
