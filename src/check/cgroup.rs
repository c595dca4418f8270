//! The limit on memory that Linux's control groups put on this process, as Docker and Slurm do.

use std::fs;
use std::path::Path;

pub struct Limit {
    pub total: u64,
    /// The bytes that are left. Cached files count as free, since the system gives their memory up.
    pub free: u64,
}

/// Returns the tightest limit among the process's own group and all the groups above it.
pub fn limit() -> Option<Limit> {
    tightest(&fs::read_to_string("/proc/self/cgroup").ok()?, "/sys/fs/cgroup".as_ref())
}

/// Finds the tightest limit. `groups` has a line for each hierarchy, with its number, its
/// controllers and the path of the process's group.
fn tightest(groups: &str, mounts: &Path) -> Option<Limit> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        // Version 2 of control groups has a single hierarchy, which lists no controllers.
        let (root, file, keys) = match controllers {
            "" => (mounts.to_owned(), "memory.max", ["anon", "shmem"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mounts.join("memory"), "memory.limit_in_bytes", ["total_rss", "total_shmem"])
            }
            _ => continue,
        };
        // In a container the path may not exist, and the root is then the container's own group.
        let folders = Path::new(path.trim_start_matches('/')).ancestors().map(|x| root.join(x));
        limits.extend(folders.filter_map(|folder| of_group(&folder, file, keys)));
    }
    limits
        .into_iter()
        .reduce(|a, b| Limit { total: a.total.min(b.total), free: a.free.min(b.free) })
}

/// Reads one group's limit from `file`. `keys` name the entries of `memory.stat` that count memory
/// in use. A group without a limit has `max` or a huge number in `file`.
fn of_group(folder: &Path, file: &str, keys: [&str; 2]) -> Option<Limit> {
    let total: u64 = fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()?;
    let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let counts = stat.lines().filter_map(|line| line.split_once(' '));
    let used = counts.filter(|(key, _)| keys.contains(key)).filter_map(|x| x.1.parse::<u64>().ok());
    Some(Limit { total, free: total.saturating_sub(used.sum()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_of_a_job_counts_for_its_steps_in_both_versions() {
        let mounts = tempfile::tempdir().unwrap();
        for (path, contents) in [
            ("slurm/job/memory.max", "4000\n"),
            ("slurm/job/memory.stat", "anon 1000\nfile 2500\nshmem 200\n"),
            ("slurm/job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/job/memory.limit_in_bytes", "3000\n"),
            ("memory/job/memory.stat", "rss 5\ntotal_rss 500\n"),
        ] {
            let path = mounts.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        let limit = |groups| tightest(groups, mounts.path()).map(|x| (x.total, x.free));
        assert_eq!(limit("0::/slurm/job/step\n"), Some((4000, 2800)));
        assert_eq!(limit("5:cpu:/\n4:memory:/job/step\n0::/\n"), Some((3000, 2500)));
        assert_eq!(limit("0::/other\n"), None);
    }
}
