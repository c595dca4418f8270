//! The optimizer, with its update rules, loss scaling and learning-rate schedules.

mod audit;
mod bucket;
mod captured;
mod cpu;
mod cuda;
mod custom;
mod gradients;
mod optimizer;
mod round;
mod rule;
mod schedule;
mod shard;
mod slot;
mod step;
mod stored;
mod team;
mod update;

pub(crate) use audit::{Account, Audit, Change};
pub use captured::Captured;
pub(crate) use optimizer::MOST_SKIPS;
pub use optimizer::{Optimizer, Step};
pub use rule::{AdamW, Rule, Sgd, Update};
pub use schedule::Schedule;
pub(crate) use team::Meeting;
