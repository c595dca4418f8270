//! Spreads the clusters of a launch over host threads, in a shuffled order.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use super::{Bytes, Counts, Global, Kernel};
use crate::Result;

/// The least work that pays for starting a thread.
const WORK_PER_THREAD: Duration = Duration::from_micros(500);

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// The geometry of a launch, and its attributes.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared: u32,
    /// The blocks of a cluster.
    pub cluster: [u32; 3],
    /// Whether it may start before the grid before it ends: programmatic stream serialization.
    pub starts_early: bool,
}

impl Shape {
    /// A launch with no attributes.
    pub fn new(grid: [u32; 3], block: [u32; 3], shared: u32) -> Shape {
        Shape { grid, block, shared, cluster: [1; 3], starts_early: false }
    }

    pub(crate) fn cluster_size(&self) -> usize {
        self.cluster.iter().map(|&n| n as usize).product()
    }

    /// The grid, in clusters.
    pub(crate) fn clusters(&self) -> [u32; 3] {
        [0, 1, 2].map(|axis| self.grid[axis] / self.cluster[axis])
    }

    pub(crate) fn threads(&self) -> usize {
        self.block.iter().map(|&n| n as usize).product()
    }
}

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub shape: Shape,
    pub parameters: Bytes,
    /// That each thread starts with, or 0 if that is not known.
    pub registers: u32,
}

impl Launch {
    /// The counts are all zero unless `counting`.
    pub fn run(&self, global: &Global, seed: u64, counting: bool) -> Result<Counts> {
        let mut order: Vec<u64> =
            (0..self.shape.clusters().map(u64::from).iter().product()).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);

        // The first cluster shows how many threads the rest are worth.
        let mut cluster = Cluster::new(self, global, counting);
        let start = Instant::now();
        cluster.run(order[0], seed)?;
        let rest = &order[1..];
        let worth = start.elapsed().div_duration_f64(WORK_PER_THREAD) * rest.len() as f64;

        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let total = Mutex::new(Counts::default());
        let work = |mut cluster: Cluster| {
            while failure.get().is_none()
                && let Some(&index) = rest.get(next.fetch_add(1, Relaxed))
            {
                if let Err(error) = cluster.run(index, seed) {
                    failure.get_or_init(|| error);
                }
            }
            for counts in cluster.counts() {
                total.lock().expect("adding does not panic").add(counts);
            }
        };
        thread::scope(|scope| {
            for _ in 1..(worth as usize).min(*CORES).min(rest.len()) {
                scope.spawn(|| work(Cluster::new(self, global, counting)));
            }
            work(cluster);
        });
        failure.into_inner().map_or(Ok(total.into_inner().expect("adding does not panic")), Err)
    }
}
