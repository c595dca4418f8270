//! The launches of `kernels/optimizer.cu`, whose constants and structs this file mirrors.

use bytemuck::{Pod, Zeroable};

use super::{Entry, FusedUpdate, RuleArgs, StepSettings, chunks};
use crate::device::{Gpu, Grid, index};
use crate::tensor::round::Rounder;
use crate::{Result, Tensor};

const THREADS: usize = 256;
/// This many entries fit in the 4 KB that a kernel has for its arguments.
const TABLE: usize = 56;

/// An [`Entry`] with device addresses in place of tensors. An absent tensor has the address 0.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TableEntry {
    weight: u64,
    copy: u64,
    grad: u64,
    moments: u64,
    compensation: u64,
    len: u64,
    /// The number of the entry's first chunk within this launch.
    first_chunk: u32,
    decay: f32,
    missed_updates: u32,
    /// The dtype of the weight, which is also that of its compensation.
    weight_dtype: u8,
    copy_dtype: u8,
    moments_dtype: u8,
    padding: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct UpdateArgs {
    rule: RuleArgs,
    weight_rounder: Rounder,
    moments_rounder: Rounder,
    // These three are the addresses of the `StatsBuffers`, or 0.
    totals: u64,
    intended: u64,
    achieved: u64,
    /// The number of this launch's first chunk within the step.
    first_chunk: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Table {
    entries: [TableEntry; TABLE],
    count: u64,
}

fn address_or_null(tensor: &Option<Tensor>) -> u64 {
    tensor.as_ref().map_or(0, Tensor::address)
}

/// Packs the entries into tables, and calls `launch` with each table, its grid and the number of
/// its first chunk.
fn each_table(entries: &[Entry], launch: impl Fn(&Table, Grid, usize) -> Result<()>) -> Result<()> {
    for entries in entries.chunks(TABLE) {
        let chunks = chunks(entries);
        let mut table = Table { count: entries.len() as u64, ..Zeroable::zeroed() };
        for (row, entry) in table.entries.iter_mut().zip(entries) {
            let copy = entry.copy.as_ref().map(Tensor::array).unwrap_or_default();
            *row = TableEntry {
                weight: entry.weight.address(),
                copy: copy.address,
                grad: entry.grad.address(),
                moments: entry.moments.address(),
                compensation: address_or_null(&entry.compensation),
                len: entry.len as u64,
                first_chunk: index(entry.chunks.start - chunks.start)?,
                decay: entry.decay,
                missed_updates: entry.missed_updates,
                weight_dtype: entry.weight.dtype() as u8,
                copy_dtype: copy.dtype as u8,
                moments_dtype: entry.moments.dtype() as u8,
                padding: 0,
            };
        }
        launch(&table, Grid::over(chunks.len(), 1, THREADS), chunks.start)?;
    }
    Ok(())
}

pub fn squares(gpu: &Gpu, entries: &[Entry], state: &Tensor, out: &Tensor) -> Result<()> {
    each_table(entries, |table, grid, first_chunk| {
        let out = out.address() + (first_chunk * size_of::<f32>()) as u64;
        gpu.launch("optimizer", "grad_squares", grid, &[table, &state.address(), &out])
    })
}

pub fn decide(
    gpu: &Gpu,
    settings: &StepSettings,
    squares: &Tensor,
    loss: &Tensor,
    state: &Tensor,
) -> Result<()> {
    gpu.launch(
        "optimizer",
        "decide_step",
        Grid::over(1, 1, THREADS),
        &[&state.address(), settings, &squares.address(), &index(squares.len())?, &loss.address()],
    )
}

pub fn update(gpu: &Gpu, kernel: &str, launch: &FusedUpdate) -> Result<()> {
    let FusedUpdate { entries, rule, state, rate, stats, .. } = launch;
    each_table(entries, |table, grid, first_chunk| {
        let args = UpdateArgs {
            rule: rule.args,
            weight_rounder: launch.rounder(entries[0].roundings.weight, 0),
            moments_rounder: launch.rounder(entries[0].roundings.moments, 1),
            totals: address_or_null(&stats.totals),
            intended: address_or_null(&stats.intended),
            achieved: address_or_null(&stats.achieved),
            first_chunk: first_chunk as u64,
        };
        let state = state.address();
        let rate = rate.address();
        let Some(packing) = launch.packing() else {
            return gpu.launch("optimizer", kernel, grid, &[table, &state, &args, &rate]);
        };
        let bits = packing.bits() as u32;
        let counts = address_or_null(&stats.packing);
        gpu.launch("optimizer", kernel, grid, &[table, &state, &args, &rate, &bits, &counts])
    })
}
