//! Events: the wall time at which the simulator reaches a place in a stream.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::{Device, Stream, Work, invalid_handle};
use crate::{Error, Result, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Event(usize);

pub(super) struct EventState {
    timed: bool,
    last: Record,
}

#[derive(Clone)]
enum Record {
    Never,
    Queued(Stream, Arc<OnceLock<Instant>>),
    /// In a capture an event only marks a dependency. No replay records it.
    Captured(Stream),
}

fn captured() -> Error {
    Status::CapturedEvent.because("the event was last recorded in a capture")
}

impl Device {
    pub fn create_event(&mut self, timed: bool) -> Event {
        let event = Event(self.handle());
        self.events.insert(event, EventState { timed, last: Record::Never });
        event
    }

    pub fn destroy_event(&mut self, event: Event) -> Result<()> {
        self.events.remove(&event).map(drop).ok_or_else(invalid_handle)
    }

    fn event(&mut self, event: Event) -> Result<&mut EventState> {
        self.events.get_mut(&event).ok_or_else(invalid_handle)
    }

    pub fn record(&mut self, event: Event, stream: Stream) -> Result<()> {
        if let Some(capture) = &mut self.queue(stream)?.capture {
            capture.work()?;
            self.event(event)?.last = Record::Captured(stream);
            return Ok(());
        }
        let time = Arc::new(OnceLock::new());
        self.event(event)?.last = Record::Queued(stream, time.clone());
        self.enqueue(stream, Work::Stamp(time))
    }

    /// Runs the event's stream up to the event, and no further.
    pub fn wait_for(&mut self, event: Event) -> Result<()> {
        const CALL: &str = "waiting for an event";
        match self.event(event)?.last.clone() {
            Record::Never => Ok(()),
            Record::Queued(stream, time) => {
                self.unsafe_in_capture(CALL)?;
                self.run_until(stream, || time.get().is_some())
            }
            Record::Captured(stream) => {
                _ = self.break_captures(CALL, |capturing, _| capturing == stream);
                Err(captured())
            }
        }
    }

    /// Puts the later work of `stream` behind the event's last record.
    pub fn put_behind(&mut self, stream: Stream, event: Event) -> Result<()> {
        self.outside_capture(stream, "a wait between streams")?;
        match self.event(event)?.last.clone() {
            Record::Never => Ok(()),
            Record::Queued(other, time) => self.enqueue(stream, Work::Wait(other, time)),
            Record::Captured(_) => Err(captured()),
        }
    }

    /// In milliseconds, and negative if `end` came first.
    pub fn elapsed(&mut self, start: Event, end: Event) -> Result<f32> {
        let mut time = |event| match self.event(event)? {
            EventState { timed: false, .. } | EventState { last: Record::Never, .. } => {
                Err(Status::InvalidHandle.because("the event is untimed or was never recorded"))
            }
            EventState { last: Record::Captured(_), .. } => Err(captured()),
            EventState { last: Record::Queued(_, time), .. } => Ok(time.get().copied()),
        };
        let (Some(start), Some(end)) = (time(start)?, time(end)?) else {
            return Err(Status::NotReady.because("the host has not waited for the event"));
        };
        let [forward, backward] =
            [end.saturating_duration_since(start), start.saturating_duration_since(end)];
        Ok(1e3 * (forward.as_secs_f32() - backward.as_secs_f32()))
    }
}
