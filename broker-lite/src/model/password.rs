//! Password hashes: Argon2id, and the salted SHA-2 and MD5 that RabbitMQ reads and writes.

use std::{fmt, sync::OnceLock};

use argon2::{
    Algorithm, Argon2, Block, Params, Version,
    password_hash::{PasswordHasher, phc},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use md5::Md5;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::model::{error::Refusal, random};

/// The salt length that RabbitMQ uses, in bytes.
const SALT_LEN: usize = 4;
/// The maximum cost of an imported Argon2 hash: its memory in KiB times its number of passes. This
/// is about seven times the cost of the broker's own hashes.
const MAX_ARGON2_COST: u64 = 256 << 10;
/// The minimum capacity of a verification's memory, in blocks of 1 KiB. glibc unmaps an allocation
/// above 32 MiB when it is freed, but retains smaller ones in each thread's arena. The unused
/// capacity is never resident.
const MIN_ARGON2_CAPACITY: usize = 33 << 10;

/// A password hashing algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Hashing {
    /// Argon2id, which resists brute-force attacks. RabbitMQ cannot import these hashes.
    Argon2,
    /// RabbitMQ's default, `rabbit_password_hashing_sha256`.
    Sha256,
    /// RabbitMQ's `rabbit_password_hashing_sha512`.
    Sha512,
    /// `rabbit_password_hashing_md5`, from RabbitMQ 3.5 and older. It is weak, and exists so that
    /// imported users can log in.
    Md5,
}

/// A salted hash of a password.
///
/// ```
/// use leveret_broker::{Hashing, PasswordHash};
///
/// let hash = PasswordHash::new("secret", Hashing::Sha256)?;
/// assert!(hash.verify("secret") && !hash.verify("guess"));
/// # Ok::<(), leveret_broker::Refusal>(())
/// ```
#[derive(Clone, Serialize, Deserialize)]
pub struct PasswordHash {
    hashing: Hashing,
    encoded: String,
    /// A salted SHA-256 digest of a password that passed verification, so that only the first login
    /// runs Argon2.
    #[serde(skip)]
    verified_digest: OnceLock<Vec<u8>>,
}

impl PasswordHash {
    /// Hashes `password` with a new random salt. Argon2 blocks for tens of milliseconds.
    pub fn new(password: &str, hashing: Hashing) -> Result<Self, Refusal> {
        let password = password.as_bytes();
        let encoded = match hashing {
            Hashing::Argon2 => Argon2::default()
                .hash_password(password)
                .map_err(|error| Refusal::internal(format!("cannot hash the password: {error}")))?
                .to_string(),
            Hashing::Sha256 => encode_with_new_salt::<Sha256>(password)?,
            Hashing::Sha512 => encode_with_new_salt::<Sha512>(password)?,
            Hashing::Md5 => encode_with_new_salt::<Md5>(password)?,
        };
        Ok(Self { hashing, encoded, verified_digest: OnceLock::new() })
    }

    /// Parses the output of [`encoded`](Self::encoded), or a `password_hash` from RabbitMQ.
    pub fn parse(encoded: &str, hashing: Hashing) -> Result<Self, Refusal> {
        let has_digest_len =
            |len| BASE64_STANDARD.decode(encoded).is_ok_and(|hash| hash.len() == SALT_LEN + len);
        let is_valid = match hashing {
            Hashing::Argon2 => parse_argon2_cost(encoded).is_some(),
            Hashing::Sha256 => has_digest_len(Sha256::output_size()),
            Hashing::Sha512 => has_digest_len(Sha512::output_size()),
            Hashing::Md5 => has_digest_len(Md5::output_size()),
        };
        if !is_valid {
            return Err(Refusal::precondition(format!(
                "the password hash is not a valid {hashing:?} hash"
            )));
        }
        if parse_argon2_cost(encoded).is_some_and(|cost| cost > MAX_ARGON2_COST) {
            return Err(Refusal::precondition(format!(
                "the password hash is too costly: its Argon2 cost (m * t) exceeds \
                 {MAX_ARGON2_COST}"
            )));
        }
        Ok(Self { hashing, encoded: encoded.into(), verified_digest: OnceLock::new() })
    }

    /// Restores a stored hash, which was validated when it was set.
    pub(crate) fn from_stored(hashing: Hashing, encoded: String) -> Self {
        Self { hashing, encoded, verified_digest: OnceLock::new() }
    }

    /// Returns the hashing algorithm.
    pub fn hashing(&self) -> Hashing {
        self.hashing
    }

    /// Returns a PHC string for Argon2, and otherwise the salt and digest in base64, which is
    /// RabbitMQ's format.
    pub fn encoded(&self) -> &str {
        &self.encoded
    }

    /// Returns whether `password` matches this hash. Argon2 blocks for as long as in
    /// [`new`](Self::new).
    pub fn verify(&self, password: impl AsRef<[u8]>) -> bool {
        let password = password.as_ref();
        let stored = || BASE64_STANDARD.decode(&self.encoded).unwrap_or_default();
        match self.hashing {
            Hashing::Sha256 => matches_salted_digest::<Sha256>(&stored(), password),
            Hashing::Sha512 => matches_salted_digest::<Sha512>(&stored(), password),
            Hashing::Md5 => matches_salted_digest::<Md5>(&stored(), password),
            Hashing::Argon2 => verify_argon2(&self.encoded, password).unwrap_or(false),
        }
    }

    /// Like [`verify`](Self::verify), but an Argon2 hash matches only a password that has passed
    /// verification before.
    pub(crate) fn verify_without_argon2(&self, password: &[u8]) -> bool {
        if self.hashing != Hashing::Argon2 {
            return self.verify(password);
        }
        let digest = self.verified_digest.get();
        digest.is_some_and(|digest| matches_salted_digest::<Sha256>(digest, password))
    }

    /// Verifies `password`, running Argon2 on a blocking thread so that other tasks are not
    /// delayed.
    pub(crate) async fn verify_without_blocking(&self, password: &[u8]) -> bool {
        // Once the correct password is known, its digest also refuses every other password.
        if self.hashing != Hashing::Argon2 || self.verified_digest.get().is_some() {
            return self.verify_without_argon2(password);
        }
        let permit = HashingPermit::acquire().await;
        let (hash, candidate) = (self.clone(), password.to_vec());
        let is_verified =
            permit.run_blocking(move || Ok(hash.verify(candidate))).await.unwrap_or(false);
        if is_verified && let Ok(salt) = random::generate_bytes::<SALT_LEN>() {
            self.verified_digest.get_or_init(|| compute_salted_digest::<Sha256>(&salt, password));
        }
        is_verified
    }
}

/// A permit to run Argon2. Each run allocates 19 MiB, so a semaphore limits the concurrency.
pub(crate) struct HashingPermit {
    _permit: Option<SemaphorePermit<'static>>,
}

impl HashingPermit {
    pub(crate) async fn acquire() -> Self {
        static PERMITS: Semaphore = Semaphore::const_new(2);
        Self { _permit: PERMITS.acquire().await.ok() }
    }

    pub(crate) async fn run_blocking<T: Send + 'static>(
        self,
        operation: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let task = tokio::task::spawn_blocking(move || {
            let _permit = self;
            operation()
        });
        task.await.map_err(|error| Refusal::internal(error.to_string()))?
    }
}

/// Returns whether `password` matches the PHC string `encoded`, or `None` if that is invalid.
fn verify_argon2(encoded: &str, password: &[u8]) -> Option<bool> {
    let hash = phc::PasswordHash::new(encoded).ok()?;
    let algorithm = Algorithm::new(hash.algorithm.as_str()).ok()?;
    let version = hash.version.map(Version::try_from).transpose().ok()?.unwrap_or_default();
    let (params, salt, expected) = (Params::try_from(&hash).ok()?, hash.salt?, hash.hash?);
    let mut blocks = Vec::new();
    blocks.try_reserve_exact(params.block_count().max(MIN_ARGON2_CAPACITY)).ok()?;
    blocks.resize(params.block_count(), Block::new());
    let mut output = vec![0; expected.len()];
    Argon2::new(algorithm, version, params)
        .hash_password_into_with_memory(password, &salt, &mut output, blocks)
        .ok()?;
    Some(output.ct_eq(expected.as_bytes()).into())
}

/// Returns the memory cost times the time cost, or `None` if `encoded` is not an Argon2 hash.
fn parse_argon2_cost(encoded: &str) -> Option<u64> {
    let hash = phc::PasswordHash::new(encoded).ok()?;
    Algorithm::new(hash.algorithm.as_str()).ok()?;
    let params = Params::try_from(&hash).ok()?;
    Some(u64::from(params.m_cost()) * u64::from(params.t_cost()))
}

fn encode_with_new_salt<D: Digest>(password: &[u8]) -> Result<String, Refusal> {
    let salt = random::generate_bytes::<SALT_LEN>()?;
    Ok(BASE64_STANDARD.encode(compute_salted_digest::<D>(&salt, password)))
}

/// Returns `salt`, followed by the digest of `salt` and `password`.
fn compute_salted_digest<D: Digest>(salt: &[u8], password: &[u8]) -> Vec<u8> {
    [salt, &D::new().chain_update(salt).chain_update(password).finalize()].concat()
}

fn matches_salted_digest<D: Digest>(stored: &[u8], password: &[u8]) -> bool {
    stored
        .get(..SALT_LEN)
        .is_some_and(|salt| compute_salted_digest::<D>(salt, password).ct_eq(stored).into())
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PasswordHash").field("hashing", &self.hashing).finish_non_exhaustive()
    }
}
