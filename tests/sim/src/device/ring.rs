//! A stand-in for NCCL's collectives. Each rank is a process with a simulator of its own, and they meet in a folder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::stream::Work;
use super::{Device, Stream};
use crate::exec::Global;
use crate::{Result, Status};

/// Real ranks would wait for ever.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Ring {
    folder: PathBuf,
    pub rank: usize,
    pub count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
}

/// Each is as many bytes as its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Element {
    U8 = 1,
    Bf16 = 2,
    F32 = 4,
}

pub(crate) struct Collective {
    pub ring: Arc<Ring>,
    /// Counts the ring's calls.
    pub number: u64,
    pub kind: Kind,
    pub element: Element,
    /// The call's count, in bytes.
    pub bytes: usize,
    pub from: u64,
    pub to: u64,
}

fn refuse<T>(report: impl Into<String>) -> Result<T> {
    Err(Status::InvalidValue.because(report.into()))
}

impl Ring {
    /// As NCCL does, it waits for all ranks, and refuses two on one GPU.
    pub fn join(id: &str, rank: usize, count: usize, gpu: i32) -> Result<Self> {
        let ring = Self { folder: std::env::temp_dir().join(id), rank, count };
        let gpus = ring.swap(0, &gpu.to_le_bytes())?;
        match gpus.iter().filter(|other| **other == gpus[rank]).count() {
            1 => Ok(ring),
            _ => refuse(format!("NCCL: two ranks are on GPU {gpu}")),
        }
    }

    /// Every rank's bytes. The folder is there only while a file in it is still to be read.
    fn swap(&self, number: u64, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let path = |from: usize, to: usize| self.folder.join(format!("{number}-{from}-{to}"));
        let start = Instant::now();
        let retry = |attempt: &dyn Fn() -> std::io::Result<Vec<u8>>| loop {
            match attempt() {
                Ok(bytes) => return Ok(bytes),
                Err(_) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_micros(200)),
                Err(error) => {
                    return refuse(format!("NCCL: a rank never made call {number}: {error}"));
                }
            }
        };
        for whole in (0..self.count).map(|to| path(self.rank, to)) {
            let partial = whole.with_extension("partial");
            let write = || fs::create_dir_all(&self.folder).and_then(|()| fs::write(&partial, own));
            retry(&|| write().and_then(|()| fs::rename(&partial, &whole)).map(|()| Vec::new()))?;
        }
        let take = |from| {
            retry(&|| fs::read(path(from, self.rank)))
                .inspect(|_| _ = fs::remove_file(path(from, self.rank)))
        };
        (0..self.count)
            .map(take)
            .collect::<Result<_>>()
            .inspect(|_| _ = fs::remove_dir(&self.folder))
    }
}

impl Collective {
    /// Of what it sends and of what it receives.
    fn sizes(&self) -> [usize; 2] {
        match self.kind {
            Kind::AllReduce => [self.bytes, self.bytes],
            Kind::ReduceScatter => [self.bytes * self.ring.count, self.bytes],
            Kind::AllGather => [self.bytes, self.bytes * self.ring.count],
        }
    }

    pub(super) fn run(&self, global: &mut Global) -> Result<()> {
        let ([sent, received], call) =
            (self.sizes(), format!("{:?}", (self.kind, self.element, self.bytes)));
        let all = self
            .ring
            .swap(self.number, &[call.as_bytes(), global.slice(self.from, sent)?].concat())?;
        let Some(all) =
            all.iter().map(|x| x.strip_prefix(call.as_bytes())).collect::<Option<Vec<_>>>()
        else {
            return refuse(format!("NCCL: another rank's call {} is not {call}", self.number));
        };
        let (out, size) = (global.slice(self.to, received)?, self.element as usize);
        if self.kind == Kind::AllGather {
            out.copy_from_slice(&all.concat());
            return Ok(());
        }
        let first = if self.kind == Kind::ReduceScatter { self.ring.rank * self.bytes } else { 0 };
        for (at, out) in (first..).step_by(size).zip(out.chunks_mut(size)) {
            // As a ring does: each part starts at another rank, and is rounded at every hop.
            let order = all.iter().cycle().skip(1 + at * all.len() / sent).take(all.len());
            let sum = order.fold(0f32, |sum, x| {
                let mut bytes = [0; 4];
                bytes[4 - size..].copy_from_slice(&x[at..at + size]);
                let sum = sum + f32::from_le_bytes(bytes);
                if self.element == Element::Bf16 { half::bf16::from_f32(sum).to_f32() } else { sum }
            });
            out.copy_from_slice(&sum.to_le_bytes()[4 - size..]);
        }
        Ok(())
    }
}

impl Device {
    /// Buffers that overlap must do so in the one way that NCCL calls in place.
    pub(crate) fn collective(&mut self, stream: Stream, call: Collective) -> Result<()> {
        let ([sent, received], own) = (call.sizes(), (call.ring.rank * call.bytes) as u64);
        self.global.slice(call.from, sent)?;
        self.global.slice(call.to, received)?;
        let is_in_place = match call.kind {
            Kind::AllReduce => call.to == call.from,
            Kind::ReduceScatter => call.to == call.from + own,
            Kind::AllGather => call.from == call.to + own,
        };
        if !is_in_place
            && call.from < call.to + received as u64
            && call.to < call.from + sent as u64
        {
            return refuse("NCCL: the buffers overlap, but the call is not in place");
        }
        self.enqueue(stream, Work::Collective(call))
    }
}
