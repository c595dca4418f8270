//! The levels of Hopper's instruction set that kernels may use.

use std::fmt;

/// How much of Hopper's own instruction set is in use. Each level adds to the one before, and all
/// that are above `Portable` give the same bits.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Level {
    Portable,
    /// Kernels use `wgmma`, and TMA, the copy engine, loads their operands.
    Basic,
    /// TMA also stores the matmul's results.
    Stores,
    /// Pairs of blocks form clusters, which share their loads by multicast.
    Clusters,
    /// A kernel sets itself up while the one before it ends: programmatic dependent launch.
    Overlap,
}

impl Level {
    const ALL: [Self; 5] =
        [Self::Portable, Self::Basic, Self::Stores, Self::Clusters, Self::Overlap];

    /// Reads the highest level that `HALFSTEP_KERNELS` allows.
    pub(super) fn from_environment() -> Result<Self, String> {
        let choice = std::env::var_os("HALFSTEP_KERNELS").unwrap_or_default();
        let most = match choice.to_string_lossy().trim().to_lowercase().as_str() {
            "" | "auto" => Some(Self::Overlap),
            name => Self::ALL.into_iter().find(|level| level.to_string() == name),
        };
        let known = Self::ALL.map(|level| level.to_string()).join(", ");
        most.ok_or(format!("HALFSTEP_KERNELS is {choice:?}, not {known} or auto"))
    }

    pub fn below(self) -> Self {
        Self::ALL[(self as usize).saturating_sub(1)]
    }
}

/// A level is shown by the name that `HALFSTEP_KERNELS` takes.
impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["portable", "hopper-basic", "hopper-stores", "hopper-clusters", "hopper"];
        f.pad(names[*self as usize])
    }
}
