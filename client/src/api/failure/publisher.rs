//! Publishes the copy of a failed message to a delay queue, the parked queue or its work queue.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use leveret_wire::PropertiesBuf;
use tokio::sync::OnceCell;

use super::policy::Attempt;
use crate::{
    api::{channel::Channel, connection::Connection, declare::declare_retry_route},
    envelope::Envelope,
    error::{ErrorKind, Result},
    model::{
        ERROR_HEADER, SAVED_CC_HEADER, add_failure_headers, create_delay_queue_spec,
        create_due_exchange_spec, create_parked_queue_spec, strip_broker_properties,
        truncate_error_text,
    },
    proto::{CONTROL_CHANNEL, MethodRequest},
    telemetry,
};

/// The route by which a copy reaches a delay queue or the work queue.
#[derive(Clone, Debug, PartialEq)]
enum Route {
    /// Through the named fanout exchange, which preserves the routing keys of the copy.
    Exchange(String),
    /// Through the default exchange to the named queue, for a user without permission for the
    /// fanout exchange.
    Queue(String),
}

/// Publishes the copies of one work queue's failed messages on a dedicated channel.
pub(crate) struct RetryPublisher {
    pub(crate) connection: Connection,
    pub(crate) queue: String,
    channel: OnceCell<Channel>,
    /// The last successful route for each delay. The key `None` denotes the work queue.
    routes: Mutex<HashMap<Option<Duration>, Route>>,
}

impl RetryPublisher {
    pub(super) fn new(connection: Connection, queue: String) -> Self {
        Self { connection, queue, channel: OnceCell::new(), routes: Mutex::default() }
    }

    /// Returns the publisher's channel, creating it on first use. The channel has publisher
    /// confirms, and no timeout for a buffered publish.
    pub(crate) async fn get_channel(&self) -> Result<&Channel> {
        self.channel
            .get_or_try_init(async || {
                let channel = self.connection.channel().create_lazily().await?;
                channel
                    .shared()
                    .with_locked_state(|state| state.disable_publish_timeout(channel.owner.key));
                Ok(channel)
            })
            .await
    }

    /// Uses `channel`, with its timeouts, instead of a dedicated channel.
    pub(super) fn with_channel(self, channel: Channel) -> Self {
        Self { channel: OnceCell::new_with(Some(channel)), ..self }
    }

    /// Publishes a copy to the delay queue for `delay`, or to the parked queue if `delay` is
    /// `None`, and awaits the confirm.
    pub(super) async fn republish_failed_message(
        &self,
        attempt: &Attempt,
        error_text: &str,
        delay: Option<Duration>,
    ) -> Result<()> {
        let envelope = &attempt.envelope;
        let mut properties = add_failure_headers(envelope, &self.queue, attempt.number)?;
        properties.set_header(ERROR_HEADER.as_bytes(), truncate_error_text(error_text))?;
        // RabbitMQ drops a dead-lettered message whose `x-death` header already lists the target
        // queue. In a parked copy, the `x-death` entry of a delay queue would be mistaken for a
        // retry when the message is moved back.
        if delay.is_some() || attempt.has_failed_before {
            properties.remove_header(b"x-death");
        }
        let result = match delay {
            Some(_) => self.publish_for_redelivery(envelope, &properties, delay).await,
            None => self.park_message(envelope, &properties).await,
        };
        match result {
            // The failure headers do not fit in the frame with the message's own headers, or the
            // name of the delay queue is too long.
            Err(error) if error.kind() == ErrorKind::Invalid => {
                self.park_message(envelope, &strip_broker_properties(envelope)).await
            }
            Ok(()) if delay.is_some() => {
                telemetry::increment_counter(telemetry::Counter::Retried, 1);
                Ok(())
            }
            result => result,
        }
    }

    /// Publishes a copy of `envelope` to the work queue, with its attempt count reset.
    pub(super) async fn requeue_message(&self, envelope: &Envelope) -> Result<()> {
        let mut properties = add_failure_headers(envelope, &self.queue, 0)?;
        properties.remove_header(ERROR_HEADER.as_bytes());
        properties.remove_header(b"x-death");
        let direct_route = Route::Queue(self.queue.clone());
        let result =
            match self.queue.starts_with("amq.") || envelope.routing_key() == self.queue.as_str() {
                true => self.publish_copy(&direct_route, envelope, &properties).await,
                false => self.publish_for_redelivery(envelope, &properties, None).await,
            };
        match result {
            // The failure headers do not fit in the frame with the message's own headers.
            Err(error) if error.kind() == ErrorKind::Invalid => {
                self.publish_copy(&direct_route, envelope, &strip_broker_properties(envelope)).await
            }
            result => result,
        }
    }

    /// Publishes a copy to the parked queue. The queue is declared only if it is missing, so an
    /// existing parked queue may have different arguments.
    async fn park_message(&self, envelope: &Envelope, properties: &PropertiesBuf) -> Result<()> {
        let spec = create_parked_queue_spec(&self.queue);
        let route = Route::Queue(spec.name.clone());
        match self.publish_copy(&route, envelope, properties).await {
            Err(error) if error.kind() == ErrorKind::Returned => {
                self.connection
                    .shared()
                    .call(CONTROL_CHANNEL, MethodRequest::declare_queue(spec, None))
                    .await?;
                self.publish_copy(&route, envelope, properties).await?;
            }
            result => result?,
        }
        telemetry::increment_counter(telemetry::Counter::Parked, 1);
        Ok(())
    }

    /// Publishes a copy that reaches the work queue after `delay`. If the cached route is unusable,
    /// declares the retry topology and uses the first route that exists and that the user has write
    /// permission for.
    async fn publish_for_redelivery(
        &self,
        envelope: &Envelope,
        properties: &PropertiesBuf,
        delay: Option<Duration>,
    ) -> Result<()> {
        let routes = self.list_routes(delay);
        let cached_route = self.lock_routes().get(&delay).unwrap_or(&routes[0]).clone();
        let is_unusable = |result: &Result<()>| {
            result.as_ref().is_err_and(|error| matches!(error.code(), Some(312 | 403 | 404)))
        };
        let mut result = self.publish_copy(&cached_route, envelope, properties).await;
        if !is_unusable(&result) {
            return result;
        }
        match declare_retry_route(self.connection.shared(), &self.queue, delay.as_slice()).await {
            Err(error) if error.code() != Some(403) => return Err(error),
            _ => {}
        }
        for route in routes {
            result = self.publish_copy(&route, envelope, properties).await;
            if is_unusable(&result) {
                continue;
            }
            if let Route::Queue(queue) = &route {
                tracing::warn!(
                    queue,
                    "no permission for the retry exchange; copies lose their routing key"
                );
            }
            self.lock_routes().insert(delay, route);
            break;
        }
        result
    }

    /// Returns the routes for `delay`, in order of preference.
    fn list_routes(&self, delay: Option<Duration>) -> Vec<Route> {
        let Some(delay) = delay else {
            return vec![
                Route::Exchange(create_due_exchange_spec(&self.queue).name),
                Route::Queue(self.queue.clone()),
            ];
        };
        let spec = create_delay_queue_spec(&self.queue, delay);
        let substitute =
            spec.create_substitute_spec().map(|substitute| Route::Exchange(substitute.name));
        [Some(Route::Exchange(spec.name.clone())), substitute, Some(Route::Queue(spec.name))]
            .into_iter()
            .flatten()
            .collect()
    }

    fn lock_routes(&self) -> MutexGuard<'_, HashMap<Option<Duration>, Route>> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Publishes the body of `envelope` with `properties` through `route`, and awaits the confirm.
    async fn publish_copy(
        &self,
        route: &Route,
        envelope: &Envelope,
        properties: &PropertiesBuf,
    ) -> Result<()> {
        let publish = self.get_channel().await?.send(envelope).properties(properties.view());
        match (route, properties.view().headers().get(SAVED_CC_HEADER.1)) {
            (Route::Queue(queue), _) => publish.queue(queue),
            (Route::Exchange(exchange), None) => publish.exchange(exchange),
            // A fanout exchange ignores the `CC` keys, and dead-lettering needs them.
            (Route::Exchange(exchange), Some(keys)) => {
                publish.exchange(exchange).header(SAVED_CC_HEADER.0, keys)
            }
        }
        .await
    }
}
