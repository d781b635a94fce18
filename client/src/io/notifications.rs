//! Logs and counts the protocol's notifications, after the lock has been released.

use crate::{error::ErrorKind, model::Event, proto::Notification, telemetry};

/// Writes the log line and updates the counter for `notification`.
pub(super) fn report_notification(notification: &Notification) {
    match notification {
        Notification::Event(event) => report_event(event),
        Notification::QueueRenamed { .. } => {}
        Notification::Returned => telemetry::increment_counter(telemetry::Counter::Returned, 1),
        Notification::UnawaitedPublishFailed(error) => {
            tracing::warn!(%error, "a publish failed, and its confirm is not awaited");
        }
        Notification::MethodNotSent(error) => {
            tracing::error!(%error, "cannot encode a connection method")
        }
    }
}

fn report_event(event: &Event) {
    match event {
        Event::Lost(error) => tracing::warn!(%error, "lost the connection to the broker"),
        Event::Recovered => {
            telemetry::increment_counter(telemetry::Counter::Reconnects, 1);
            tracing::info!("recovered the connection");
        }
        Event::Blocked(reason) => tracing::warn!(reason, "the broker has blocked publishing"),
        Event::Unblocked => tracing::info!("the broker has unblocked publishing"),
        Event::ChannelClosed(error) => tracing::warn!(%error, "the broker closed a channel"),
        Event::RestoreFailed(error) => tracing::error!(%error, "cannot restore the topology"),
        Event::Closed(error) if error.kind() != ErrorKind::Closed => {
            tracing::error!(%error, "the connection has ended permanently");
        }
        Event::Connected | Event::Closed(_) => {}
    }
}
