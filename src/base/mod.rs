//! Plain values that every other layer uses: errors, shapes, dtypes, number formats and recipes.

pub(crate) mod dtype;
pub(crate) mod error;
pub(crate) mod format;
pub(crate) mod hash;
pub(crate) mod precision;
pub(crate) mod random;
pub(crate) mod rounding;
pub(crate) mod scaling;
pub(crate) mod scoped;
pub(crate) mod shape;
pub(crate) mod words;
