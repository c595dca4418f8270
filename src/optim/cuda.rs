use bytemuck::{Pod, Zeroable};

use super::step::{self, Fused, Job, Settings};
use crate::device::{Gpu, Grid, index};
use crate::tensor::round::Rounder;
use crate::{Result, Tensor};

// These mirror `kernels/optimizer.cu`.
const THREADS: usize = 256;
/// As many entries as fit in a kernel's 4 KB of arguments.
const TABLE: usize = 56;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    weight: u64,
    copy: u64,
    grad: u64,
    moments: u64,
    carry: u64,
    len: u64,
    first_chunk: u32,
    decay: f32,
    missed: u32,
    /// Of the weight and its carry, of the copy, and of the moments.
    dtypes: [u8; 4],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Update {
    rule: Fused,
    rounders: [Rounder; 2],
    /// The addresses of the books, or 0.
    totals: u64,
    changes: [u64; 2],
    first_chunk: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Table {
    entries: [Entry; TABLE],
    count: u64,
}

/// Calls `launch` with each table, its grid and the number of its first chunk.
fn each_table(
    entries: &[step::Entry],
    launch: impl Fn(&Table, Grid, usize) -> Result<()>,
) -> Result<()> {
    for entries in entries.chunks(TABLE) {
        let std::ops::Range { start: first, end } = step::chunks(entries);
        let mut table = Table { count: entries.len() as u64, ..Zeroable::zeroed() };
        for (slot, entry) in table.entries.iter_mut().zip(entries) {
            let copy = entry.copy.as_ref().map(Tensor::array).unwrap_or_default();
            *slot = Entry {
                weight: entry.weight.address(),
                copy: copy.address,
                grad: entry.grad.address(),
                moments: entry.moments.address(),
                carry: entry.carry.as_ref().map_or(0, Tensor::address),
                len: entry.weight.len() as u64,
                first_chunk: index(entry.first_chunk - first)?,
                decay: entry.decay,
                missed: entry.missed,
                dtypes: [
                    entry.weight.dtype() as u8,
                    copy.dtype as u8,
                    entry.moments.dtype() as u8,
                    0,
                ],
            };
        }
        launch(&table, Grid::over(end - first, 1, THREADS), first)?;
    }
    Ok(())
}

pub(super) fn squares(
    gpu: &Gpu,
    entries: &[step::Entry],
    state: &Tensor,
    out: &Tensor,
) -> Result<()> {
    each_table(entries, |table, grid, first| {
        let out = out.address() + (first * size_of::<f32>()) as u64;
        gpu.launch("optimizer", "grad_squares", grid, &[table, &state.address(), &out])
    })
}

pub(super) fn decide(
    gpu: &Gpu,
    settings: &Settings,
    squares: &Tensor,
    loss: &Tensor,
    state: &Tensor,
) -> Result<()> {
    let (chunks, grid) = (index(squares.len())?, Grid::over(1, 1, THREADS));
    let [state, squares, loss] = [state, squares, loss].map(Tensor::address);
    gpu.launch("optimizer", "decide_step", grid, &[&state, settings, &squares, &chunks, &loss])
}

pub(super) fn update(gpu: &Gpu, kernel: &str, job: &Job) -> Result<()> {
    let [state, rate] = [job.state, job.rate].map(Tensor::address);
    let totals = job.books.totals.as_ref().map_or(0, Tensor::address);
    let changes = job.books.changes.as_ref().map_or([0; 2], |x| x.each_ref().map(Tensor::address));
    each_table(job.entries, |table, grid, first| {
        let (rule, rounders, first_chunk) = (*job.rule, job.rounders(), first as u64);
        let update = Update { rule, rounders, totals, changes, first_chunk };
        gpu.launch("optimizer", kernel, grid, &[table, &state, &update, &rate])
    })
}
