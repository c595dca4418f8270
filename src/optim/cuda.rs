use bytemuck::{Pod, Zeroable};

use super::step::Job;
use crate::device::{Gpu, Grid, index};
use crate::{Result, Tensor};

// These mirror `kernels/adamw.cu`.
const THREADS: usize = 256;
/// As many entries as fit in a kernel's 4 KB of arguments.
const TABLE: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    weight: u64,
    copy: u64,
    grad: u64,
    moments: u64,
    len: u64,
    first_chunk: u32,
    decay: f32,
    weight_dtype: u32,
    copy_dtype: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Table {
    entries: [Entry; TABLE],
    count: u64,
}

/// Calls `launch` with each table, its grid and the number of its first chunk.
fn each_table(job: &Job, launch: impl Fn(&Table, Grid, usize) -> Result<()>) -> Result<()> {
    for entries in job.entries.chunks(TABLE) {
        let (first, end) = (entries[0].first_chunk, entries[entries.len() - 1].end_chunk());
        let mut table = Table { count: entries.len() as u64, ..Zeroable::zeroed() };
        for (slot, entry) in table.entries.iter_mut().zip(entries) {
            let copy = entry.copy.as_ref().map(Tensor::array).unwrap_or_default();
            *slot = Entry {
                weight: entry.weight.address(),
                copy: copy.address,
                grad: entry.grad.address(),
                moments: entry.moments.address(),
                len: entry.weight.len() as u64,
                first_chunk: index(entry.first_chunk - first)?,
                decay: entry.decay,
                weight_dtype: entry.weight.dtype() as u32,
                copy_dtype: copy.dtype as u32,
            };
        }
        launch(&table, Grid::over(end - first, 1, THREADS), first)?;
    }
    Ok(())
}

pub(super) fn squares(gpu: &Gpu, job: &Job, out: &Tensor) -> Result<()> {
    each_table(job, |table, grid, first| {
        let (state, out) = (job.state.address(), out.address() + (first * size_of::<f32>()) as u64);
        gpu.launch("adamw", "adamw_squares", grid, &[table, &state, &job.settings.batches, &out])
    })
}

pub(super) fn decide(gpu: &Gpu, job: &Job, squares: &Tensor) -> Result<()> {
    let (chunks, grid) = (index(squares.len())?, Grid::over(1, 1, THREADS));
    let [state, squares, loss, rate] =
        [job.state, squares, job.loss, job.rate].map(Tensor::address);
    gpu.launch(
        "adamw",
        "adamw_decide",
        grid,
        &[&state, &job.settings, &squares, &chunks, &loss, &rate],
    )
}

pub(super) fn update(gpu: &Gpu, job: &Job) -> Result<()> {
    let [state, rate] = [job.state, job.rate].map(Tensor::address);
    each_table(job, |table, grid, _| {
        gpu.launch("adamw", "adamw_update", grid, &[table, &state, &job.settings, &rate])
    })
}
