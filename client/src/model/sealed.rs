//! The supertraits that seal the traits in [`bounds`](crate::bounds).
//!
//! Each trait is public but has no public path, so other crates cannot implement it. A single trait
//! cannot seal all the bounds, because its blanket implementations would overlap.

/// Seals `ToText`.
pub trait SealedText {}

/// Seals `AsExchange`.
pub trait SealedExchange {}

/// Seals `AsQueue`.
pub trait SealedQueue {}

/// Seals `Content`.
pub trait SealedContent {}

/// Seals `Carries<M>`.
pub trait SealedCarries<M> {}

/// Seals `Declared`.
pub trait SealedDeclared {}
