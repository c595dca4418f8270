//! TensorBoard's event files: records of protocol buffers, each with its length and checksums.

use std::path::Path;
use std::time::SystemTime;

use prost::Message;

use super::Reading;
use super::files::Log;
use super::reading::phase_name;
use crate::Result;

// The fields that we fill, under their numbers in TensorBoard's `event.proto` and `summary.proto`.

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

pub(super) struct Events(Log);

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Events {
    /// TensorBoard forgets what earlier files have from `first_step` on.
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
        let checksum = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
        let body = Event { wall_time: now(), ..event }.encode_to_vec();
        let length = (body.len() as u64).to_le_bytes();
        let [of_length, of_body] = [&length[..], &body].map(|x| checksum(x).to_le_bytes());
        self.0.write(&[&length[..], &of_length, &body, &of_body].concat())
    }

    fn summarise(&mut self, step: u64, values: impl Iterator<Item = Value>) -> Result<()> {
        let summary = Some(Summary { values: values.collect() });
        self.write(Event { step: step as i64, summary, ..Event::default() })
    }

    pub fn scalars<'a>(
        &mut self,
        step: u64,
        all: impl Iterator<Item = (&'a str, f64)>,
    ) -> Result<()> {
        let scalar = |(tag, x): (&str, f64)| Value {
            tag: tag.into(),
            scalar: Some(x as f32),
            histogram: None,
        };
        self.summarise(step, all.map(scalar))
    }

    /// The histograms, which are of log2 of the magnitudes.
    pub fn histograms(&mut self, step: u64, readings: &[Reading]) -> Result<()> {
        let value = |x: &Reading| {
            let bins =
                x.histogram.bins().map(|(exponent, count)| (f64::from(exponent + 1), count as f64));
            let (limits, counts): (Vec<_>, Vec<_>) = bins.unzip();
            let (min, max, count) = (limits.first()? - 1.0, *limits.last()?, counts.iter().sum());
            let tag = format!("{}/{}/{} {}", x.module, phase_name(x.phase), x.op, x.tensor);
            let histogram = Some(Buckets { min, max, count, limits, counts });
            Some(Value { tag, scalar: None, histogram })
        };
        self.summarise(step, readings.iter().filter_map(value))
    }
}
