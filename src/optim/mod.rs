//! The optimizer, with its loss scaling and learning-rate schedules.

mod adamw;
mod cpu;
mod cuda;
mod gradients;
mod schedule;
mod step;

pub use adamw::{AdamW, LossScale, Step};
pub use schedule::Schedule;
