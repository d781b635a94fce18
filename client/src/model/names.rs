//! Names that RabbitMQ defines and that several layers use.

/// The pseudo-queue of direct reply-to.
pub(crate) const REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// The consumer argument, and the delivery header, that holds an offset in a stream.
pub(crate) const STREAM_OFFSET: &str = "x-stream-offset";
