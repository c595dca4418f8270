//! The signals and limits that the process inherits on Unix.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn prepare() {
    // A write past the limit on a file's size is then an error like a full disk, and not the end.
    _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
    // Each token file stays open, and a data set may have thousands.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    #[cfg(all(feature = "mpi", target_os = "linux"))]
    hangup::restore();
}

/// UCX, which many an MPI links, takes SIGHUP for its debugging as it loads, even under `nohup`.
#[cfg(all(feature = "mpi", target_os = "linux"))]
mod hangup {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

    /// What is listed in this section runs before any library starts.
    #[used]
    #[unsafe(link_section = ".preinit_array")]
    static BEFORE_LIBRARIES: extern "C" fn() = remember;

    extern "C" fn remember() {
        // SAFETY: it installs no handler.
        INHERITED.store(unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) }, Relaxed);
    }

    pub fn restore() {
        // SAFETY: a new process inherits only the default action or none, and so this is no handler.
        unsafe { libc::signal(libc::SIGHUP, INHERITED.load(Relaxed)) };
    }
}
