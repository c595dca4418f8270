//! Clusters, multicast, TMA stores, named barriers and programmatic launches. Each kernel here is
//! correct, and each faulty twin is made from it by replacing one piece of its text.

mod common;

use bytemuck::bytes_of;
use common::{Rig, assert_fails, field, ptx, shape};
use halfstep_sim::{Gpu, Log, Result, Shape, Status, TensorMap};

/// A module whose kernel `test` has its array in `%array` and its tensor map in `map`. The registers
/// `t` and `rank` hold the thread's index and the block's rank, and `first` is true in thread 0.
fn module(body: &str, (right, wrong): (&str, &str)) -> String {
    assert!(body.contains(right), "{right}");
    let prelude = ".reg .b64 map, at; .reg .b32 t, rank, step, a, b, x, y; .reg .pred p, first;
        cvta.param.u64 map, tensor; mov.u32 t, %tid.x; mov.u32 rank, %cluster_ctarank;
        setp.eq.u32 first, t, 0;";
    ptx(&format!("{prelude}\n{}", body.replacen(right, wrong, 1)))
        .replace(".u64 array)", ".u64 array, .param .align 128 .b8 tensor[128])")
}

const NO_MISTAKE: (&str, &str) = ("", "");

fn h100(seed: u64) -> Gpu {
    Gpu { seed, ..Gpu::named("h100").unwrap() }
}

/// Whichever warp and block run first, each mistake is reported with one of its sets of words.
#[track_caller]
fn catches<T>(run: fn(Gpu, (&str, &str)) -> Result<T>, mistake: (&str, &str), words: &[&str]) {
    for seed in 0..8 {
        let report = run(h100(seed), mistake).err().expect("it should fail").report;
        assert!(words.iter().any(|words| report.contains(words)), "{mistake:?}: {report}");
    }
}

/// Three tiles of two rows pass through one stage in each block of a pair. Thread 0 of each block
/// fetches one row for both. Lane `l` of the second warp adds up column `l`, and frees the stage in both.
const MULTICAST: &str = "
    .shared .align 128 .b8 stage[256]; .shared .b64 full; .shared .b64 empty; .reg .b32 sum;
    @first mbarrier.init.shared.b64 [full], 1; @first mbarrier.init.shared.b64 [empty], 2;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;
    mov.u32 step, 0; mov.u32 sum, 0; setp.ge.u32 p, t, 32; @p bra consume; @!first bra done;
    produce:
        not.b32 x, step; and.b32 x, x, 1;
        mbarrier.try_wait.parity.shared.b64 p, [empty], x;
        mbarrier.arrive.expect_tx.shared.b64 _, [full], 256;
        mad.lo.u32 a, rank, 128, stage; mad.lo.u32 y, step, 2, rank;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
            [a], [map, {0, y}], [full], 3;
        add.u32 step, step, 1; setp.lt.u32 p, step, 3; @p bra produce; bra done;
    consume:
        and.b32 x, step, 1; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [full], x;
        mad.lo.u32 a, %laneid, 4, stage; ld.shared.u32 x, [a]; ld.shared.u32 y, [a+128];
        add.u32 sum, sum, x; add.u32 sum, sum, y; bar.warp.sync -1;
        setp.lt.u32 p, %laneid, 2; mapa.shared::cluster.u32 b, empty, %laneid;
        @p mbarrier.arrive.release.cluster.shared::cluster.b64 _, [b];
        add.u32 step, step, 1; setp.lt.u32 p, step, 3; @p bra consume;
        mad.lo.u32 x, %ctaid.x, 32, %laneid; mad.wide.u32 at, x, 4, %array; st.global.u32 [at], sum;
    done: barrier.cluster.arrive; barrier.cluster.wait;";

fn pairs(blocks: u32) -> Shape {
    Shape { cluster: [2, 1, 1], ..shape(blocks, 64) }
}

fn multicast_as(gpu: Gpu, mistake: (&str, &str), shape: Shape) -> Result<Vec<u32>> {
    let mut rig = Rig::on(gpu, module(MULTICAST, mistake).as_bytes())?;
    let (rows, sums) = (rig.upload(&(0..6 * 32).collect::<Vec<u32>>()), rig.upload(&[0; 128]));
    let map = TensorMap::new(4, u64::from_ne_bytes(rows), &[32, 6], &[128], &[32, 1], 16)?;
    rig.run("test", shape, &[&sums, bytes_of(&map)])?;
    Ok(rig.download(sums, 128))
}

fn multicast(gpu: Gpu, mistake: (&str, &str)) -> Result<Vec<u32>> {
    multicast_as(gpu, mistake, pairs(4))
}

#[test]
fn a_multicast_reaches_both_blocks_and_counts_once() {
    let want: Vec<u32> = (0..128).map(|at| 15 * 32 + 6 * (at % 32)).collect();
    for seed in 0..8 {
        assert_eq!(multicast(h100(seed), NO_MISTAKE).unwrap(), want);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let counts = Some(Log::open(file.path()).unwrap());
    multicast(Gpu { counts, ..h100(0) }, NO_MISTAKE).unwrap();
    let text = std::fs::read_to_string(file.path()).unwrap();
    let counts = ["blocks", "tma_copies", "tma_bytes_read", "bytes_moved"];
    assert_eq!(counts.map(|key| field(&text, key)), [4, 12, 12 * 128, 12 * 128 + 4 * 128]);
}

#[test]
fn a_peers_mbarrier_must_be_shown_by_a_cluster_barrier() {
    let meeting = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;";
    catches(multicast, (meeting, "bar.sync 0;"), &["no cluster barrier has shown"]);
    let fence = "fence.mbarrier_init.release.cluster;";
    catches(multicast, (fence, "bar.sync 0;"), &["no cluster barrier has shown"]);
    let both = format!("{fence}\n    {meeting}");
    multicast(h100(0), (&both, "barrier.cluster.arrive; barrier.cluster.wait;")).unwrap();
}

#[test]
fn a_block_may_not_exit_while_its_peer_can_reach_it() {
    let (end, words) =
        ("barrier.cluster.arrive; barrier.cluster.wait;", ["has exited", "block exits"]);
    catches(multicast, (end, ""), &words);
    catches(multicast, (end, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"), &words);
    // It is enough to wait for the peer's last arrival.
    let tail = "@first mbarrier.try_wait.parity.shared.b64 p, [empty], 0;";
    (0..8).for_each(|seed| drop(multicast(h100(seed), (end, tail)).unwrap()));
}

#[test]
fn a_multicast_must_wait_until_the_peer_has_freed_the_stage() {
    let words = ["race with a plain read", "before the barrier phase"];
    catches(multicast, ("b, empty, %laneid;", "b, empty, rank;"), &words);
    catches(multicast, ("bar.warp.sync -1;", ""), &words);
}

#[test]
fn shared_addresses_hold_the_rank_of_their_block() {
    let (place, words) = ("mad.lo.u32 a, %laneid, 4, stage;", ["outside every shared variable"]);
    catches(multicast, (place, &format!("{place} and.b32 a, a, 0xffffff;")), &words);
    catches(
        multicast,
        ("cluster.shared::cluster.b64", "cluster.shared.b64"),
        &["not in this block"],
    );
    catches(multicast, ("[full], 3;", "[full], 7;"), &["no block 2"]);
}

#[test]
fn a_cluster_must_divide_its_grid_on_a_card_that_has_clusters() {
    let run = |gpu, shape| multicast_as(gpu, NO_MISTAKE, shape);
    assert_fails(run(h100(0), pairs(3)), Status::InvalidClusterSize, &["clusters of [2, 1, 1]"]);
    let large = Shape { cluster: [16, 1, 1], ..pairs(16) };
    assert_fails(run(h100(0), large), Status::InvalidClusterSize, &[]);
    assert_fails(run(Gpu::named("a100").unwrap(), pairs(4)), Status::NotSupported, &["9.0"]);
    assert_fails(run(h100(0), shape(4, 64)), Status::IllegalAddress, &["no block 1"]);
}

#[test]
fn blocks_know_their_place_with_or_without_a_cluster() {
    let source = ptx(".reg .b32 i; .reg .b64 at; .shared .b32 s;
        mad.lo.u32 i, %ctaid.y, %nctaid.x, %ctaid.x; mad.wide.u32 at, i, 32, %array;
        st.global.v4.u32 [at], {%clusterid.x, %nclusterid.x, %cluster_ctaid.y, %cluster_nctaid.y};
        shr.u32 i, s, 24; st.global.v4.u32 [at+16], {%cluster_ctarank, %cluster_nctarank, i, 0};");
    let last_block = |cluster| {
        let shape = Shape { cluster, ..Shape::new([6, 2, 1], [1; 3], 0) };
        Rig::h100(source.as_bytes()).apply("test", shape, &[[0u32; 8]; 12]).unwrap()[11]
    };
    assert_eq!(last_block([2, 2, 1]), [2, 3, 1, 2, 3, 4, 3, 0]);
    assert_eq!(last_block([1, 1, 1]), [5, 6, 0, 1, 0, 1, 0, 0]);
}

/// Two tiles of 1,024 bytes leave through one buffer, each for `ROWS` rows. Thread `t` fills the
/// buffer's chunk `t` with the byte `t`, plus 64 in the second tile.
const STORE: &str = "
    .shared .align 1024 .b8 tile[1024]; mov.u32 step, 0;
    again:
        mad.lo.u32 x, step, 64, t; mul.lo.u32 x, x, 0x01010101; mad.lo.u32 a, t, 16, tile;
        st.shared.v4.u32 [a], {x, x, x, x};
        fence.proxy.async.shared::cta; bar.sync 1, 64;
        mul.lo.u32 y, step, ROWS;
        @first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {0, y}], [tile];
        cp.async.bulk.commit_group;
        @first cp.async.bulk.wait_group.read 0; bar.sync 2, 64;
        add.u32 step, step, 1; setp.lt.u32 p, step, 2; @p bra again;";

/// The tensor ends 16 bytes before each row of the array does, and three rows before its end.
fn store_as(gpu: Gpu, mistake: (&str, &str), element: u64, span: u64) -> Result<Vec<u8>> {
    let rows = 1024 / span;
    let source = module(STORE, mistake).replace("ROWS", &rows.to_string());
    let mut rig = Rig::on(gpu, source.as_bytes())?;
    let array = rig.upload(&[u8::MAX; 2048]);
    let (sizes, box_sizes) = ([(span - 16) / element, 2 * rows - 3], [span / element, rows]);
    let box_sizes = box_sizes.map(|size| size as u32);
    let map =
        TensorMap::new(element, u64::from_ne_bytes(array), &sizes, &[span], &box_sizes, span)?;
    rig.run("test", shape(1, 64), &[&array, bytes_of(&map)])?;
    Ok(rig.download(array, 2048))
}

fn store(gpu: Gpu, mistake: (&str, &str)) -> Result<Vec<u8>> {
    store_as(gpu, mistake, 2, 128)
}

#[test]
fn a_store_undoes_its_swizzle_and_stops_at_the_tensors_edges() {
    for (seed, (element, span)) in (0..).zip([(2, 128), (4, 128), (2, 64), (4, 64)]) {
        let got = store_as(h100(seed), NO_MISTAKE, element, span as u64).unwrap();
        for (at, got) in got.into_iter().enumerate() {
            let is_inside = at % span < span - 16 && at / span < 2048 / span - 3;
            let chunk = (at / 16) ^ (at / 128 % (span / 16));
            assert_eq!(
                got,
                if is_inside { chunk as u8 } else { u8::MAX },
                "byte {at}, span {span}"
            );
        }
    }
}

#[test]
fn a_stores_source_needs_a_proxy_fence_and_a_barrier() {
    catches(store, ("fence.proxy.async.shared::cta;", ""), &["no proxy fence"]);
    catches(
        store,
        ("bar.sync 1, 64;", ""),
        &["race with a plain write", "TMA store may still read"],
    );
    catches(store, ("{0, y}", "{0, -1}"), &["negative corner"]);
}

#[test]
fn a_stores_source_is_kept_until_its_thread_has_waited_and_said_so() {
    let wait = "@first cp.async.bulk.wait_group.read 0;";
    for wrong in ["", "@!first cp.async.bulk.wait_group.read 0;", "cp.async.bulk.wait_group 1;"] {
        catches(store, (wait, wrong), &["while a TMA store may still read it"]);
    }
    catches(store, ("cp.async.bulk.commit_group;", ""), &["while a TMA store may still read it"]);
    catches(
        store,
        ("bar.sync 2, 64;", ""),
        &["since a read by thread 0", "race with a plain write", "TMA store may still read"],
    );
    let all_but_last = "setp.eq.u32 p, step, 0; @p cp.async.bulk.wait_group.read 0;";
    catches(store, (wait, all_but_last), &["block exits while a TMA store"]);
}

#[test]
fn a_tensor_map_is_aligned_to_128_bytes() {
    let source = module(STORE, NO_MISTAKE).replace("ROWS", "8");
    let mut rig = Rig::h100(source.replace(".align 128", ".align 64").as_bytes());
    let array = rig.upload(&[0u8; 2048]);
    let map = TensorMap::new(2, u64::from_ne_bytes(array), &[64, 16], &[128], &[64, 8], 128);
    let outcome = rig.run("test", shape(1, 64), &[&array, bytes_of(&map.unwrap())]);
    assert_fails(outcome, Status::LaunchFailed, &["aligned to 128 bytes"]);
}

/// Warp 0 hands three numbers in turn to warps 1 and 2, through one word. Warp 3 takes no part.
const HANDOVER: &str = "
    .shared .b32 word; mov.u32 step, 0; mov.u32 y, 0; mov.u32 b, 2;
    setp.ge.u32 p, t, 96; @p bra done; setp.ge.u32 p, t, 32; @p bra take;
    give:
        add.u32 step, step, 1; @first st.shared.u32 [word], step;
        bar.arrive 1, 96; bar.sync b, 96;
        setp.lt.u32 p, step, 3; @p bra give; bra done;
    take:
        bar.sync 1, 96; ld.shared.u32 x, [word]; bar.arrive b, 96;
        add.u32 y, y, x; add.u32 step, step, 1; setp.lt.u32 p, step, 3; @p bra take;
    done: bar.sync 0; mad.wide.u32 at, t, 4, %array; st.global.u32 [at], y;";

fn handover(gpu: Gpu, mistake: (&str, &str)) -> Result<Vec<u32>> {
    let mut rig = Rig::on(gpu, module(HANDOVER, mistake).as_bytes())?;
    let array = rig.upload(&[0; 128]);
    rig.run("test", shape(1, 128), &[&array, &[0; 128]])?;
    Ok(rig.download(array, 128))
}

#[test]
fn a_named_barrier_orders_the_warps_that_it_counts() {
    for seed in 0..8 {
        let sums = handover(h100(seed), NO_MISTAKE).unwrap();
        assert_eq!(sums, [[0; 32], [6; 32], [6; 32], [0; 32]].concat());
    }
    let (read, arrive) = ("ld.shared.u32 x, [word];", "bar.arrive b, 96;");
    catches(handover, (&format!("{read} {arrive}"), &format!("{arrive} {read}")), &["race"]);
    catches(handover, ("bar.arrive 1, 96;", ""), &["deadlock"]);
    catches(handover, ("bar.arrive 1, 96;", "bar.arrive 1, 64;"), &["counts both"]);
    catches(handover, ("bar.arrive 1, 96;", "bar.arrive 1, 80;"), &["not whole warps"]);
    catches(handover, ("mov.u32 b, 2;", "mov.u32 b, 16;"), &["no barrier 16"]);
}

#[test]
fn a_grid_that_may_start_early_waits_before_it_touches_global_memory() {
    let early = |shape| Shape { starts_early: true, ..shape };
    let run = |wait: &str| {
        let source = ptx(&format!(
            ".reg .pred p; setp.lt.u32 p, %tid.x, 32; griddepcontrol.launch_dependents;
            {wait} red.global.add.u32 [%array], 1;"
        ));
        Rig::h100(source.as_bytes()).apply("test", early(shape(3, 64)), &[0u32])
    };
    assert_eq!(run("griddepcontrol.wait;").unwrap(), [192]);
    run("@p griddepcontrol.wait; bar.sync 0;").unwrap();
    run("@p griddepcontrol.wait; bar.sync 1, 64;").unwrap();
    for wrong in ["", "@p griddepcontrol.wait;", "bar.sync 0; @p griddepcontrol.wait;"] {
        assert_fails(run(wrong), Status::LaunchFailed, &["before griddepcontrol.wait"]);
    }
    // The consumers' stores come after their producer's wait, by way of an mbarrier.
    let run = |mistake| multicast_as(h100(0), mistake, early(pairs(4)));
    run(("produce:", "griddepcontrol.wait; produce:")).unwrap();
    assert_fails(run(NO_MISTAKE), Status::LaunchFailed, &["before griddepcontrol.wait"]);
}
