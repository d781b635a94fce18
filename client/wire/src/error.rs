//! Errors from decoding and encoding frames.

use crate::MAX_NESTING;

/// An error from decoding bytes that are not valid AMQP 0-9-1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The frame's first byte is not a known frame type.
    #[error("unknown frame type {0}")]
    FrameType(u8),
    /// The frame exceeds the negotiated `frame_max`.
    #[error("a frame of {size} bytes exceeds the limit of {max}")]
    FrameTooLarge {
        /// The frame's size in bytes, including its header and end marker.
        size: usize,
        /// The negotiated `frame_max`.
        max: usize,
    },
    /// The frame's last byte is not 0xCE.
    #[error("a frame ends in {0:#04x}, not 0xce")]
    FrameEnd(u8),
    /// A field extends past the end of its frame, or bytes follow the last field.
    #[error("a frame's length does not match its fields")]
    Length,
    /// The method is unknown, or its arguments are malformed.
    #[error("cannot decode method {class_id}.{method_id}")]
    Method {
        /// The AMQP class id.
        class_id: u16,
        /// The AMQP method id within the class.
        method_id: u16,
    },
    /// A table value has a type tag that RabbitMQ does not support.
    #[error("unknown field type {0:#04x}")]
    FieldType(u8),
    /// Tables or arrays nest deeper than [`MAX_NESTING`].
    #[error("tables nest deeper than {MAX_NESTING} levels")]
    Nesting,
}

/// An error from encoding a value that AMQP 0-9-1 cannot represent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EncodeError {
    /// A short string has more than 255 bytes.
    #[error("the {what} is {len} bytes long, and AMQP allows 255")]
    TooLong {
        /// The field's name.
        what: &'static str,
        /// The field's length in bytes.
        len: usize,
    },
    /// A method or content header, which cannot be split, exceeds the frame size.
    #[error("the {what} need a frame of {size} bytes, and the connection's frame_max is {max}")]
    FrameTooLarge {
        /// A description of the frame's contents.
        what: &'static str,
        /// The frame's size in bytes, including its header and end marker.
        size: usize,
        /// The negotiated `frame_max`.
        max: usize,
    },
    /// Tables or arrays nest deeper than [`MAX_NESTING`].
    #[error("tables nest deeper than {MAX_NESTING} levels")]
    Nesting,
    /// A number has no AMQP encoding that every RabbitMQ version accepts.
    #[error("a table cannot hold {0}")]
    Number(&'static str),
    /// A name or key in a method contains a NUL, or its argument table nests too deeply.
    #[error("a name holds a NUL character, or the arguments nest too deeply")]
    Method,
}

/// Returns the length prefix of the short string `text`, or an error that names the field `what`.
#[inline]
pub(crate) fn encode_short_len(what: &'static str, text: &[u8]) -> Result<u8, EncodeError> {
    let len = text.len();
    u8::try_from(len).map_err(|_| EncodeError::TooLong { what, len })
}
