//! Device copies, events, and the capture and replay of graphs.

mod common;

use std::thread;
use std::time::Duration;

use common::{Rig, shape};
use halfstep_sim::CaptureMode::{Global, Relaxed, ThreadLocal};
use halfstep_sim::{Device, Function, GraphExec, Result, Status, Stream};

/// A device with a stream, four words of 10, and a kernel that adds one to each.
struct Bench {
    device: Device,
    stream: Stream,
    words: u64,
    increment: Function,
}

type Call = fn(&mut Bench) -> Result<()>;

impl Bench {
    fn new() -> Bench {
        let source = common::ptx(
            ".reg .b32 t; .reg .b64 at; mov.u32 t, %tid.x; mad.wide.u32 at, t, 4, %array;
            red.global.add.u32 [at], 1;",
        );
        let mut rig = Rig::new(source.as_bytes());
        let words = u64::from_ne_bytes(rig.upload(&[10u32; 4]));
        let Rig { mut device, module } = rig;
        device.synchronize_all().unwrap();
        let (stream, increment) =
            (device.create_stream(), device.function(module, "test").unwrap());
        Bench { device, stream, words, increment }
    }

    fn increment(&mut self) -> Result<()> {
        self.device.launch(self.stream, self.increment, shape(1, 4), &[&self.words.to_ne_bytes()])
    }

    /// Reads through the null stream, so that the bench's own does not run.
    fn peek(&mut self) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(
            self.device.download(Stream::default(), self.words, 16).unwrap(),
        )
    }

    fn capture(&mut self, call: Call) -> GraphExec {
        self.device.begin_capture(self.stream, Global).unwrap();
        call(self).unwrap();
        let graph = self.device.end_capture(self.stream).unwrap();
        let executable = self.device.instantiate(graph).unwrap();
        self.device.destroy_graph(graph).unwrap();
        executable
    }

    fn end(&mut self) -> Status {
        status(self.device.end_capture(self.stream))
    }
}

fn status<T>(outcome: Result<T>) -> Status {
    outcome.map_or_else(|error| error.status, |_| Status::Success)
}

fn elsewhere<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join().unwrap())
}

#[test]
fn a_device_copy_must_fit_and_not_overlap() {
    let Bench { mut device, stream, words, .. } = Bench::new();
    for (to, from) in [(words + 12, words), (words, words + 12), (words + 4, words)] {
        assert_eq!(status(device.copy(stream, to, from, 8)), Status::InvalidValue);
    }
    device.copy(stream, words + 8, words, 8).unwrap();
}

#[test]
fn waiting_for_an_event_runs_its_stream_that_far_and_notes_the_time() {
    let mut b = Bench::new();
    let [start, end] = [(); 2].map(|()| b.device.create_event(true));
    for event in [start, end] {
        b.increment().unwrap();
        b.device.record(event, b.stream).unwrap();
    }
    b.device.wait_for(start).unwrap();
    assert_eq!(b.peek(), [11; 4]);
    assert_eq!(status(b.device.elapsed(start, end)), Status::NotReady);
    thread::sleep(Duration::from_millis(5));
    b.device.wait_for(end).unwrap();
    assert!(b.device.elapsed(start, end).unwrap() >= 5.0);
    assert!(b.device.elapsed(end, start).unwrap() <= -5.0);

    b.device.record(end, b.stream).unwrap();
    assert_eq!(status(b.device.elapsed(start, end)), Status::NotReady);
}

#[test]
fn unrecorded_untimed_destroyed_and_captured_events_have_no_time() {
    let Bench { mut device, stream, .. } = Bench::new();
    let [fresh, untimed, destroyed] = [true, false, true].map(|timed| device.create_event(timed));
    device.record(untimed, stream).unwrap();
    device.record(destroyed, stream).unwrap();
    device.destroy_event(destroyed).unwrap();
    device.wait_for(fresh).unwrap();
    device.synchronize(stream).unwrap();
    for event in [fresh, untimed, destroyed] {
        assert_eq!(status(device.elapsed(event, event)), Status::InvalidHandle);
    }
    device.begin_capture(stream, Relaxed).unwrap();
    device.record(fresh, stream).unwrap();
    assert_eq!(status(device.elapsed(fresh, fresh)), Status::CapturedEvent);
    assert_eq!(status(device.wait_for(fresh)), Status::CapturedEvent);
    assert_eq!(status(device.end_capture(stream)), Status::CaptureInvalidated);
}

#[test]
fn captured_work_runs_only_when_replayed_on_any_stream() {
    let mut b = Bench::new();
    let graph = b.capture(|b| {
        b.device.fill(b.stream, b.words, 4, 0)?;
        b.increment()?;
        b.device.copy(b.stream, b.words + 4, b.words + 8, 4)?;
        b.increment()
    });
    b.device.synchronize_all().unwrap();
    assert_eq!(b.peek(), [10; 4]);
    b.device.launch_graph(Stream::default(), graph).unwrap();
    b.device.launch_graph(b.stream, graph).unwrap();
    b.device.destroy_executable(graph).unwrap();
    assert_eq!(b.peek(), [2, 12, 12, 12]);
    b.device.synchronize(b.stream).unwrap();
    assert_eq!(b.peek(), [2, 14, 14, 14]);
    assert_eq!(status(b.device.launch_graph(b.stream, graph)), Status::InvalidHandle);
}

#[test]
fn a_replay_that_touches_freed_memory_faults() {
    let calls: [Call; 3] = [
        Bench::increment,
        |b| b.device.fill(b.stream, b.words, 4, 0),
        |b| b.device.copy(b.stream, b.words, b.words + 4, 4),
    ];
    for call in calls {
        let mut b = Bench::new();
        let graph = b.capture(call);
        b.device.free(b.words).unwrap();
        b.device.launch_graph(b.stream, graph).unwrap();
        assert_eq!(status(b.device.synchronize(b.stream)), Status::IllegalAddress);
        assert!(b.device.fault().unwrap().report.contains("no live allocation"));
    }
}

#[test]
fn waits_and_pageable_copies_invalidate_even_a_relaxed_capture() {
    let calls: [Call; 4] = [
        |b| b.device.synchronize(b.stream),
        |b| b.device.synchronize_all(),
        |b| b.device.upload(b.stream, b.words, &[0]),
        |b| b.device.download(b.stream, b.words, 4).map(drop),
    ];
    for call in calls {
        let mut b = Bench::new();
        b.device.begin_capture(b.stream, Relaxed).unwrap();
        assert_eq!(status(call(&mut b)), Status::CaptureUnsupported);
        assert_eq!(status(b.increment()), Status::CaptureInvalidated);
        assert_eq!(b.end(), Status::CaptureInvalidated);
        call(&mut b).unwrap();
    }
}

#[test]
fn the_mode_decides_which_threads_may_allocate_free_and_wait_for_other_streams() {
    let calls: [Call; 3] = [
        |b| b.device.allocate(4).map(drop),
        |b| b.device.free(b.words),
        |b| b.device.synchronize(Stream::default()),
    ];
    for (mode, barred) in [(Global, [true; 2]), (ThreadLocal, [true, false]), (Relaxed, [false; 2])]
    {
        for (call, other) in calls.into_iter().flat_map(|call| [(call, false), (call, true)]) {
            let mut b = Bench::new();
            b.device.begin_capture(b.stream, mode).unwrap();
            let outcome = if other { elsewhere(|| call(&mut b)) } else { call(&mut b) };
            let expected = match barred[usize::from(other)] {
                true => (Status::CaptureUnsupported, Status::CaptureInvalidated),
                false => (Status::Success, Status::Success),
            };
            assert_eq!((status(outcome), b.end()), expected, "{mode:?}, other thread: {other}");
        }
    }
}

#[test]
fn a_capture_begins_once_on_a_created_stream_and_ends_on_its_thread() {
    let mut b = Bench::new();
    let graph = b.capture(Bench::increment);
    let null = b.device.begin_capture(Stream::default(), Relaxed);
    assert_eq!(status(null), Status::CaptureUnsupported);
    assert_eq!(b.end(), Status::IllegalState);
    for (mode, ended) in [(ThreadLocal, Status::CaptureWrongThread), (Relaxed, Status::Success)] {
        b.device.begin_capture(b.stream, mode).unwrap();
        assert_eq!(status(b.device.begin_capture(b.stream, mode)), Status::IllegalState);
        assert_eq!(elsewhere(|| b.end()), ended);
    }
    b.device.begin_capture(b.stream, Relaxed).unwrap();
    assert_eq!(status(b.device.launch_graph(b.stream, graph)), Status::CaptureUnsupported);
}
