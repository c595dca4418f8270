//! Standard layers, and the [`Module`] and [`Layer`] traits that turn a struct into a model.

mod conv;
mod ema;
pub(crate) mod foreign;
mod init;
mod layers;
mod module;
mod norms;
mod sequential;
mod sharded;
mod transformer;
pub(crate) mod weights;
pub(crate) mod writing;

pub use conv::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Sides};
pub use ema::Ema;
pub use init::Init;
pub use layers::{Dropout, Embedding, Linear};
pub use module::{Layer, Module, StateDict, Unmatched, Visitor, module_scope};
#[doc(hidden)]
pub use module::{NoModule, Unlisted};
pub(crate) use module::{TryClone, all_of, all_paths};
pub use norms::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use sequential::Sequential;
pub use sharded::shard_weights;
pub use transformer::{MultiheadAttention, TransformerEncoderLayer};
