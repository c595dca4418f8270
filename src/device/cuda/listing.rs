//! Lists the CUDA launches that a thread makes, or in a dry run would make.

use std::cell::RefCell;

use super::Grid;
use crate::base::scoped;

/// One launch of a CUDA kernel, as part of a [`Launch`](crate::Launch).
///
/// Where an op makes several, they share its bytes and operations in proportion to their blocks.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct CudaLaunch {
    /// The kernel's name in its source file, as NVIDIA's profilers show it.
    pub name: String,
    /// The number of blocks in its grid.
    pub blocks: usize,
    /// Its share of the bytes of the op's inputs and outputs.
    pub bytes: usize,
    /// Its share of the op's floating-point operations.
    pub flops: usize,
}

thread_local! {
    static LISTED: RefCell<Option<Vec<CudaLaunch>>> = RefCell::default();
}

/// Adds a launch to this thread's list, if one is being kept.
pub(super) fn note(name: &str, grid: Grid) {
    let blocks = grid.blocks.iter().product();
    LISTED.with_borrow_mut(|listed| {
        if let Some(listed) = listed {
            listed.push(CudaLaunch { name: name.into(), blocks, bytes: 0, flops: 0 });
        }
    });
}

impl CudaLaunch {
    /// Runs `body`, and lists its launches, which share `bytes` and `flops` with nothing left over.
    pub(crate) fn during<R>(
        mut bytes: usize,
        mut flops: usize,
        body: impl FnOnce() -> R,
    ) -> (R, Vec<Self>) {
        let (result, listed) = scoped::with(&LISTED, Some(Vec::new()), body);
        let mut listed = listed.unwrap_or_default();
        let mut blocks: usize = listed.iter().map(|launch| launch.blocks).sum();
        for launch in &mut listed {
            let share = |left: usize| left as u128 * launch.blocks as u128 / blocks.max(1) as u128;
            launch.bytes = share(bytes) as usize;
            launch.flops = share(flops) as usize;
            bytes -= launch.bytes;
            flops -= launch.flops;
            blocks -= launch.blocks;
        }
        (result, listed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_share_the_work_of_their_op_by_blocks_and_lose_none() {
        let launch_three = || [1, 4, 2].map(|blocks| note("kernel", Grid::over(blocks, 1, 32)));
        let (_, listed) = CudaLaunch::during(700, 10, launch_three);
        let shares: Vec<_> = listed.iter().map(|launch| (launch.bytes, launch.flops)).collect();
        assert_eq!(shares, [(100, 1), (400, 6), (200, 3)]);
    }
}
