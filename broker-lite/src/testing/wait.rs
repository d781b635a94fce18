//! Waits for the broker to reach a state, so that tests do not need to sleep.

use std::{fmt, pin::Pin, time::Duration};

use tokio::{runtime::Handle, task::JoinSet};

use crate::{
    admin::{Admin, VhostAdmin},
    engine::queue::QueueInfo,
};

const DEFAULT_WAIT_TIMEOUT: Duration = Duration::from_secs(10);

impl Admin {
    /// Returns whether `condition` became true within `timeout`. The timer is a separate task, so
    /// that any executor can await this future.
    pub(crate) async fn wait_until_or_timeout(
        &self,
        timeout: Duration,
        condition: impl FnMut() -> bool,
    ) -> bool {
        let runtime = Handle::try_current().unwrap_or_else(|_| self.node.runtime.clone());
        let mut timer = JoinSet::new();
        timer.spawn_on(async move { tokio::time::sleep(timeout).await }, &runtime);
        tokio::select! {
            biased;
            () = self.node.context.change_notifier.wait_until(condition) => true,
            _ = timer.join_next() => false,
        }
    }
}

/// A condition that can be awaited on any executor. It fails after ten seconds of tokio's clock, or
/// after the timeout set by [`within`](Self::within).
#[must_use = "a condition does nothing until it is awaited"]
pub struct Wait<'a> {
    admin: Admin,
    description: String,
    timeout: Duration,
    condition: Box<dyn FnMut() -> bool + Send + 'a>,
}

impl Wait<'_> {
    /// Sets the timeout. Under a paused clock, `timeout` must include any simulated time that has
    /// to elapse.
    pub fn within(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

impl<'a> IntoFuture for Wait<'a> {
    type Output = Result<(), TimedOut>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { admin, description, timeout, condition } = self;
        Box::pin(async move {
            if admin.wait_until_or_timeout(timeout, condition).await {
                return Ok(());
            }
            Err(TimedOut(format!(
                "waited {timeout:?} until {description}, but timed out; broker state:\n{admin:?}"
            )))
        })
    }
}

impl fmt::Debug for Wait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "until {}", self.description)
    }
}

/// The error for a condition that was not met before its timeout. Both `Display` and `Debug` print
/// the broker's state, so `unwrap` and `?` show it.
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct TimedOut(String);

impl fmt::Debug for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl VhostAdmin {
    /// Waits until `condition` returns true. It is evaluated again whenever the broker's state
    /// changes. `description` follows "until" in the error message.
    pub fn until<'a>(
        &self,
        description: impl Into<String>,
        condition: impl FnMut() -> bool + Send + 'a,
    ) -> Wait<'a> {
        let admin = Admin { node: self.node.clone() };
        Wait {
            admin,
            description: description.into(),
            timeout: DEFAULT_WAIT_TIMEOUT,
            condition: Box::new(condition),
        }
    }

    /// Waits until `queue` exists and satisfies `condition`.
    pub fn until_queue<'a>(
        &self,
        queue: &str,
        condition: impl FnMut(&QueueInfo) -> bool + Send + 'a,
    ) -> Wait<'a> {
        self.wait_for_queue_state(queue, "meets the condition", condition)
    }

    /// Waits until `queue` exists and has no messages, ready or unacked.
    pub fn until_empty(&self, queue: &str) -> Wait<'static> {
        self.wait_for_queue_state(queue, "is empty", |queue| {
            queue.ready + queue.unacked + queue.delayed + queue.pending_dead_letters == 0
        })
    }

    /// Waits until `queue` has exactly `count` ready messages.
    pub fn until_ready(&self, queue: &str, count: usize) -> Wait<'static> {
        self.wait_for_queue_state(queue, &format!("has {count} ready"), move |queue| {
            queue.ready == count
        })
    }

    /// Waits until `queue` has exactly `count` unacked messages.
    pub fn until_unacked(&self, queue: &str, count: usize) -> Wait<'static> {
        self.wait_for_queue_state(queue, &format!("has {count} unacked"), move |queue| {
            queue.unacked == count
        })
    }

    /// Waits until `queue` has exactly `count` consumers.
    pub fn until_consumers(&self, queue: &str, count: usize) -> Wait<'static> {
        self.wait_for_queue_state(queue, &format!("has {count} consumers"), move |queue| {
            queue.consumers == count
        })
    }

    /// Waits until `queue` does not exist.
    pub fn until_deleted(&self, queue: &str) -> Wait<'static> {
        let (vhost, name) = (self.clone(), queue.to_owned());
        self.until(format!("queue '{queue}' is deleted"), move || vhost.queue(&name).is_none())
    }

    /// Waits until the whole broker has exactly `count` open connections.
    pub fn until_connections(&self, count: usize) -> Wait<'static> {
        let admin = Admin { node: self.node.clone() };
        self.until(format!("{count} connections are open"), move || {
            admin.connections().len() == count
        })
    }

    fn wait_for_queue_state<'a>(
        &self,
        queue: &str,
        state: &str,
        mut condition: impl FnMut(&QueueInfo) -> bool + Send + 'a,
    ) -> Wait<'a> {
        let (vhost, name) = (self.clone(), queue.to_owned());
        let condition = move || vhost.queue(&name).is_some_and(|queue| condition(&queue));
        self.until(format!("queue '{queue}' {state}"), condition)
    }
}
