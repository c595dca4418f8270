//! Checks the scaled formats against their published rules, which are written out here in plain
//! loops, and a linear layer's three products in each published recipe against an F64 composition
//! of those rules.

use anyhow::{Context, Result, ensure};
use ndarray::{Array2, ArrayView2, Axis, s};

use super::Row;
use crate::tensor::random::RoundingRng;
use crate::{DType, Device, Format, Precision, Tensor, autocast, ops};

const E4M3: Format = Format::FP8_E4M3;
const E5M2: Format = Format::FP8_E5M2;
const E2M1: Format = Format::FP4_E2M1;
/// A group of this size takes a whole axis.
const ALL: usize = usize::MAX;

/// A published rule for a group's scale.
#[derive(Clone, Copy)]
enum Rule {
    Exact,
    /// MX, whose scale is rounded up or, if this is true, down.
    Mx(bool),
    Nvfp4,
    /// FP8 with an FP32 scale, and the least amax that it is fitted to.
    Fp8(f32),
    /// FP8 whose multiplier is rounded down to a power of two.
    Fp8PowerOfTwo,
    /// INT8, and the least step that it has.
    Int8(f32),
    Ternary,
}

/// A scaled format: its elements, the rows and columns of a group, and the rule.
#[derive(Clone, Copy)]
struct Scaled(Format, [usize; 2], Rule);

const MXFP8: Scaled = Scaled(E4M3, [1, 32], Rule::Mx(false));
const MXFP6: Scaled = Scaled(Format::FP6_E2M3, [1, 32], Rule::Mx(false));
const MXFP4: Scaled = Scaled(E2M1, [1, 32], Rule::Mx(false));
const NVFP4: Scaled = Scaled(E2M1, [1, 16], Rule::Nvfp4);
const FP8_BLOCK: Scaled = Scaled(E4M3, [1, 128], Rule::Fp8(1e-12));
const INT8: Scaled = Scaled(Format::INT8, [1, ALL], Rule::Int8(1e-12));
const TERNARY: Scaled = Scaled(Format::TERNARY, [ALL, ALL], Rule::Ternary);

impl Scaled {
    fn in_tiles(self) -> Self {
        Self(self.0, [self.1[1]; 2], self.2)
    }

    /// The multiplier and the scale of `group`, in a tensor whose amax is `tensor_amax`.
    fn factors(self, group: ArrayView2<f32>, tensor_amax: f32) -> [f32; 2] {
        let amax = amax(group);
        let max = self.0.max();
        let inverse = |multiplier: f32| [multiplier, 1.0 / multiplier];
        let power = |e: i32| [-e, e].map(|e| 2f64.powi(e) as f32);
        let floor_log = |x: f32| f64::from(x).log2().floor().max(-999.0) as i32;
        match self.2 {
            Rule::Exact => [1.0; 2],
            Rule::Mx(true) => power((floor_log(amax) - floor_log(max)).clamp(-127, 127)),
            Rule::Mx(false) => {
                let holds = |&e: &i32| f64::from(amax) <= f64::from(max) * 2f64.powi(e);
                power((-127..127).find(holds).unwrap_or(127))
            }
            Rule::Nvfp4 => {
                let tensor = tensor_amax / 2688.0;
                let block = E4M3.nearest((amax / 6.0 / tensor).max(1.0 / 64.0));
                [1.0 / tensor / block, tensor * block]
            }
            Rule::Fp8(least) => inverse(max / amax.max(least)),
            Rule::Fp8PowerOfTwo => power(-floor_log(max / amax.max(1e-12))),
            Rule::Int8(least) => [1.0 / (amax / max).max(least), amax / max],
            Rule::Ternary => {
                let mean = group.mapv(|x| f64::from(x.abs())).mean().unwrap_or(0.0);
                inverse(1.0 / (mean as f32).max(1e-5))
            }
        }
    }

    /// Rounds `x` with groups along its rows, and stochastically if there are `chances`.
    fn round(self, x: ArrayView2<f32>, chances: Option<ArrayView2<f32>>) -> Array2<f32> {
        let Self(format, [height, width], _) = self;
        let tensor_amax = amax(x);
        let mut out = x.to_owned();
        for top in (0..x.nrows()).step_by(height) {
            for left in (0..x.ncols()).step_by(width) {
                let bottom = x.nrows().min(top.saturating_add(height));
                let place = s![top..bottom, left..x.ncols().min(left.saturating_add(width))];
                let [multiplier, scale] = self.factors(x.slice(place), tensor_amax);
                for ((i, j), x) in out.slice_mut(place).indexed_iter_mut() {
                    let clamped = (*x * multiplier).clamp(-format.max(), format.max());
                    let chance = chances.map(|chances| chances[[top + i, left + j]]);
                    *x = format.params().round(clamped, chance) * scale;
                }
            }
        }
        out
    }
}

fn amax(x: ArrayView2<f32>) -> f32 {
    x.fold(0.0, |largest, x| x.abs().max(largest))
}

/// A published recipe: the formats of X, W and G, and the size of its Hadamard matrix. Those that
/// have one also round G stochastically.
struct Recipe(&'static str, [Scaled; 3], usize);

pub fn rows() -> Vec<Row> {
    let by_tensor = |format| Scaled(format, [ALL, ALL], Rule::Fp8(0.0));
    let formats = [
        ("mxfp8", MXFP8),
        ("mxfp8-e5m2-floor", Scaled(E5M2, [1, 32], Rule::Mx(true))),
        ("mxfp6", MXFP6),
        ("mxfp6-e3m2", Scaled(Format::FP6_E3M2, [1, 32], Rule::Mx(false))),
        ("mxfp4-floor", Scaled(E2M1, [1, 32], Rule::Mx(true))),
        ("mxfp4-block5", Scaled(E2M1, [1, 5], Rule::Mx(false))),
        ("nvfp4", NVFP4),
        ("nvfp4-tile16", NVFP4.in_tiles()),
        ("fp8-tensor-e5m2", by_tensor(E5M2)),
        ("fp8-row", Scaled(E4M3, [1, ALL], Rule::Fp8(1e-12))),
        ("fp8-block", FP8_BLOCK),
        ("fp8-tile", FP8_BLOCK.in_tiles()),
        ("int8", INT8),
    ];
    let unrounded = Scaled(Format::FP32, [ALL, ALL], Rule::Exact);
    let recipes = [
        Recipe("fp8-tensor", [E4M3, E4M3, E5M2].map(by_tensor), 0),
        // Without an optimizer there are no earlier steps, so the scales are the current ones.
        Recipe("fp8-delayed", [E4M3, E4M3, E5M2].map(by_tensor), 0),
        Recipe("fp8-row", [Scaled(E4M3, [1, ALL], Rule::Fp8PowerOfTwo); 3], 0),
        Recipe("fp8-block", [FP8_BLOCK, FP8_BLOCK.in_tiles(), FP8_BLOCK], 0),
        Recipe("mxfp8", [MXFP8; 3], 0),
        Recipe("mxfp6", [MXFP6; 3], 0),
        Recipe("mxfp4", [MXFP4, MXFP4.in_tiles(), MXFP4], 32),
        Recipe("nvfp4", [NVFP4, NVFP4.in_tiles(), NVFP4], 16),
        Recipe("int8", [INT8; 3], 0),
        Recipe("bitnet", [Scaled(Format::INT8, [1, ALL], Rule::Int8(1e-5)), TERNARY, unrounded], 0),
    ];
    let formats = formats.map(|(name, format)| {
        Row::exact("scaled_format", move |device| rounds(name, format, device).context(name))
    });
    let recipes = recipes.map(|recipe| {
        Row::new("scaled_linear", move |device| multiplies(&recipe, device).context(recipe.0))
    });
    formats.into_iter().chain(recipes).collect()
}

/// Draws BF16 values whose rows and columns differ widely in size, so that a group on the wrong axis
/// gives other results.
fn draw(rows: usize, columns: usize) -> Result<Array2<f32>> {
    let sizes = |shape: [usize; 2]| Tensor::randn(&shape, Device::Cpu)?.exp();
    let x = ((Tensor::randn(&[rows, columns], Device::Cpu)? * sizes([rows, 1])?)?
        * sizes([1, columns])?)?;
    matrix(&x.to_dtype(DType::BF16)?)
}

fn matrix(x: &Tensor) -> Result<Array2<f32>> {
    Ok(x.to_ndarray()?.into_dimensionality()?)
}

fn rounds(name: &str, format: Scaled, device: Device) -> Result<()> {
    crate::seed(1);
    // The second shape is wider than a task of the CPU's kernels.
    for [rows, columns] in [[35, 141], [2, 2100], [3, 1]] {
        let mut x = draw(rows, columns)? / 3.0;
        x.row_mut(1).fill(-0.0);
        let got = Tensor::from_ndarray(&x, device)?
            .round_to(name.parse::<crate::Rounding>()?, Format::FP32)?;
        let want = format.round(x.view(), None);
        for ((place, got), want) in matrix(&got)?.indexed_iter().zip(&want) {
            let x = x[place];
            ensure!(
                got.to_bits() == want.to_bits(),
                "{x:e} at {place:?} gave {got:e}, not {want:e}"
            );
        }
    }
    Ok(())
}

/// Multiplies each run of `size` rows by D·H ÷ √size, after padding the rows with zeros.
fn hadamard(x: &Array2<f32>, size: usize) -> Array2<f32> {
    if size == 0 {
        return x.clone();
    }
    let mut h = Array2::<f64>::ones([1, 1]);
    while h.nrows() < size {
        let halves = [ndarray::concatenate![Axis(1), h, h], ndarray::concatenate![Axis(1), h, -&h]];
        h = ndarray::concatenate![Axis(0), halves[0], halves[1]];
    }
    let sign = |i: usize| if b"+++-+------+-+--"[i % 16] == b'+' { 1.0 } else { -1.0 };
    Array2::from_shape_fn([x.nrows().next_multiple_of(size), x.ncols()], |(row, column)| {
        let input = |i: usize| x.get([row / size * size + i, column]).map_or(0.0, |&x| x.into());
        let sum: f64 = (0..size).map(|i| input(i) * sign(i) * h[[i, row % size]]).sum();
        sum as f32 * (size as f64).sqrt().recip() as f32
    })
}

/// The random numbers that `rng` gives the elements of a matrix of this shape.
fn chances(rng: RoundingRng, shape: (usize, usize)) -> Array2<f32> {
    Array2::from_shape_fn(shape, |(row, column)| {
        let at = row * shape.1 + column;
        rng.chances(at / 4 * 4)[at % 4]
    })
}

/// Checks Y, dX and dW, and returns the largest share of its tolerance that an error took.
fn multiplies(&Recipe(name, [of_x, of_w, of_g], size): &Recipe, device: Device) -> Result<f64> {
    let recipe: Precision = name.parse()?;
    crate::seed(2);
    let x = draw(139, 150)?;
    let w = draw(131, 150)?;
    let g = draw(139, 131)?;

    crate::seed(3);
    let inputs = [&x, &w].map(|x| Tensor::from_ndarray(x, device)?.tracked());
    let [input, weight] = inputs;
    let (input, weight) = (input?, weight?);
    let recipe = if device.require(recipe).is_ok() {
        recipe
    } else {
        Precision { wide: Format::FP32, ..recipe }
    };
    let y = autocast(recipe, || ops::linear(&input, &weight, None))?;
    let gradients = y.gradients_from(&Tensor::from_ndarray(&g, device)?, &[&input, &weight])?;

    // G's first product takes the op's draw, and its second product one that is far after that.
    crate::seed(3);
    let rng = RoundingRng::take();
    let mixed_g = hadamard(&g, size);
    let dgrad_chances = (size > 0).then(|| chances(rng, g.dim()));
    let wgrad_chances = (size > 0).then(|| chances(rng.after(1 << 61), mixed_g.dim()));
    // Each factor is laid out with the summed axis along its rows.
    let forward = [of_x.round(x.view(), None), of_w.round(w.view(), None)];
    let [x_again, w_again] = if name == "bitnet" {
        forward.each_ref().map(|x| x.t().to_owned())
    } else {
        [of_x.round(hadamard(&x, size).t(), None), of_w.round(w.t(), None)]
    };
    let dgrad = [of_g.round(g.view(), dgrad_chances.as_ref().map(|x| x.view())), w_again];
    let wgrad = [of_g.round(mixed_g.t(), wgrad_chances.as_ref().map(|x| x.t())), x_again];

    // An FP32 sum of k terms is off by at most k roundoffs. FP8 tensor cores also cut each of the 33
    // terms of an instruction to 13 fraction bits, four times before the sum is promoted.
    let of_sums = 160.0 * f64::from(f32::EPSILON)
        + if device.simulates(recipe) { 0.0 } else { 2f64.powi(-13) * 33.0 * 4.0 };
    let products = [("Y", &y, forward), ("dX", &gradients[0], dgrad), ("dW", &gradients[1], wgrad)];
    let mut worst = 0f64;
    for (product, got, factors) in products {
        let [a, b] = factors.map(|x| x.mapv(f64::from));
        let want = a.dot(&b.t());
        let magnitudes = a.abs().dot(&b.abs().t());
        let roundoff = if got.dtype() == DType::BF16 { 2f64.powi(-8) } else { 0.0 };
        for (place, &got) in matrix(got)?.indexed_iter() {
            let want = want[place];
            let tolerance = roundoff * want.abs() + of_sums * magnitudes[place] + f64::MIN_POSITIVE;
            let share = (f64::from(got) - want).abs() / tolerance;
            ensure!(share <= 1.0, "{product} at {place:?} is {got:e}, not {want:e}");
            worst = worst.max(share);
        }
    }
    Ok(worst)
}
