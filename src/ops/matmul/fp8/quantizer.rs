//! Quantizes a matrix to FP8, for the products that sum over its columns and over its rows.
//!
//! A [`Pass`] reads the matrix once. Blocks, tiles and delayed scales need one pass. The amax of a
//! tensor or a row needs a pass of its own first. The kernel that writes the matrix may run the first
//! pass too, and [leave](Pass::keep) it with the matrix.

use bytemuck::NoUninit;

use super::{BLOCK, Fp8, Scales, magnitudes};
use crate::base::scaling::ScaleParams;
use crate::device::{Grid, index, parallel};
use crate::tensor::launch::Kernel;
use crate::tensor::round::{Round, Scaled, SumOver};
use crate::tensor::{Context, Role};
use crate::{DType, Device, Format, Group, Result, Rounding, Tensor};

/// The codes of a matrix for a product that sums over its columns, and for one that sums over its
/// rows. The second are those of its transposition.
pub(crate) type Orders = [Option<Fp8>; 2];

/// How a matrix is to be quantized.
#[derive(Clone)]
pub(crate) struct Request {
    pub round: Round,
    /// Which of the two [`Orders`] are wanted.
    pub orders: [bool; 2],
}

/// One pass of a GPU over a row-major matrix.
#[derive(Clone)]
pub(crate) struct Pass {
    rounding: Rounding,
    /// The address of the past amax, if the scale is delayed.
    past: Option<u64>,
    /// The amax of the tensor or of each row, if it is known before this pass.
    given: Option<Tensor>,
    /// This pass raises each of these to its group's amax.
    pub measured: Option<Tensor>,
    orders: Orders,
}

/// A finished pass, in the storage of its matrix.
struct Kept {
    /// The result of [`view_of`] for the matrix.
    view: (u64, [usize; 3]),
    pass: Pass,
}

/// This struct mirrors `Codes` in `kernels/fp8_quantize.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct Codes {
    address: u64,
    stride: u64,
    scales: Scales,
}

/// This struct mirrors `Quantizer` in `kernels/fp8_quantize.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
pub(crate) struct QuantizerArguments {
    orders: [Codes; 2],
    given: u64,
    measured: u64,
    group: u32,
    is_e5m2: u32,
    params: ScaleParams,
}

/// This struct mirrors `Matrix` in `kernels/tiles.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Matrix {
    address: u64,
    stride: u64,
    sizes: [u32; 2],
}

/// Tells the row-major matrices in one storage apart, by their address, their sizes and their stride.
fn view_of(x: &Tensor) -> (u64, [usize; 3]) {
    let [rows, columns] = [1, 2].map(|axis| x.shape()[axis]);
    (x.address(), [rows, columns, if rows > 1 { x.strides()[1] } else { 0 }])
}

impl Request {
    /// Quantizes `x`, a stack of one matrix that is not empty and is laid out for the kernels. With
    /// `keeps`, the codes stay with `x`, which is a weight, until it is written.
    pub fn quantize(&self, x: &Tensor, keeps: bool) -> Result<Orders> {
        let [by_rows, by_columns] = self.orders;
        if !x.is_cuda() {
            let along_rows = |x: &Tensor| quantize_on_cpu(&self.round, x);
            let first = by_rows.then(|| along_rows(x)).transpose()?;
            return Ok([first, by_columns.then(|| along_rows(&x.t()?)).transpose()?]);
        }
        if x.strides()[2] != 1 {
            let swapped = Self { orders: [by_columns, by_rows], ..self.clone() };
            let [second, first] = swapped.quantize(&x.t()?.aligned()?, keeps)?;
            return Ok([first, second]);
        }
        let [_, rows, columns] = x.dims()?;
        let kept = self.kept_with(x, keeps);
        // An extra pass records no amax, so a later one must not take its codes.
        let keeps = keeps && (kept.is_some() || !Context::read(|context| context.replaying));
        let mut pass = match kept {
            Some(pass) => pass,
            None => self.first_pass([rows, columns], x.device())?.run(x)?,
        };
        if pass.only_measures() {
            let orders = self.empty_orders([rows, columns], x.device())?;
            pass = Pass { given: pass.measured, measured: None, orders, ..pass }.run(x)?;
        }
        if let Some(id) = x.owner().filter(|_| keeps) {
            for Fp8 { codes, scales, .. } in pass.orders.iter().flatten() {
                _ = [codes, scales].map(|x| x.clone().with_role(Role::Weight(id)));
            }
            pass.clone().keep(x);
        }
        Ok(pass.orders)
    }

    /// Quantizes such an `x` only for a product that sums along its rows.
    pub fn by_rows(round: Round, x: &Tensor) -> Result<Fp8> {
        let [codes, _] = Self { round, orders: [true, false] }.quantize(x, false)?;
        Ok(codes.expect("it was asked for"))
    }

    /// Quantizes such an `x` only for a product that sums along its columns.
    pub fn by_columns(round: Round, x: &Tensor) -> Result<Fp8> {
        let [_, codes] = Self { round, orders: [false, true] }.quantize(x, false)?;
        Ok(codes.expect("it was asked for"))
    }

    /// Takes the pass that was left with `x`, if it serves this request.
    fn kept_with(&self, x: &Tensor, keeps: bool) -> Option<Pass> {
        if x.owner().is_some() && !keeps {
            return None;
        }
        let Kept { view, pass } = *x.take_codes()?.downcast().ok()?;
        let has_orders = self.orders.iter().zip(&pass.orders).all(|(&x, y)| !x || y.is_some());
        let fits =
            (view, pass.rounding, pass.past) == (view_of(x), self.round.rounding, self.past());
        (fits && (has_orders || pass.only_measures())).then_some(pass)
    }

    fn past(&self) -> Option<u64> {
        self.round.delayed.as_ref().map(|delayed| delayed.past.address())
    }

    /// Prepares the first pass over a matrix of this shape, which for some scalings is the only one.
    pub fn first_pass(&self, shape: [usize; 2], device: Device) -> Result<Pass> {
        let rounding = self.round.rounding;
        let measuring = |count| Pass::measuring(rounding, count, device);
        let (given, measured) = match (&self.round.delayed, rounding.group()) {
            (Some(delayed), _) => (Some(delayed.past.clone()), delayed.seen.clone()),
            (None, Group::Tensor) => return measuring(1),
            (None, Group::Row) => {
                return measuring(shape.map(|x| x.next_multiple_of(BLOCK)).iter().sum());
            }
            (None, _) => (None, None),
        };
        Ok(Pass {
            rounding,
            past: self.past(),
            given,
            measured,
            orders: self.empty_orders(shape, device)?,
        })
    }

    fn empty_orders(&self, [rows, columns]: [usize; 2], device: Device) -> Result<Orders> {
        let empty = |wanted: bool, shape| {
            wanted.then(|| Fp8::empty(shape, self.round.rounding, device)).transpose()
        };
        Ok([empty(self.orders[0], [rows, columns])?, empty(self.orders[1], [columns, rows])?])
    }
}

impl Pass {
    fn measuring(rounding: Rounding, count: usize, device: Device) -> Result<Self> {
        let measured = Some(Tensor::zeros(&[count], DType::F32, device)?);
        Ok(Self { rounding, past: None, given: None, measured, orders: [None, None] })
    }

    /// Prepares the first pass for `rounding`, if all that it does is to find the tensor's amax. A
    /// kernel with any layout can run that pass.
    pub fn for_amax(rounding: Rounding, device: Device) -> Result<Option<Self>> {
        let is_one_amax = rounding.group() == Group::Tensor && !rounding.is_delayed();
        is_one_amax.then(|| Self::measuring(rounding, 1, device)).transpose()
    }

    pub fn only_measures(&self) -> bool {
        self.orders.iter().all(Option::is_none)
    }

    /// Leaves this pass with `x`, over which it has run, for the next [`Request::quantize`].
    pub fn keep(self, x: &Tensor) {
        x.keep_codes(Box::new(Kept { view: view_of(x), pass: self }));
    }

    /// The tensors that this pass writes.
    pub fn outputs(&self) -> impl Iterator<Item = &Tensor> {
        self.orders.iter().flatten().flat_map(|x| [&x.codes, &x.scales]).chain(&self.measured)
    }

    /// The arguments of a pass for its kernel. Those of no pass ask for no work.
    pub fn arguments(pass: Option<&Self>) -> QuantizerArguments {
        let rounding = pass.map_or(Format::FP8_E4M3.into(), |pass| pass.rounding);
        let codes = |order: usize| {
            let x = pass?.orders[order].as_ref()?;
            let stride = x.codes.strides()[1] as u64;
            Some(Codes { address: x.codes.address(), stride, scales: x.layout() })
        };
        QuantizerArguments {
            orders: [0, 1].map(|order| codes(order).unwrap_or_default()),
            given: pass.and_then(|pass| pass.given.as_ref()).map_or(0, Tensor::address),
            measured: pass.and_then(|pass| pass.measured.as_ref()).map_or(0, Tensor::address),
            group: match rounding.group() {
                Group::Tensor => 0,
                Group::Row => 1,
                Group::Block(_) => 2,
                Group::Tile(_) => 3,
            },
            is_e5m2: (rounding.format == Format::FP8_E5M2).into(),
            params: rounding.scaling.params(rounding.format),
        }
    }

    /// Runs this pass over `x` in a kernel of its own.
    pub fn run(self, x: &Tensor) -> Result<Self> {
        let [_, rows, columns] = x.dims()?;
        let sizes = [index(rows)?, index(columns)?];
        let matrix = Matrix { address: x.address(), stride: x.strides()[1] as u64, sizes };
        let name = if self.only_measures() { "amax" } else { "quantize" };
        let outputs = &Vec::from_iter(self.outputs());
        let grid = Grid::over(rows.div_ceil(BLOCK) * columns.div_ceil(BLOCK), 1, 2 * BLOCK);
        Kernel { name, inputs: &[x], outputs, flops: x.len() }.launch(
            || unreachable!("the CPU has no passes"),
            |gpu| {
                let kernel = format!("fp8_quantize_{}", x.dtype());
                gpu.launch("fp8_quantize", &kernel, grid, &[&Self::arguments(Some(&self)), &matrix])
            },
        )?;
        Ok(self)
    }
}

/// Quantizes `x` with groups along its rows, from the scales that a simulated rounding takes.
fn quantize_on_cpu(round: &Round, x: &Tensor) -> Result<Fp8> {
    let rounding = round.rounding;
    let [_, outer, depth] = x.dims()?;
    let x = &x.dense(DType::F32)?;
    let scaled = rounding.scaled.then(|| Scaled::new(round, rounding.scaling, x, SumOver::Columns));
    let scaled = scaled.transpose()?;
    let out = Fp8::empty([outer, depth], rounding, x.device())?;
    let layout = out.layout();
    let blocks = depth.div_ceil(BLOCK);
    let factors = |row: usize, block: usize| {
        let Some(Scaled { sizes, params, .. }) = &scaled else { return [1.0; 2] };
        let at = match rounding.group() {
            Group::Tensor => 0,
            Group::Row => row,
            Group::Block(_) => row * blocks + block,
            Group::Tile(_) => row / BLOCK * blocks + block,
        };
        let amax = sizes.host().slice::<f32>(at, 1)[0];
        params.factors(amax, amax)
    };
    let params = rounding.format.params();
    let magnitudes = magnitudes(rounding.format);
    let encode = |x: f32, multiplier: f32| {
        let x = match scaled {
            Some(_) => params.round_scaled(x, [multiplier, 1.0], None),
            None => params.round(x, None),
        };
        let code = magnitudes.partition_point(|&magnitude| magnitude < x.abs()) as u8;
        if x.is_finite() { code | u8::from(x.is_sign_negative()) << 7 } else { 0x7f }
    };
    let quantize = || {
        // SAFETY: the tensor is new, and this thread alone writes it.
        let scales = unsafe { out.scales.host().slice_mut::<f32>(0, out.scales.len()) };
        for (row, block) in (0..outer).flat_map(|row| (0..blocks).map(move |i| (row, i))) {
            scales[layout.index(row, block)] = factors(row, block)[1];
        }
        parallel(outer, |row| {
            // SAFETY: each task has its own row of the codes.
            let codes = unsafe { out.codes.host().slice_mut::<u8>(row * depth, depth) };
            let values = x.host().slice::<f32>(row * depth, depth);
            for (block, (codes, values)) in
                codes.chunks_mut(BLOCK).zip(values.chunks(BLOCK)).enumerate()
            {
                let [multiplier, _] = factors(row, block);
                codes.iter_mut().zip(values).for_each(|(code, &x)| *code = encode(x, multiplier));
            }
        });
    };
    Kernel { name: "quantize", inputs: &[x], outputs: &[&out.codes, &out.scales], flops: x.len() }
        .launch(quantize, |_| unreachable!("a GPU runs passes"))?;
    Ok(out)
}
