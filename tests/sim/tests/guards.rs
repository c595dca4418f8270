//! The simulator catches each mistake, and passes the same code without it.

mod common;

use std::sync::LazyLock;

use common::{Rig, assert_fails, ptx, shape};
use halfstep_sim::{Gpu, Shape, Status, Stream};

static GUARDS: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| common::compile("guards", &[]));

fn gpu(name: &str) -> Gpu {
    Gpu::named(name).unwrap()
}

/// Whichever warp runs first, the wrong twin fails with these words in its report.
fn twins(name: &str, status: Status, words: &[&str]) {
    let fatbin = or_skip!(GUARDS);
    let values: Vec<u32> = (0..64).collect();
    for seed in 0..if name == "endless_loop" { 1 } else { 8 } {
        let mut rig = Rig::on(Gpu { seed, ..gpu("a100") }, fatbin).unwrap();
        let reversed = rig.apply(&format!("{name}_right"), shape(1, 64), &values).unwrap();
        assert!(reversed.iter().eq(values.iter().rev()), "{reversed:?}");
        assert_fails(rig.apply(&format!("{name}_wrong"), shape(1, 64), &values), status, words);
        assert_fails(rig.device.synchronize(Stream::default()), status, words);
    }
}

#[test]
fn a_missing_barrier_is_a_race() {
    for name in ["read_after_write", "write_after_read", "write_after_broadcast"] {
        twins(name, Status::LaunchFailed, &["race", "no barrier"]);
    }
}

#[test]
fn lanes_race_without_syncwarp() {
    twins("lanes", Status::LaunchFailed, &["race", "no __syncwarp"]);
}

#[test]
fn races_are_still_found_after_a_million_barriers() {
    let run = |last: &str| {
        let source = ptx(&format!(
            ".shared .b32 s; .reg .b32 n, t; .reg .pred p, first;
            mov.u32 t, %tid.x; setp.eq.u32 first, t, 0; mov.u32 n, 600000;
            again: @first st.shared.u32 [s], n; bar.sync 0; ld.shared.u32 t, [s]; bar.sync 0;
            sub.u32 n, t, 1; setp.ne.u32 p, n, 0; @p bra again;
            ld.shared.u32 t, [s]; {last} @first st.shared.u32 [s], t;"
        ));
        Rig::new(source.as_bytes()).apply("test", shape(1, 2), &[0])
    };
    run("bar.sync 0;").unwrap();
    assert_fails(run(""), Status::LaunchFailed, &["race", "several lanes"]);
}

#[test]
fn an_asynchronous_copy_needs_its_wait_and_then_a_barrier() {
    twins("async_wait", Status::LaunchFailed, &["before the cp.async"]);
    twins("async_barrier", Status::LaunchFailed, &["before the cp.async"]);
}

#[test]
fn an_overrun_by_one_word_is_reported_with_its_place() {
    let place =
        ["offset 256 of an allocation of 256", "global_overrun_wrong", "[63, 0, 0]", "ld.global"];
    twins("global_overrun", Status::IllegalAddress, &place);
    twins("shared_overrun", Status::IllegalAddress, &["outside every shared variable"]);
    twins("local_overrun", Status::IllegalAddress, &["Local"]);
}

#[test]
fn a_misaligned_load_faults() {
    twins("misaligned", Status::MisalignedAddress, &["8 bytes"]);
}

#[test]
fn deadlocks_and_hangs_end() {
    twins("divergent_barrier", Status::LaunchTimeout, &["deadlock", "0xaaaaaaaa"]);
    twins("different_barriers", Status::LaunchTimeout, &["deadlock", "barrier 1"]);
    twins("endless_loop", Status::LaunchTimeout, &["hang"]);
}

#[test]
fn a_shuffle_needs_all_the_lanes_it_names() {
    twins("exited_lanes", Status::LaunchFailed, &["absent lanes: 0x00000020"]);
}

#[test]
fn a_trap_names_its_thread() {
    twins("trap", Status::LaunchFailed, &["trap", "[37, 0, 0]"]);
}

#[test]
fn unknown_instructions_modifiers_and_operands_are_errors() {
    let run = |line: &str| {
        Rig::new(ptx(&format!(".reg .b32 r;\n{line};")).as_bytes()).apply("test", shape(1, 1), &[0])
    };
    run("add.s32 r, r, 1").unwrap();
    for (line, words) in [
        ("frob.s32 r, r, 1", "unknown instruction frob.s32"),
        ("add.frob.s32 r, r, 1", "unknown modifier .frob"),
        ("add.s32 r, r, 1, 2", "too many operands"),
        ("add.s32 r, r", "too few operands"),
        ("mov.u32 r, %clock", "unknown name %clock"),
    ] {
        assert_fails(run(line), Status::InvalidPtx, &[words, "PTX line 8", line]);
    }
}

#[test]
fn a_planted_fault_spoils_the_stores_of_the_kernels_that_it_names() {
    let source = ptx("st.global.f32 [%array], 1.0;");
    for (part, stored) in [("es", 4.0), ("other", 1.0)] {
        let card = Gpu { wrong: Some(part.into()), ..gpu("a100") };
        let mut rig = Rig::on(card, source.as_bytes()).unwrap();
        assert_eq!(rig.apply("test", shape(1, 1), &[0f32]).unwrap(), [stored]);
    }
}

#[test]
fn fresh_memory_is_nan() {
    let mut rig = Rig::new(or_skip!(GUARDS));
    let shared = rig.apply("read_fresh_shared", shape(2, 32), &[0f32; 64]).unwrap();
    let address = rig.device.allocate(256).unwrap().to_ne_bytes();
    assert!(shared.iter().chain(&rig.download::<f32>(address, 64)).all(|x| x.is_nan()));
}

#[test]
fn freed_memory_is_out_of_bounds() {
    let mut rig = Rig::new(or_skip!(GUARDS));
    let address = rig.upload(&[0; 64]);
    rig.device.free(u64::from_ne_bytes(address)).unwrap();
    rig.upload(&[0; 64]);
    let outcome = rig.run("trap_right", shape(1, 64), &[&address]);
    assert_fails(outcome, Status::IllegalAddress, &["no live allocation"]);
}

#[test]
fn the_seed_decides_the_order_of_warps_and_blocks() {
    let fatbin = or_skip!(GUARDS);
    let order = |seed, shape| {
        let mut rig = Rig::on(Gpu { seed, ..gpu("a100") }, fatbin).unwrap();
        rig.apply("take_turns", shape, &[0u32; 33]).unwrap().split_off(1)
    };
    assert_eq!(order(1, shape(1, 1024)), order(1, shape(1, 1024)));
    assert_ne!(order(1, shape(1, 1024)), order(2, shape(1, 1024)));
    assert_ne!(order(1, shape(32, 32))[0], order(2, shape(32, 32))[0]);
}

#[test]
fn stream_work_waits_for_a_sync() {
    let mut rig = Rig::new(ptx("").as_bytes());
    let address = rig.upload(&[1u8]);
    let stream = rig.device.create_stream();
    rig.device.fill(stream, u64::from_ne_bytes(address), 1, 2).unwrap();
    assert_eq!(rig.download::<u8>(address, 1), [1]);
    rig.device.synchronize(stream).unwrap();
    assert_eq!(rig.download::<u8>(address, 1), [2]);
}

#[test]
fn launches_past_a_limit_are_refused_and_leave_the_device_working() {
    let mut rig = Rig::new(or_skip!(GUARDS));
    let mut run = |name, shape| rig.apply(name, shape, &[0u32; 100]);
    let tall = |y| Shape { grid: [1, y, 1], ..shape(1, 1) };
    assert_fails(run("bounded", tall(65536)), Status::InvalidValue, &["grid"]);
    assert_fails(run("bounded", tall(0)), Status::InvalidValue, &["grid"]);
    run("bounded", tall(65535)).unwrap();
    assert_fails(run("bounded", shape(1, 129)), Status::InvalidValue, &["bound of 128"]);
    run("bounded", shape(1, 128)).unwrap();
    let square = Shape { block: [64, 32, 1], ..shape(1, 1) };
    assert_fails(run("take_turns", square), Status::InvalidValue, &["bound of 1024"]);
    assert_fails(
        run("many_registers", shape(1, 1024)),
        Status::LaunchOutOfResources,
        &["registers"],
    );
    run("many_registers", shape(1, 256)).unwrap();
    assert_fails(rig.run("bounded", shape(1, 1), &[&[0; 4]]), Status::InvalidValue, &["arguments"]);
}

#[test]
fn shared_memory_past_48_kb_needs_an_opt_in_that_the_card_allows() {
    let mut rig = Rig::on(gpu("rtx4090"), or_skip!(GUARDS)).unwrap();
    let with = |shared| Shape { shared, ..shape(1, 32) };
    rig.apply("bounded", with(48 << 10), &[12 << 10]).unwrap();
    assert_fails(rig.apply("bounded", with(99 << 10), &[0]), Status::InvalidValue, &["opt-in"]);
    let function = rig.device.function(rig.module, "bounded").unwrap();
    assert_fails(rig.device.set_max_dynamic_shared(function, 100 << 10), Status::InvalidValue, &[]);
    rig.device.set_max_dynamic_shared(function, 99 << 10).unwrap();
    rig.apply("bounded", with(99 << 10), &[99 << 8]).unwrap();
    assert_fails(rig.apply("bounded", with(1024), &[257]), Status::IllegalAddress, &["shared"]);
}

#[test]
fn ptx_too_new_for_the_card_or_the_driver_is_refused() {
    let load = |name, driver, version| {
        Rig::on(Gpu { driver, ..gpu(name) }, ptx("").replace("7.8", version).as_bytes())
    };
    assert_fails(load("t4", 13000, "7.8"), Status::InvalidPtx, &["sm_75"]);
    assert_fails(load("a100", 12020, "8.3"), Status::UnsupportedPtxVersion, &["12030"]);
    assert_fails(load("a100", 12070, "8.7"), Status::UnsupportedPtxVersion, &["12080"]);
    load("a100", 12020, "8.2").unwrap();
}

#[test]
fn a_fatbin_too_new_for_the_card_or_the_driver_is_refused() {
    let fatbin = or_skip!(GUARDS);
    assert_fails(Rig::on(gpu("t4"), fatbin), Status::NoBinaryForGpu, &[]);
    let old = Gpu { driver: 11080, ..gpu("a100") };
    assert_fails(Rig::on(old, fatbin), Status::UnsupportedPtxVersion, &[]);
    assert_fails(Rig::on(gpu("a100"), &fatbin[..fatbin.len() / 2]), Status::InvalidImage, &[]);
    Rig::on(gpu("h100"), fatbin).unwrap();
}

#[test]
fn memory_runs_out_and_comes_back() {
    let mut device = halfstep_sim::Device::new(Gpu { memory: 1000, ..gpu("a100") });
    let address = device.allocate(600).unwrap();
    assert_fails(device.allocate(401), Status::OutOfMemory, &[]);
    device.free(address).unwrap();
    assert_fails(device.free(address), Status::InvalidValue, &["no allocation"]);
    device.allocate(1000).unwrap();
}
