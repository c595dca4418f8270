//! The optimizer, with its update rules, loss scaling and learning-rate schedules.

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
mod stats;
mod step;
mod stored;
mod team;
mod update;

pub use captured::Captured;
pub(crate) use optimizer::MOST_SKIPS;
pub use optimizer::{Optimizer, Step};
pub use rule::{AdamW, Rule, Sgd, Update};
pub use schedule::Schedule;
pub(crate) use stats::{StatsLevel, StepReport, UpdateStats, WeightChange};
pub(crate) use team::CommStats;
