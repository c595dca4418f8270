//! Whole kernels, as nvcc compiles them, give what the same code gives on the host.

mod common;

use std::sync::LazyLock;

use bytemuck::cast_slice;
use common::{Rig, shape};
use half::{bf16, f16};

static PROGRAMS: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| common::compile("programs", &[]));
static MMA: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| common::compile("mma", &[]));

/// The bounds are those of the CUDA programming guide, in units in the last place.
#[test]
fn library_functions_stay_within_their_documented_error() {
    let mut rig = Rig::new(or_skip!(PROGRAMS));
    let mut random = fastrand::Rng::with_seed(1);
    let mut inputs = vec![0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 1e-40, 65520.0];
    inputs.resize_with(4096, || (random.f32() - 0.5) * 2f32.powi(random.i32(-28..24)));
    let mut check = |name, ulps, reference: fn(f64) -> f64| {
        let results = rig.apply(&format!("math_{name}"), shape(32, 128), &inputs).unwrap();
        for (&x, got) in inputs.iter().zip(results) {
            let expected = reference(x.into()) as f32;
            let close = got.to_bits().abs_diff(expected.to_bits()) <= ulps;
            assert!(
                close || got.is_nan() && expected.is_nan(),
                "{name}({x}): {got}, not {expected}"
            );
        }
    };
    check("exp", 2, f64::exp);
    check("log", 1, f64::ln);
    check("tanh", 2, f64::tanh);
    check("pow", 4, |x| x.powi(3));
    check("sin", 2, f64::sin);
    check("rsqrt", 2, |x| x.sqrt().recip());
    check("erf", 2, libm::erf);
    check("double", 0, |x| x.sqrt() / 3.0 + 1.0);
    for name in ["f16", "f16_pair"] {
        check(name, 0, |x| f16::from_f32(x as f32).into());
    }
    for name in ["bf16", "bf16_pair"] {
        check(name, 0, |x| bf16::from_f32(x as f32).into());
    }
}

#[test]
fn diverged_lanes_meet_again() {
    let inputs: Vec<u32> = (1..=64).collect();
    let results = Rig::new(or_skip!(PROGRAMS)).apply("diverge", shape(1, 64), &inputs).unwrap();
    let collatz = |n: &u32| (*n != 1).then_some(if n % 2 == 1 { 3 * n + 1 } else { n / 2 });
    let mut steps: Vec<_> =
        inputs.iter().map(|&n| std::iter::successors(Some(n), collatz).count() - 1).collect();
    for warp in steps.chunks_mut(32) {
        let together = warp.iter().filter(|&s| s % 3 == 0).count();
        warp.iter_mut().filter(|s| **s % 3 == 0).for_each(|s| *s += 1000 * together);
    }
    let odd = steps.iter().filter(|&s| s % 2 == 1).count();
    let expected: Vec<_> = (0..64).map(|t| (steps[t] + steps[t ^ 1] + odd) as u32).collect();
    assert_eq!(results, expected);
}

#[test]
fn generic_pointers_reach_every_state_space() {
    let mut rig = Rig::new(or_skip!(PROGRAMS));
    let values: Vec<i16> = (-1000..1000).collect();
    let (out, global) = (rig.upload(&[0i64; 64]), rig.upload(&values[1500..]));
    let table = [cast_slice(&values), &out[..]].concat();
    rig.run("spaces", shape(1, 64), &[&table, &global]).unwrap();
    let expected = (0..64).map(|t| {
        let pointed = [31 * t - 1000, 3 * (63 - t), -100 * (t / 16), 500 + t][t as usize % 4];
        pointed * [5, -6, 7, 0][t as usize / 16] + 10 * (t % 3 + 1) + t - 1000
    });
    assert_eq!(rig.download::<i64>(out, 64), expected.collect::<Vec<_>>());
}

#[test]
fn ldmatrix_gives_each_lane_a_pair_from_a_row_or_a_column() {
    let results = Rig::new(or_skip!(PROGRAMS)).apply("load_matrices", shape(1, 32), &[0u16; 384]);
    let transposed = (0..128).map(|n| n / 64 * 64 + n % 8 * 8 + n / 8 % 8);
    assert_eq!(results.unwrap(), (0..256).chain(transposed).collect::<Vec<_>>());
}

#[test]
fn a_short_asynchronous_copy_fills_up_with_zeros() {
    let results = Rig::new(or_skip!(PROGRAMS)).apply("copy_ragged", shape(1, 17), &[[7u8; 16]; 17]);
    for (t, bytes) in results.unwrap().into_iter().enumerate() {
        assert_eq!(bytes, std::array::from_fn(|at| if at < t { 7 } else { 0 }));
    }
}

#[test]
fn every_mma_shape_multiplies_small_integers_exactly() {
    let mut rig = Rig::new(or_skip!(MMA));
    let mut random = fastrand::Rng::with_seed(1);
    for (format, k) in
        [("f16", 16), ("bf16", 16), ("tf32", 8), ("f16", 8), ("bf16", 8), ("tf32", 4)]
    {
        let [a, b, c] = [16 * k, 8 * k, 128]
            .map(|n| (0..n).map(|_| random.i8(..).into()).collect::<Vec<f32>>());
        let dot = |at: usize| (0..k).map(|p| a[at / 8 * k + p] * b[at % 8 * k + p]).sum::<f32>();
        let expected: Vec<_> = (0..128).map(|at| c[at] + dot(at)).collect();
        assert_eq!(rig.mma(&format!("{format}_k{k}"), &a, &b, &c), expected, "{format} k{k}");
    }
}

#[test]
fn zero_padding_keeps_the_accumulator_but_does_not_hide_an_infinity() {
    let mut rig = Rig::new(or_skip!(MMA));
    for (name, k) in [("f16_k16", 16), ("bf16_k16", 16), ("tf32_k8", 8)] {
        let (a, mut b, c) = (vec![0.0; 16 * k], vec![3.0; 8 * k], [1e-40; 128]);
        assert_eq!(rig.mma(name, &a, &b, &c), c);
        b[2 * k + 5] = f32::INFINITY;
        for (at, d) in rig.mma(name, &a, &b, &c).into_iter().enumerate() {
            assert!(if at % 8 == 2 { d.is_nan() } else { d == c[at] }, "{name} at {at}: {d}");
        }
    }
}

#[test]
fn tf32_conversion_rounds_ties_away_where_mma_alone_cuts_the_bits_off() {
    let mut rig = Rig::new(or_skip!(MMA));
    let ulp = 2f32.powi(-10);
    let a = [1.0 + 0.25 * ulp, 1.0 + 0.5 * ulp, -1.0 - 0.5 * ulp, 1.0 + 1.75 * ulp].repeat(32);
    let rounded = rig.apply("round_to_tf32", shape(1, 128), &a).unwrap();
    assert_eq!(rounded, [1.0, 1.0 + ulp, -1.0 - ulp, 1.0 + 2.0 * ulp].repeat(32));
    let identity: Vec<_> = (0..64).map(|at| f32::from(at % 9 == 0)).collect();
    assert_eq!(rig.mma("tf32_k8", &rounded, &identity, &[0.0; 128]), rounded);
    let cut = [1.0, 1.0, -1.0, 1.0 + ulp].repeat(32);
    assert_eq!(rig.mma("tf32_k8", &a, &identity, &[0.0; 128]), cut);
}
