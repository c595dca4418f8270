//! Running a stranger's program in a child process, with limits on its time and memory.
//!
//! minijinja's fuel stops most templates that run away, but not all. A list that holds itself twice,
//! sixty levels deep, costs little fuel, and yet it takes forever to print or compare. A deeper one
//! overflows the stack when it is dropped. Rust can recover from none of that inside one process.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A result that can be sent from one process to another.
pub type Outcome<R> = Result<R, String>;

/// What the work on one item may take.
#[cfg_attr(not(unix), expect(dead_code))]
pub struct Limits {
    pub cpu_time: Duration,
    /// The bytes of new memory. Only Linux enforces this.
    pub memory: u64,
}

/// Yields the results of `work` on each item, which one child process computes in order. The caller
/// must stop at the first error. `work` must take no lock that another thread might hold, since the
/// child has only a copy of this thread.
#[cfg(unix)]
pub fn map<T, R: Serialize + DeserializeOwned>(
    items: &[T],
    limits: impl Fn(&T) -> Limits,
    work: impl Fn(&T) -> Outcome<R>,
) -> impl Iterator<Item = Outcome<R>> {
    use std::io::Write;

    let mut child = unix::Child::start(|mut pipe| {
        let inherited = unix::address_space();
        for item in items {
            unix::impose(limits(item), inherited);
            let mut line = serde_json::to_vec(&work(item))?;
            line.push(b'\n');
            pipe.write_all(&line)?;
        }
        Ok(())
    });
    items.iter().map(move |_| {
        let child = child.as_mut().map_err(|why| format!("no process can be started: {why}"))?;
        serde_json::from_str(&child.read_line()).unwrap_or_else(|_| Err(child.cause_of_death()))
    })
}

/// Yields the results of `work` on each item. Without `fork`, fuel is the only limit.
#[cfg(not(unix))]
pub fn map<T, R: Serialize + DeserializeOwned>(
    items: &[T],
    _: impl Fn(&T) -> Limits,
    work: impl Fn(&T) -> Outcome<R>,
) -> impl Iterator<Item = Outcome<R>> {
    items.iter().map(work)
}

#[cfg(unix)]
mod unix {
    use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter};
    use std::os::fd::{AsRawFd, RawFd};
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::ptr::null_mut;

    use super::Limits;

    pub struct Child {
        /// The id of the process, until it has been waited for.
        id: Option<libc::pid_t>,
        pipe: BufReader<PipeReader>,
    }

    impl Child {
        /// Forks a process that runs `work` and exits.
        pub fn start(work: impl FnOnce(PipeWriter) -> io::Result<()>) -> io::Result<Self> {
            let (reader, writer) = io::pipe()?;
            // SAFETY: the child only computes, allocates, which `fork` keeps usable, and writes to
            // its pipe. It never returns or unwinds into the code of its parent.
            match unsafe { libc::fork() } {
                -1 => Err(io::Error::last_os_error()),
                0 => {
                    drop(reader);
                    close_all_but(writer.as_raw_fd());
                    prepare();
                    _ = catch_unwind(AssertUnwindSafe(|| work(writer)));
                    // SAFETY: `_exit` runs no destructors and flushes none of the parent's buffers.
                    unsafe { libc::_exit(0) }
                }
                id => Ok(Self { id: Some(id), pipe: BufReader::new(reader) }),
            }
        }

        /// Reads the next line, which is empty or cut short if the child has died.
        pub fn read_line(&mut self) -> String {
            let mut line = String::new();
            _ = self.pipe.read_line(&mut line);
            line
        }

        pub fn cause_of_death(&mut self) -> String {
            let status = self.end();
            let is_slow = libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGPROF;
            let fault = if is_slow { "time" } else { "memory, or nests too deeply" };
            format!("it takes too much {fault}")
        }

        /// Kills the child if it is still running, and returns its status.
        fn end(&mut self) -> i32 {
            let mut status = 0;
            if let Some(id) = self.id.take() {
                // SAFETY: the id is that of our own child, which nothing has waited for.
                unsafe {
                    libc::kill(id, libc::SIGKILL);
                    while libc::waitpid(id, &mut status, 0) == -1
                        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
                    {
                    }
                }
            }
            status
        }
    }

    impl Drop for Child {
        fn drop(&mut self) {
            self.end();
        }
    }

    /// Closes the child's copies of its parent's files. They would keep the parent's locks held, and its
    /// pipes and sockets open, after the parent has closed them.
    fn close_all_but(kept: RawFd) {
        let entries = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
        let open = Vec::from_iter(entries.filter_map(|x| x.file_name().to_str()?.parse().ok()));
        for file in open.into_iter().filter(|&file| file != kept) {
            // SAFETY: the child never uses or drops the values that own these files in its parent.
            unsafe { libc::close(file) };
        }
    }

    /// Lets the child die at once and in silence, with no message, crash handler or core file.
    fn prepare() {
        // SAFETY: these calls change only the child's own settings, through pointers to locals.
        unsafe {
            libc::close(libc::STDERR_FILENO);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            for signal in [libc::SIGPROF, libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT] {
                libc::signal(signal, libc::SIG_DFL);
            }
            let mut blocked = std::mem::zeroed();
            libc::sigemptyset(&mut blocked);
            libc::sigprocmask(libc::SIG_SETMASK, &blocked, null_mut());
        }
    }

    /// Returns the bytes that this process has mapped, if the system tells.
    pub fn address_space() -> Option<u64> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"))?;
        Some(size.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
    }

    /// Applies the limits from now on, to a process that began with `inherited` bytes.
    pub fn impose(limits: Limits, inherited: Option<u64>) {
        let seconds = |count: u64| libc::timeval { tv_sec: count as _, tv_usec: 0 };
        let timer = libc::itimerval {
            it_interval: seconds(0),
            it_value: seconds(limits.cpu_time.as_secs()),
        };
        let mut memory = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: these calls change only the child's own settings, through pointers to locals.
        unsafe {
            libc::setitimer(libc::ITIMER_PROF, &timer, null_mut());
            if let Some(bytes) = inherited
                && libc::getrlimit(libc::RLIMIT_AS, &mut memory) == 0
            {
                memory.rlim_cur = memory.rlim_max.min((bytes + limits.memory) as _);
                libc::setrlimit(libc::RLIMIT_AS, &memory);
            }
        }
    }
}
