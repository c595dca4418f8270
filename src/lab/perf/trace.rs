//! Writing a profile in Chrome's trace event format.

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::lab::Profile;
use crate::{Result, disk};

impl Profile {
    /// Writes a trace that <https://ui.perfetto.dev> opens. It has tracks for phases, modules,
    /// kernels and waits for data, and a graph of each kind of memory.
    pub fn write_trace(&self, file: impl AsRef<Path>) -> Result<()> {
        // Times are whole nanoseconds, so that neighboring spans never seem to overlap.
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let span = |track: usize, name: &str, start: Instant, time: Duration, args: Value| {
            json!({
                "ph": "X", "pid": 1, "tid": track, "name": name,
                "ts": micros(start - self.start), "dur": micros(time), "args": args
            })
        };
        let mut events = Vec::new();
        for (track, name) in (1..).zip(["phase", "module", "kernel", "waiting for data"]) {
            let args = json!({ "name": name });
            events.push(
                json!({ "ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": args }),
            );
        }
        let mut launches: Vec<_> = self.launches.iter().collect();
        launches.sort_by_key(|(launch, _)| launch.start);
        for phase in launches.chunk_by(|a, b| a.0.phase == b.0.phase) {
            let modules = phase.chunk_by(|a, b| a.1 == b.1).map(|run| (2, run[0].1.clone(), run));
            for (track, name, run) in modules.chain([(1, phase[0].0.phase.to_string(), phase)]) {
                let (first, _) = run[0];
                let (last, _) = run[run.len() - 1];
                let time = last.start + last.time - first.start;
                events.push(span(track, &name, first.start, time, json!({})));
            }
        }
        for (launch, module) in launches {
            let args = json!({ "module": module, "flops": launch.flops, "bytes": launch.bytes });
            events.push(span(3, launch.name, launch.start, launch.time, args));
            let memory = launch.memory;
            let name = format!("bytes on {}", launch.device);
            let args = json!({
                "weights": memory.weights,
                "gradients": memory.gradients,
                "optimizer": memory.optimizer,
                "activations": memory.activations(),
            });
            let ts = micros(launch.start - self.start);
            events.push(json!({ "ph": "C", "pid": 1, "name": name, "ts": ts, "args": args }));
        }
        for &(start, time) in &self.waits {
            events.push(span(4, "data", start, time, json!({})));
        }
        disk::write(file, json!({ "traceEvents": events }).to_string())
    }
}
