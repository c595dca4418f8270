//! TensorBoard's event files. Each record is a protocol buffer with its length and two checksums.

use std::path::Path;
use std::time::SystemTime;

use prost::Message;

use super::log::Log;
use crate::Result;
use crate::lab::numerics::reading::{Reading, phase_name};

// These messages have only the fields that a run fills, under the numbers that they have in
// TensorBoard's `event.proto` and `summary.proto`.

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    scalar: Option<f32>,
    #[prost(message, optional, tag = "5")]
    histogram: Option<Buckets>,
}

#[derive(Message)]
struct Buckets {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    count: f64,
    #[prost(double, repeated, tag = "6")]
    limits: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    counts: Vec<f64>,
}

pub struct Events(Log);

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Events {
    /// Starts a new event file in the folder `run`. It tells TensorBoard to forget what earlier
    /// files hold from `first_step` on.
    pub fn create(run: &Path, first_step: u64) -> Result<Self> {
        let name = format!("events.out.tfevents.{:.6}.halfstep", now());
        let mut events = Self(Log::open(&run.join("tensorboard"), &name, true)?);
        events.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        const START: i32 = 1;
        events.write(Event {
            step: first_step as i64,
            session_log: Some(SessionLog { status: START }),
            ..Event::default()
        })?;
        Ok(events)
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let checksum = |bytes: &[u8]| {
            crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        };
        let body = Event { wall_time: now(), ..event }.encode_to_vec();
        let length = (body.len() as u64).to_le_bytes();
        self.0.write(&[&length[..], &checksum(&length), &body, &checksum(&body)].concat())
    }

    fn summarize(&mut self, step: u64, values: impl Iterator<Item = Value>) -> Result<()> {
        let summary = Some(Summary { values: values.collect() });
        self.write(Event { step: step as i64, summary, ..Event::default() })
    }

    pub fn scalars(&mut self, step: u64, metrics: &[(impl ToString, f64)]) -> Result<()> {
        let values = metrics.iter().map(|(tag, x)| Value {
            tag: tag.to_string(),
            scalar: Some(*x as f32),
            histogram: None,
        });
        self.summarize(step, values)
    }

    /// Writes each reading's histogram. Its axis is the base-2 logarithm of the magnitude.
    pub fn histograms(&mut self, step: u64, readings: &[Reading]) -> Result<()> {
        let value = |x: &Reading| {
            let bins =
                x.histogram.bins().map(|(exponent, count)| (f64::from(exponent + 1), count as f64));
            let (limits, counts): (Vec<_>, Vec<_>) = bins.unzip();

            let tag = format!("{}/{}/{} {}", x.module, phase_name(x.phase), x.op, x.tensor);
            let histogram = Some(Buckets {
                min: limits.first()? - 1.0,
                max: *limits.last()?,
                count: counts.iter().sum(),
                limits,
                counts,
            });
            Some(Value { tag, scalar: None, histogram })
        };
        self.summarize(step, readings.iter().filter_map(value))
    }
}
