//! What rounding does to a training step, and what to do about it.
//!
//! The observers in `collector` and `anomaly` look at a step as it runs, and `replay` runs a step
//! again without its effects. The `watcher` turns what they saw into readings. The rules in
//! `diagnosis` turn readings and replays into findings. `harm` ranks modules by replays, both for
//! those rules and for the `examination` of a run that is being diagnosed.

mod anomaly;
mod census;
pub mod collector;
pub mod diagnosis;
pub mod examination;
pub mod finding;
pub mod harm;
pub mod heatmap;
pub mod reading;
pub mod replay;
mod tied_head;
pub mod watcher;
