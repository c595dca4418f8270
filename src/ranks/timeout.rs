//! Waiting for other ranks with a time limit.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

/// Ends this process, which makes the launcher end the others. A collective cannot be cancelled, so
/// there is nothing else to do.
pub fn give_up(limit: Duration, awaited: &str) -> ! {
    let message = format!(
        "error: a rank has waited {limit:?} for {awaited}, so one is dead or stuck; if it is only \
         slow, raise HALFSTEP_TIMEOUT\n"
    );
    _ = std::io::stderr().write_all(message.as_bytes());
    signal_hook::low_level::exit(1)
}

/// Runs a call that blocks until all ranks have made it, and [gives up](give_up) after `limit`.
pub fn within<R>(limit: Duration, awaited: &str, call: impl FnOnce() -> R) -> R {
    every(limit, || give_up(limit, awaited), call)
}

/// Runs `work`, while another thread calls `tick` after each `period`.
pub fn every<R>(period: Duration, tick: impl Fn() + Send, work: impl FnOnce() -> R) -> R {
    thread::scope(|scope| {
        let (_running, done) = channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        });
        work()
    })
}

/// Calls `check` until it returns something, or returns `None` once `limit` has passed. It spins
/// for the duration `spin`, and then sleeps between the calls.
pub fn poll<T>(spin: Duration, limit: Duration, mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match (check(), start.elapsed()) {
            (None, waited) if waited > limit => return None,
            (None, waited) if waited < spin => thread::yield_now(),
            (None, waited) => thread::sleep((waited / 16).min(Duration::from_millis(2))),
            (done, _) => return done,
        }
    }
}
