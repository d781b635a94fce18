//! Publishes the reply to a request.

use crate::{
    api::Channel,
    envelope::Envelope,
    error::Result,
    model::{ERROR_HEADER, truncate_error_text},
};

/// The content of a reply.
pub(crate) enum Reply {
    Value {
        body: Vec<u8>,
        content_type: &'static str,
    },
    /// The text of the handler's error.
    Error(String),
}

/// Publishes `reply` to the `reply_to` of `request`, and awaits the confirm. Returns false if the
/// request has no `reply_to`.
pub(crate) async fn publish_reply(
    channel: &Channel,
    request: &Envelope,
    reply: Reply,
) -> Result<bool> {
    let properties = request.properties();
    let Some(reply_to) = properties.reply_to().filter(|reply_to| *reply_to != "") else {
        return Ok(false);
    };
    let mut publish = match reply {
        Reply::Value { body, content_type } => {
            channel.publish("", reply_to, body).content_type(content_type)
        }
        Reply::Error(text) => {
            let text = truncate_error_text(&text);
            channel
                .publish("", reply_to, text.to_owned())
                .content_type("text/plain")
                .header(ERROR_HEADER, text)
        }
    };
    if let Some(correlation_id) = properties.correlation_id() {
        publish = publish.correlation_id(correlation_id);
    }
    // The reply may be unroutable, because the caller may have disconnected.
    publish.allow_unroutable().await?;
    Ok(true)
}
