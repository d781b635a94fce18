//! Schedules password verifications, so that wrong passwords neither delay other users nor reveal
//! which users exist.
//!
//! Invariant: at most one verification for each user name waits for a `HashingPermit`, and the time
//! of a refusal depends only on the attempts for that name, as long as Argon2 takes less than
//! [`REFUSAL_DELAY`].

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep_until};

use crate::model::password::PasswordHash;

/// The minimum delay of a refusal, and the interval between the refusals of different passwords.
const REFUSAL_DELAY: Duration = Duration::from_millis(250);
/// The maximum delay of a refusal, which is below the default handshake timeout.
const MAX_REFUSAL_DELAY: Duration = Duration::from_secs(5);
const MAX_REFUSED_DIGESTS: usize = 64;

/// The state of the concurrent login attempts for one name. It is dropped with the last attempt.
#[derive(Debug, Default)]
struct AttemptState {
    /// The digests of recently refused passwords, which need no further verification.
    refused_digests: VecDeque<[u8; 32]>,
    last_refusal_time: Option<Instant>,
}

type SharedAttemptState = tokio::sync::Mutex<AttemptState>;

#[derive(Debug, Default)]
pub(super) struct LoginThrottle {
    /// Keyed by the digest of the user name, because a client can send a name of any length.
    states_by_name: Mutex<HashMap<[u8; 32], Weak<SharedAttemptState>>>,
}

impl LoginThrottle {
    /// Returns whether `password` matches `hash`, which is `None` if `name` cannot log in.
    pub(super) async fn verify_password(
        &self,
        name: &str,
        hash: Option<&PasswordHash>,
        password: &[u8],
    ) -> bool {
        // The digest covers the hash, so that a password change invalidates it.
        let digest = Sha256::new_with_prefix(hash.map_or("", PasswordHash::encoded));
        let verify = async || match hash {
            Some(hash) => hash.verify_without_blocking(password).await,
            None => false,
        };
        self.run_attempt(name, digest.chain_update(password).finalize().into(), verify()).await
    }

    /// Awaits `verification` unless `digest` was refused recently, and delays a refusal.
    async fn run_attempt(
        &self,
        name: &str,
        digest: [u8; 32],
        verification: impl Future<Output = bool>,
    ) -> bool {
        let (start_time, shared_state) = (Instant::now(), self.get_attempt_state(name));
        let mut state = shared_state.lock().await;
        let previous_time = state.last_refusal_time.unwrap_or(start_time).max(start_time);
        let refusal_time = if state.refused_digests.contains(&digest) {
            previous_time.max(start_time + REFUSAL_DELAY)
        } else if verification.await {
            return true;
        } else {
            state.refused_digests.truncate(MAX_REFUSED_DIGESTS - 1);
            state.refused_digests.push_front(digest);
            let refusal_time = (previous_time + REFUSAL_DELAY).min(start_time + MAX_REFUSAL_DELAY);
            *state.last_refusal_time.insert(refusal_time)
        };
        drop(state);
        sleep_until(refusal_time).await;
        false
    }

    fn get_attempt_state(&self, name: &str) -> Arc<SharedAttemptState> {
        let key: [u8; 32] = Sha256::digest(name).into();
        let mut states = self.states_by_name.lock();
        if let Some(state) = states.get(&key).and_then(Weak::upgrade) {
            return state;
        }
        // Removing unused entries only before the map grows keeps the amortized cost constant.
        if states.len() == states.capacity() {
            states.retain(|_, state| state.strong_count() > 0);
        }
        let state = Arc::default();
        states.insert(key, Arc::downgrade(&state));
        state
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::{join, join_all};
    use tokio::time::sleep;

    use super::*;

    const HASHING_TIME: Duration = Duration::from_millis(40);

    /// Runs concurrent attempts with wrong passwords. Returns the time of each refusal, and the
    /// number of verifications.
    async fn refuse_passwords(
        throttle: &LoginThrottle,
        passwords: &[u8],
        hashing_time: Duration,
    ) -> (Vec<Duration>, usize) {
        let (start_time, verification_count) = (Instant::now(), Cell::new(0));
        let attempts = passwords.iter().map(async |password| {
            let verification = async {
                verification_count.set(verification_count.get() + 1);
                sleep(hashing_time).await;
                false
            };
            assert!(!throttle.run_attempt("stale", [*password; 32], verification).await);
            start_time.elapsed()
        });
        (join_all(attempts).await, verification_count.get())
    }

    #[tokio::test(start_paused = true)]
    async fn a_stale_password_is_verified_once_and_delays_no_other_user() {
        let (throttle, start_time) = (LoginThrottle::default(), Instant::now());
        let other_login = async {
            assert!(throttle.run_attempt("other", [1; 32], async { true }).await);
            start_time.elapsed()
        };
        let ((_, verification_count), login_time) =
            join(refuse_passwords(&throttle, &[1; 2000], HASHING_TIME), other_login).await;
        assert_eq!((verification_count, login_time), (1, Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn refusal_times_do_not_depend_on_the_hashing_time() {
        let (throttle, passwords) = (LoginThrottle::default(), [1, 1, 2, 3, 1, 4, 5, 6, 7, 8, 9]);
        let unknown_user = refuse_passwords(&throttle, &passwords, Duration::ZERO).await;
        assert_eq!(refuse_passwords(&throttle, &passwords, HASHING_TIME).await, unknown_user);
    }
}
