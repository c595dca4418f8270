//! The guards on Hopper's asynchronous instructions, in one kernel with each mistake in turn.

mod common;

use std::sync::LazyLock;

use common::{Rig, assert_fails, ptx, shape};
use half::f16;
use halfstep_sim::{Gpu, Result, Shape, Status, TensorMap};

static HOPPER: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| common::compile("hopper", &[]));

/// Entry (i, j) is i + j % 3. The kernel reads past both edges.
const ROWS: usize = 50;
const COLUMNS: usize = 168;

fn run(fatbin: &[u8], mistake: &str, seed: u64) -> Result<Vec<f32>> {
    let mut rig = Rig::on(Gpu { seed, ..Gpu::named("h100")? }, fatbin)?;
    let x: Vec<_> =
        (0..ROWS * COLUMNS).map(|at| f16::from((at / COLUMNS + at % 3) as u8)).collect();
    let (x, out) = (u64::from_ne_bytes(rig.upload(&x)), rig.upload(&[0f32; 64]));
    let (sizes, strides) = ([COLUMNS as u64, ROWS as u64, 1, 1], [2 * COLUMNS as u64; 3]);
    let map = TensorMap::new(2, x, &sizes, &strides, &[64, 32, 1, 1], 128)?;
    let shape = Shape { shared: (16 << 10) + 16, ..shape(1, 256) };
    rig.run(&format!("pipeline_{mistake}"), shape, &[bytemuck::bytes_of(&map), &out])?;
    Ok(rig.download(out, 64))
}

/// Whichever warp runs first.
#[track_caller]
fn catches(mistake: &str, words: &[&str]) {
    let fatbin = or_skip!(HOPPER);
    for seed in 0..8 {
        let report = run(fatbin, mistake, seed).expect_err(mistake).report;
        assert!(words.iter().any(|words| report.contains(words)), "{mistake}: {report}");
    }
}

#[test]
fn the_kernel_with_no_mistake_sums_rows_and_reads_zeros_past_the_edges() {
    let want: Vec<_> =
        (0..64).map(|i| if i < ROWS { (COLUMNS * (i + 1)) as f32 } else { 0.0 }).collect();
    for seed in 0..8 {
        assert_eq!(run(or_skip!(HOPPER), "NONE", seed).unwrap(), want);
    }
}

#[test]
fn a_wrong_barrier_phase_is_caught() {
    for mistake in ["WRONG_PHASE", "STALE_PHASE", "TOO_FEW_BYTES"] {
        catches(
            mistake,
            &[
                "before the barrier phase",
                "while a wgmma may still read",
                "deadlock, and then: trap",
            ],
        );
    }
}

#[test]
fn a_missing_proxy_fence_is_caught() {
    catches("NO_PROXY_FENCE", &["no proxy fence"]);
    catches("FENCE_BEFORE_WRITE", &["no proxy fence"]);
}

#[test]
fn sums_may_not_be_read_before_their_wait_nor_begun_before_their_fence() {
    catches("EARLY_SUMS", &["before its wgmma.wait_group"]);
    catches("NO_PRODUCT_FENCE", &["no wgmma.fence"]);
}

#[test]
fn a_stage_may_not_be_filled_while_it_is_read() {
    catches("EARLY_RELEASE", &["while a wgmma may still read"]);
    catches("NO_WAIT_FOR_RELEASE", &["while a wgmma may still read", "before the barrier phase"]);
}

#[test]
fn a_warpgroup_must_be_whole_and_its_registers_there_to_be_had() {
    catches("ABSENT_WARP", &["absent warps"]);
    catches("GREEDY", &["deadlock"]);
}

#[test]
fn the_products_wait_traps_where_an_unbounded_one_hangs() {
    catches("TOO_MANY_BYTES", &["deadlock, and then: trap"]);
    let source = ptx(".shared .b64 b; .reg .pred p; mbarrier.init.shared.b64 [b], 1;
        again: mbarrier.try_wait.parity.shared.b64 p, [b], 0; @!p bra again;");
    let outcome = Rig::h100(source.as_bytes()).apply("test", shape(1, 1), &[0]);
    assert_fails(outcome, Status::LaunchTimeout, &["deadlock", "no bound"]);
}

#[test]
fn a_tensor_map_that_the_driver_would_refuse_is_refused() {
    for (address, size, stride, columns, rule) in [
        (264, 64, 128, 64, "address"),
        (256, 0, 128, 64, "sizes"),
        (256, 64, 136, 64, "strides"),
        (256, 64, 1 << 40, 64, "strides"),
        (256, 64, 128, 264, "1 to 256"),
        (256, 64, 128, 128, "swizzle"),
    ] {
        assert_fails(
            TensorMap::new(2, address, &[size, 8], &[stride], &[columns, 8], 128),
            Status::InvalidValue,
            &[rule],
        );
    }
}

#[test]
fn without_machine_code_the_launch_bounds_give_the_registers_to_trade() {
    let run = |count: u32| {
        let source = ptx(&format!(
            ".reg .pred p; setp.lt.u32 p, %tid.x, 128; @p setmaxnreg.dec.sync.aligned.u32 40;
            @!p setmaxnreg.inc.sync.aligned.u32 {count};"
        ));
        let source = source.replace("array)", "array) .maxntid 384, 1, 1 .minnctapersm 1");
        Rig::h100(source.as_bytes()).apply("test", shape(1, 384), &[0])
    };
    run(232).unwrap();
    assert_fails(run(240), Status::LaunchTimeout, &["registers that no warp gives up"]);
}

/// Copies a tap of eight windows from two images of 3 × 4, in which pixel (n, y, x) holds the digits
/// n + 1, y and x. The corners are at y = -1 and 0, and at x = -1 and 1.
fn im2col(fatbin: &[u8], first: [i32; 3], [y, x]: [i32; 2]) -> Result<Vec<f32>> {
    let mut rig = Rig::on(Gpu::named("h100")?, fatbin)?;
    let digits = |at: usize| f16::from((100 * (at / 12 + 1) + 10 * (at / 4 % 3) + at % 4) as u8);
    let images: Vec<_> = (0..24 * 64).map(|at| digits(at / 64)).collect();
    let (images, out) = (u64::from_ne_bytes(rig.upload(&images)), rig.upload(&[f16::ZERO; 8]));
    let map = TensorMap::new(2, images, &[64, 4, 3, 2], &[128, 512, 1536], &[64, 1, 1, 1], 128)?
        .into_im2col([[-1, -1], [-1, -2]], [2, 1], 8)?;
    let tap = [y, x, 0];
    let arguments =
        [bytemuck::bytes_of(&map), &out, bytemuck::bytes_of(&first), bytemuck::bytes_of(&tap)];
    rig.run("im2col", Shape { shared: 1032, ..shape(1, 1) }, &arguments)?;
    Ok(rig.download::<f16>(out, 8).into_iter().map(f32::from).collect())
}

#[test]
fn an_im2col_copy_crosses_rows_and_images_and_reads_zeros_in_the_padding() {
    let fatbin = or_skip!(HOPPER);
    let copy = |first, tap| im2col(fatbin, first, tap);
    let want = [102.0, 110.0, 112.0, 200.0, 202.0, 210.0, 212.0, 0.0];
    assert_eq!(copy([0, -1, 1], [1, 1]).unwrap(), want);
    assert_eq!(copy([0, -1, -1], [0, 0]).unwrap(), [0.0, 0.0, 0.0, 101.0, 0.0, 0.0, 0.0, 201.0]);
    assert!(copy([0, 1, 1], [0, 0]).unwrap_err().report.contains("bounding box"));
    assert!(copy([0, 0, 1], [0, 256]).unwrap_err().report.contains("past 255"));
}
