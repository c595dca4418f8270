//! Hashing a value, to compare it with another process's or to name a cache.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// Returns a hash that is the same for equal values in every process of one build.
pub(crate) fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
