//! The stream of a connection's events.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures::{Stream, StreamExt};
use tokio::sync::broadcast::{Receiver, error::RecvError};

use crate::model::Event;

/// The stream of connection events that [`Connection::events`](crate::Connection::events) creates.
///
/// The stream buffers 64 events. If the reader lags by more, the oldest events are dropped.
pub struct Events(Pin<Box<dyn Stream<Item = Event> + Send + Sync>>);

impl Events {
    /// Creates a stream that yields `initial_events` and then the events from `receiver`.
    pub(crate) fn new(initial_events: Vec<Event>, receiver: Option<Receiver<Event>>) -> Self {
        let subsequent_events = futures::stream::unfold(receiver, async |mut receiver| {
            loop {
                match receiver.as_mut()?.recv().await {
                    Ok(event) => return Some((event, receiver)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return None,
                }
            }
        });
        Self(Box::pin(futures::stream::iter(initial_events).chain(subsequent_events).fuse()))
    }

    /// Waits for the next event. Returns `None` after [`Event::Closed`].
    pub async fn next(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
