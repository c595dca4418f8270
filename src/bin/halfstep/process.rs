//! Adjusting the signals and the limits that the process inherits on Unix.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn prepare() {
    // With a handler, a write past the limit on a file's size fails as on a full disk, and does not
    // kill the process.
    _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
    // Each token file stays open, and a data set may have thousands.
    let files = getrlimit(Resource::Nofile);
    // macOS has no hard limit, but refuses an unlimited soft one. This number is its `OPEN_MAX`.
    let current = files.maximum.or(files.current.map(|current| current.max(10_240)));
    _ = setrlimit(Resource::Nofile, Rlimit { current, ..files });
    #[cfg(all(feature = "mpi", target_os = "linux"))]
    hangup::restore();
}

/// Many MPIs link UCX, which takes over SIGHUP for debugging as it loads, even under `nohup`. This
/// module remembers the inherited action, and puts it back.
#[cfg(all(feature = "mpi", target_os = "linux"))]
mod hangup {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

    /// The functions in this section run before any shared library is initialized.
    #[used]
    #[unsafe(link_section = ".preinit_array")]
    static BEFORE_LIBRARIES: extern "C" fn() = remember;

    extern "C" fn remember() {
        // SAFETY: ignoring a signal installs no handler.
        INHERITED.store(unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) }, Relaxed);
    }

    pub fn restore() {
        // SAFETY: a process inherits only `SIG_DFL` or `SIG_IGN`, so this installs no handler.
        unsafe { libc::signal(libc::SIGHUP, INHERITED.load(Relaxed)) };
    }
}
