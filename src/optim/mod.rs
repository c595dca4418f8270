//! The optimizer, with its update rules, loss scaling and learning-rate schedules.

mod audit;
mod captured;
mod cpu;
mod cuda;
mod gradients;
mod optimizer;
mod rule;
mod schedule;
mod slot;
mod step;
mod stored;
mod update;

pub(crate) use audit::{Account, Audit, Change};
pub use captured::Captured;
pub use optimizer::{Optimizer, Step};
pub use rule::{AdamW, Rule, Sgd, Update};
pub use schedule::Schedule;
