//! Checks of ops that have exactly one right answer: casts, comparisons, and arithmetic on
//! integers, including integers that are held in floats.

use anyhow::{Result, ensure};

use super::{Row, vector};
use crate::ops::cat;
use crate::{DType, Device, Precision, Tensor, bf16, f16};

pub fn rows() -> [Row; 5] {
    [
        Row::exact("cast", from_floats),
        Row::exact("cast", from_integers),
        Row::exact("comparison", comparisons),
        Row::exact("integers", arithmetic),
        Row::exact("deep_matmul", deep_products),
    ]
}

/// Checks that casting `x` to `dtype` gives `convert` of each of its values.
fn cast<T: Copy + std::fmt::Debug>(
    x: &Tensor,
    values: &[T],
    dtype: DType,
    convert: impl Fn(T) -> f64,
) -> Result<()> {
    for (&value, got) in values.iter().zip(x.to_dtype(dtype)?.to_vec::<f64>()?) {
        let want = convert(value);
        let same = got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan());
        ensure!(same, "{} {value:?} to {dtype} is {got:e}, not {want:e}", x.dtype());
    }
    Ok(())
}

fn from_floats(device: Device) -> Result<()> {
    let codes = || 0..=u16::MAX;
    let halves: Vec<_> = codes().map(f16::from_bits).collect();
    let brains: Vec<_> = codes().map(bf16::from_bits).collect();
    cast(&vector(&halves, device)?, &halves, DType::F32, f64::from)?;
    cast(&vector(&brains, device)?, &brains, DType::F32, f64::from)?;
    // These floats have every exponent, and their low bits are at a tie of each format or on either
    // side of one.
    let tails = [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000];
    let floats = codes().filter(|code| matches!(code % 128, 0 | 1 | 77 | 127));
    let floats: Vec<f32> = floats
        .flat_map(|code| tails.map(|tail| f32::from_bits(u32::from(code) << 16 | tail)))
        .collect();
    let x = vector(&floats, device)?;
    cast(&x, &floats, DType::F16, |x| f16::from_f32_const(x).into())?;
    cast(&x, &floats, DType::BF16, |x| bf16::from_f32_const(x).into())?;
    cast(&x, &floats, DType::U8, |x| (x as u8).into())?;
    cast(&x, &floats, DType::I32, |x| (x as i32).into())?;
    cast(&x, &floats, DType::I64, |x| x as i64 as f64)
}

const INTEGERS: [i64; 9] = [0, 1, -1, 255, 257, -70_000, (1 << 24) + 1, (1 << 53) + 1, i64::MIN];

fn from_integers(device: Device) -> Result<()> {
    let x = vector(&INTEGERS, device)?;
    cast(&x, &INTEGERS, DType::U8, |x| (x as u8).into())?;
    cast(&x, &INTEGERS, DType::I32, |x| (x as i32).into())?;
    cast(&x, &INTEGERS, DType::F16, |x| f16::from_f32(x as f32).into())?;
    cast(&x, &INTEGERS, DType::F32, |x| (x as f32).into())?;
    cast(&x.to_dtype(DType::U8)?, &INTEGERS, DType::BF16, |x| (x as u8).into())?;
    cast(&x.to_dtype(DType::I32)?, &INTEGERS, DType::I64, |x| (x as i32).into())
}

fn arithmetic(device: Device) -> Result<()> {
    let x = Tensor::from_slice(&INTEGERS, &[3, 3], device)?;
    let sum =
        |places: [usize; 3]| places.iter().fold(0, |sum: i64, &i| sum.wrapping_add(INTEGERS[i]));
    let table: [(&str, Tensor, &[i64]); 15] = [
        ("x + x", (&x + &x)?, &INTEGERS.map(|x| x.wrapping_add(x))),
        ("abs", x.abs()?, &INTEGERS.map(i64::wrapping_abs)),
        ("clamp", x.clamp(-5, 256)?, &INTEGERS.map(|x| x.clamp(-5, 256))),
        ("if_else", x.ge(1)?.if_else(&x, 7)?, &INTEGERS.map(|x| if x >= 1 { x } else { 7 })),
        ("ne", x.ne((&x - 1)?)?.sum(..)?, &[9]),
        ("lt", (x.lt(0.5)?.sum(..)? * x.lt(1)?.eq(1)?.sum(..)?)?, &[16]),
        (
            "max",
            cat(&[&x.max(0)?, &x.max(1)?], 0)?,
            &[INTEGERS[6], INTEGERS[7], -1, 1, 257, INTEGERS[7]],
        ),
        ("min", cat(&[&x.min(0)?, &x.min(1)?], 0)?, &[0, 1, i64::MIN, -1, -70_000, i64::MIN]),
        ("argmax", x.argmax(..)?, &[7]),
        ("arange", Tensor::arange(-1..2, device)?, &[-1, 0, 1]),
        (
            "index_select",
            x.index_select(1, &Tensor::arange(1..2, device)?)?,
            &[1, 257, INTEGERS[7]],
        ),
        ("x - 3", (&x - 3)?, &INTEGERS.map(|x| x.wrapping_sub(3))),
        ("x * x", (&x * &x)?, &INTEGERS.map(|x| x.wrapping_mul(x))),
        ("the sum of rows", x.sum(1)?, &[[0, 1, 2], [3, 4, 5], [6, 7, 8]].map(sum)),
        ("the sum of columns", x.sum(0)?, &[[0, 3, 6], [1, 4, 7], [2, 5, 8]].map(sum)),
    ];
    for (name, got, want) in table {
        let values = got.to_vec::<i64>()?;
        ensure!(
            got.dtype() == DType::I64 && values == want,
            "{name} is {got:?} {values:?}, not {want:?}"
        );
    }
    Ok(())
}

fn comparisons(device: Device) -> Result<()> {
    type Entry =
        (&'static str, fn(&Tensor, &Tensor) -> crate::Result<Tensor>, fn(&f32, &f32) -> bool);
    const VALUES: [f32; 6] = [f32::NEG_INFINITY, -0.0, 0.0, 1.5, f32::NAN, f32::INFINITY];
    let table: [Entry; 6] = [
        ("<", |a, b| a.lt(b), f32::lt),
        ("<=", |a, b| a.le(b), f32::le),
        (">", |a, b| a.gt(b), f32::gt),
        (">=", |a, b| a.ge(b), f32::ge),
        ("==", |a, b| a.eq(b), f32::eq),
        ("!=", |a, b| a.ne(b), f32::ne),
    ];
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let x = vector(&VALUES, device)?.to_dtype(dtype)?;
        for (name, run, holds) in table {
            let got = run(&x.unsqueeze(1)?, &x)?;
            let want: Vec<u8> =
                VALUES.iter().flat_map(|a| VALUES.map(|b| holds(a, &b).into())).collect();
            ensure!(got.dtype() == DType::U8 && got.to_vec::<u8>()? == want, "{name} gives {got}");
        }
        // `argmax` takes the first of equal maxima, and takes a NaN over any number.
        let places = [x.narrow(0, 0, 3)?, x.narrow(0, 0, 4)?, x].map(|x| x.argmax(0)?.item());
        ensure!(
            matches!(places, [Ok(1.0), Ok(3.0), Ok(4.0)]),
            "argmax of {dtype} gives {places:?}"
        );
    }
    Ok(())
}

/// Multiplies matrices of small integers, with each factor in both layouts. The sums are long
/// enough to wrap any pipeline's ring of stages many times, and the shapes are large enough for
/// Hopper's wide tiles. A real GPU gets a larger shape too, because it has more multiprocessors to
/// fill before it chooses those tiles.
fn deep_products(device: Device) -> Result<()> {
    let is_simulated = device.describe()?.contains("simulated");
    let shapes = [[130, 1413, 500], [4090, 2053, 4090]];
    let count = if device == Device::Cpu || is_simulated { 1 } else { 2 };
    crate::seed(1);
    for &[m, k, n] in &shapes[..count] {
        let draw = |shape: &[usize]| {
            (Tensor::randn(shape, Device::Cpu)? * 0.5)?.to_dtype(DType::I32)?.to_dtype(DType::F32)
        };
        let a = draw(&[m, k])?;
        let b = draw(&[k, n])?;
        let exact = a.matmul(&b)?;
        for precision in
            [Precision::BF16, Precision::FP16].into_iter().filter(|&x| device.require(x).is_ok())
        {
            let want = exact.to_dtype(precision.dtype())?.to_vec::<f32>()?;
            let orders = |x: &Tensor| {
                let x = x.to_dtype(precision.dtype())?;
                anyhow::Ok([x.to_device(device)?, x.t()?.contiguous()?.to_device(device)?.t()?])
            };
            let a = orders(&a)?;
            let b = orders(&b)?;
            for order in 0..4 {
                let got = a[order / 2].matmul(&b[order % 2])?.to_vec::<f32>()?;
                ensure!(got == want, "{m}x{k}x{n} in {precision} is wrong in order {order}");
            }
        }
    }
    Ok(())
}
