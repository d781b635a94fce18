//! The driver: the single task that performs a connection's I/O, reconnects and refreshes
//! credentials.

use std::{
    convert::Infallible,
    future::{pending, poll_fn},
    pin::pin,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::future::{Either, select};
use tokio::time::{Instant, sleep, timeout};

use super::{
    clock::{DeadlineTimer, read_clocks},
    connect::connect_to_any_host,
    io_loop::IoLoop,
    shared::SharedConnection,
    transport::OpenTransport,
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
};

/// Opens the first transport, retrying for up to `config.wait_for_broker`, and spawns the driver
/// task.
pub(crate) async fn start_driver(config: Config) -> Result<Arc<SharedConnection>> {
    let deadline = Instant::now() + config.wait_for_broker;
    let mut delays = create_backoff(&config);
    let transport = loop {
        let failure = match connect_to_any_host(&config, 0).await {
            Ok(transport) => break transport,
            Err(failure) => failure,
        };
        let remaining_time = deadline.saturating_duration_since(Instant::now());
        if failure.is_fatal || remaining_time.is_zero() {
            return Err(failure.error);
        }
        sleep(delays.next().unwrap_or_default().min(remaining_time)).await;
    };
    let shared = Arc::new(SharedConnection::new(config));
    shared.with_locked_state(|state| state.on_connected(transport.tuning));
    tokio::spawn(Driver(shared.clone()).run(transport));
    Ok(shared)
}

fn create_backoff(config: &Config) -> impl Iterator<Item = Duration> + use<> {
    // Jitter can double a delay, so both bounds are halved.
    let (min_delay, max_delay) = config.backoff;
    let builder =
        ExponentialBuilder::new().with_min_delay(min_delay / 2).with_max_delay(max_delay / 2);
    builder.with_jitter().without_max_times().build()
}

/// The driver task's handle to the connection. Dropping it ends the connection.
struct Driver(Arc<SharedConnection>);

impl Driver {
    async fn run(self, mut transport: OpenTransport) {
        let shared = &*self.0;
        let mut delays = create_backoff(&shared.config);
        let mut attempt = 0;
        loop {
            let refresh_future = pin!(self.refresh_credentials(transport.credentials_lifetime));
            let mut io_loop = IoLoop::new(transport);
            let running_loop = poll_fn(|cx| io_loop.poll(shared, cx));
            let Either::Left((Err(error), _)) = select(running_loop, refresh_future).await else {
                return;
            };
            if shared.with_locked_state(|state| state.on_transport_failed(&error)) {
                delays = create_backoff(&shared.config);
            }
            match error.kind() {
                ErrorKind::Refused => io_loop.acknowledge_close().await,
                _ => drop(io_loop),
            }
            let reconnect = Box::pin(self.reconnect(&mut delays, &mut attempt));
            transport = match select(pin!(self.advance_while_disconnected()), reconnect).await {
                Either::Left(_) => return,
                Either::Right((Ok(transport), _)) => transport,
                Either::Right((Err(error), _)) => {
                    return shared.with_locked_state(|state| state.end(&error));
                }
            };
            shared.with_locked_state(|state| state.on_connected(transport.tuning));
        }
    }

    /// Retries with the backoff `delays` until a transport opens or every host fails fatally.
    async fn reconnect(
        &self,
        delays: &mut impl Iterator<Item = Duration>,
        attempt: &mut usize,
    ) -> Result<OpenTransport> {
        loop {
            sleep(delays.next().unwrap_or_default()).await;
            *attempt = attempt.wrapping_add(1);
            match connect_to_any_host(&self.0.config, *attempt).await {
                Ok(transport) => return Ok(transport),
                Err(failure) if failure.is_fatal => return Err(failure.error),
                Err(failure) => {
                    tracing::debug!(error = %failure.error, "could not reconnect");
                    self.0.with_locked_state(|state| state.on_reconnect_failed(&failure.error));
                }
            }
        }
    }

    /// Advances the protocol state at each of its deadlines while there is no transport. Returns
    /// when the connection ends.
    async fn advance_while_disconnected(&self) {
        let mut timer = DeadlineTimer::new();
        poll_fn(|cx| {
            loop {
                let now = read_clocks();
                let (deadline, has_ended) = self.0.with_locked_state(|state| {
                    state.set_driver_waker(None);
                    let deadline = state.advance(now, None);
                    state.set_driver_waker(Some(cx.waker().clone()));
                    (deadline, state.end_reason().is_some())
                });
                if has_ended {
                    return Poll::Ready(());
                }
                ready!(timer.poll(deadline, now.instant, cx));
            }
        })
        .await;
    }

    /// Sends a new secret to the broker when three quarters of the current secret's `lifetime` have
    /// elapsed.
    async fn refresh_credentials(&self, mut lifetime: Option<Duration>) -> Infallible {
        let config = &self.0.config;
        while let Some(remaining_lifetime) = lifetime {
            sleep((remaining_lifetime / 4 * 3).max(Duration::from_millis(100))).await;
            let provider_result =
                timeout(config.connect_timeout, config.credentials.credentials()).await;
            lifetime = match provider_result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(credentials) => {
                    self.0.with_locked_state(|state| state.update_secret(&credentials.password));
                    credentials.lifetime
                }
                Err(error) => {
                    tracing::warn!(%error, "the credentials provider failed");
                    Some((remaining_lifetime / 4).max(Duration::from_secs(1)))
                }
            };
        }
        pending().await
    }
}

// If the driver's runtime shuts down, nothing else would resolve the futures that are pending on
// other runtimes.
impl Drop for Driver {
    fn drop(&mut self) {
        let reason = match std::thread::panicking() {
            true => Error::invalid("a connector, credentials provider or log subscriber panicked"),
            false => Error::new(ErrorKind::Closed, "the connection's runtime has shut down"),
        };
        self.0.with_locked_state(|state| state.end(&reason));
    }
}
