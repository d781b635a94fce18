//! The trait of a message that has a reply.

use crate::{
    api::Encode,
    envelope::Envelope,
    model::{Binary, Codec, Message},
};

/// A message that has a reply; see [`Rpc`](crate::Rpc).
#[diagnostic::on_unimplemented(note = "name the reply's type on `{Self}`: `#[amqp(reply = Type)]`")]
pub trait Request: Message + Encode + Sync {
    /// The type of the server's reply.
    type Reply: Send + 'static;
    /// The codec that encodes and decodes the reply.
    type ReplyCodec: Codec<Self::Reply>;
}

impl Request for Envelope {
    type Reply = Vec<u8>;
    type ReplyCodec = Binary;
}
