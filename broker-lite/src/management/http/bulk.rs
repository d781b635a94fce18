//! Runs the requests whose cost grows with the broker's contents, such as lists and exports.
//!
//! Invariant: they run on blocking threads, a bounded number at a time, and the large responses that
//! clients have not read yet use a bounded amount of memory.

use std::sync::Arc;

use axum::{
    body::{Body, Bytes, HttpBody, to_bytes},
    http::StatusCode,
    response::Response,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{ApiError, ApiResult};
use crate::model::error::Refusal;

const MAX_CONCURRENT_REQUESTS: usize = 2;
/// The unit in which response memory is reserved. A smaller response needs no reservation.
const RESERVATION_UNIT_BYTES: u64 = 256 << 10;

pub(in crate::management) struct BulkExecutor {
    request_permits: Arc<Semaphore>,
    /// One permit for each [`RESERVATION_UNIT_BYTES`] that unread responses may use.
    memory_permits: Arc<Semaphore>,
    memory_permit_count: u16,
}

/// A response body whose reservation ends when it has been sent or its connection closes.
struct ReservedBody {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for ReservedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl BulkExecutor {
    /// Creates an executor whose unread responses may use half of `memory_limit`.
    pub(in crate::management) fn new(memory_limit: u64) -> Self {
        let unit_count = (memory_limit / 2 / RESERVATION_UNIT_BYTES).max(1);
        let memory_permit_count = unit_count.try_into().unwrap_or(u16::MAX);
        Self {
            request_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)),
            memory_permits: Arc::new(Semaphore::new(memory_permit_count.into())),
            memory_permit_count,
        }
    }

    /// Runs `handler`, which must have no side effects, on a blocking thread. It does not run if
    /// this future is dropped while it waits for other requests.
    pub(in crate::management) async fn run_handler(
        &self,
        handler: Box<dyn FnOnce() -> ApiResult + Send>,
    ) -> ApiResult {
        let permit = self.request_permits.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            handler()
        });
        let response = task.await.map_err(|error| Refusal::internal(error.to_string()))??;
        self.reserve_response_memory(response).await
    }

    /// Fails with 503 if the body does not fit. A body of any size fits if it is the only one.
    async fn reserve_response_memory(&self, response: Response) -> ApiResult {
        let unit_count = response.body().size_hint().lower() / RESERVATION_UNIT_BYTES;
        if unit_count == 0 {
            return Ok(response);
        }
        let permit_count = unit_count.min(self.memory_permit_count.into()) as u32;
        let permit = self.memory_permits.clone().try_acquire_many_owned(permit_count);
        let permit = permit.map_err(|_| {
            let reason = "unread responses use half of the memory limit; retry or request less";
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "service_unavailable", reason)
        })?;
        let (head, body) = response.into_parts();
        let bytes = to_bytes(body, usize::MAX).await;
        let bytes = bytes.map_err(|error| Refusal::internal(error.to_string()))?;
        let body = Bytes::from_owner(ReservedBody { bytes, _permit: permit });
        Ok(Response::from_parts(head, Body::from(body)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_abandoned_request_that_is_still_waiting_never_runs() {
        let executor = BulkExecutor::new(1 << 20);
        let (started_sender, started_receiver) = mpsc::channel();
        let mut release_senders = Vec::new();
        for index in 0..2 * MAX_CONCURRENT_REQUESTS {
            let (release_sender, release_receiver) = mpsc::channel::<()>();
            release_senders.push(release_sender);
            let started_sender = started_sender.clone();
            let request = executor.run_handler(Box::new(move || {
                started_sender.send(index).unwrap();
                release_receiver.recv().unwrap_err();
                Ok(Response::default())
            }));
            assert!(request.now_or_never().is_none());
        }
        drop((release_senders, started_sender));
        assert_eq!(started_receiver.iter().count(), MAX_CONCURRENT_REQUESTS);
    }
}
