//! The optimizer, with its update rules, loss scaling and learning-rate schedules.

mod captured;
mod cpu;
mod cuda;
mod gradients;
mod optimizer;
mod rule;
mod schedule;
mod step;

pub use captured::Captured;
pub use optimizer::{LossScale, Optimizer, Step};
pub use rule::{AdamW, Rule, Sgd, Update};
pub use schedule::Schedule;
