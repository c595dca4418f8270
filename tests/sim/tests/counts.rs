//! The file of counts, on kernels whose counts can be worked out on paper.

mod common;

use std::fs;

use common::{Rig, field, shape};
use halfstep_sim::{CaptureMode, Gpu, Log, Shape};

/// The lines that `body` adds to the file, on a device with this module.
fn logged(source: &str, body: impl FnOnce(&mut Rig)) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let gpu = Gpu { counts: Some(Log::open(file.path()).unwrap()), ..Gpu::named("a100").unwrap() };
    let mut rig = Rig::on(gpu, source.as_bytes()).unwrap();
    body(&mut rig);
    fs::read_to_string(file.path()).unwrap().lines().map(String::from).collect()
}

/// The line of a kernel in which `s` and `g` are shared and global addresses, at `stride` bytes
/// times `i`. `index` may change `i`, which starts as the thread's index `t`. `access` is alone on
/// PTX line 10.
fn count(shape: Shape, index: &str, stride: u32, access: &str) -> String {
    let source = common::ptx(&format!(
        ".shared .align 128 .b8 tile[8192]; .reg .b32 t, i, s, a, b, c, d; .reg .b64 g;
        .reg .pred p; mov.u32 t, %tid.x; mov.u32 i, t; {index}
        mov.u32 s, tile; mad.lo.u32 s, i, {stride}, s; mad.wide.u32 g, i, {stride}, %array;
        {access}"
    ));
    let mut lines = logged(&source, |rig| drop(rig.apply("test", shape, &[0u32; 2048]).unwrap()));
    lines.retain(|line| line.starts_with(r#"{"kernel""#));
    lines.pop().unwrap()
}

fn conflicts(index: &str, stride: u32, access: &str) -> u64 {
    let line = count(shape(1, 32), index, stride, access);
    let conflicts = field(&line, "bank_conflicts");
    let lines = if conflicts > 0 { "[10]" } else { "[]" };
    assert!(line.contains(&format!("\"conflict_lines\":{lines}")), "{line}");
    assert_eq!(field(&line, "shared_requests"), 1);
    conflicts
}

fn traffic(shape: Shape, stride: u32, access: &str) -> [u64; 5] {
    let line = count(shape, "", stride, access);
    ["global_requests", "sectors", "bytes_asked", "bytes_wide", "bytes_moved"]
        .map(|key| field(&line, key))
}

#[test]
fn different_words_of_a_bank_conflict_and_the_same_word_is_broadcast() {
    for (stride, expected) in [(4, 0), (8, 1), (128, 31), (132, 0), (0, 0)] {
        assert_eq!(conflicts("", stride, "ld.shared.u32 a, [s];"), expected, "stride {stride}");
    }
    assert_eq!(conflicts("", 1, "ld.shared.u8 a, [s];"), 0);
    assert_eq!(conflicts("and.b32 i, t, 1;", 128, "ld.shared.u32 a, [s];"), 1);
    assert_eq!(conflicts("setp.lt.u32 p, t, 5;", 128, "@p st.shared.u32 [s], t;"), 4);
    assert_eq!(conflicts("", 8, "cvt.u64.u32 g, s; cvta.shared.u64 g, g; ld.u32 a, [g];"), 1);
}

#[test]
fn wide_accesses_are_served_by_half_and_quarter_warps() {
    let (pair, quad) = ("ld.shared.v2.u32 {a, b}, [s];", "ld.shared.v4.u32 {a, b, c, d}, [s];");
    assert_eq!([8, 16, 128].map(|stride| conflicts("", stride, pair)), [0, 2, 2 * 15]);
    assert_eq!([16, 32, 128].map(|stride| conflicts("", stride, quad)), [0, 4, 4 * 7]);
    let copy = "cp.async.cg.shared.global [s], [g], 16;";
    assert_eq!([16, 128].map(|stride| conflicts("", stride, copy)), [0, 4 * 7]);
}

#[test]
fn a_swizzle_frees_ldmatrix_of_conflicts() {
    let four = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a, b, c, d}, [s];";
    assert_eq!(conflicts("", 128, four), 4 * 7);
    assert_eq!(conflicts("", 128, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {a}, [s];"), 7);
    // Row `t` of 128 bytes keeps its first 16 in place `t % 8`.
    assert_eq!(conflicts("and.b32 a, t, 7; mad.lo.u32 i, t, 8, a;", 16, four), 0);
}

#[test]
fn a_stride_spreads_a_request_over_more_sectors() {
    let warp = shape(1, 32);
    for (stride, sectors) in [(0, 1), (4, 4), (8, 8), (32, 32), (128, 32)] {
        let expected = [1, sectors, 128, 0, 32 * sectors];
        assert_eq!(traffic(warp, stride, "ld.global.u32 a, [g];"), expected);
    }
    assert_eq!(traffic(warp, 4, "ld.u32 a, [g+4];"), [1, 5, 128, 0, 160]);
    assert_eq!(traffic(warp, 16, "st.global.v4.u32 [g], {t, t, t, t};"), [1, 16, 512, 512, 512]);
}

#[test]
fn an_asynchronous_copy_asks_only_for_its_source_bytes() {
    let copy = |bytes| format!("cp.async.cg.shared.global [s], [g], 16, {bytes};");
    assert_eq!(traffic(shape(1, 32), 16, &copy(16)), [1, 16, 512, 512, 512]);
    assert_eq!(traffic(shape(1, 32), 16, &copy(4)), [1, 16, 128, 128, 512]);
    assert_eq!(traffic(shape(1, 32), 16, &copy(0)), [0; 5]);
}

#[test]
fn a_block_moves_a_sector_once_each_way() {
    let thrice = "ld.global.u32 a, [g]; ld.global.u32 b, [g]; st.global.u32 [g], a;";
    let one_block = [2 * 3, 2 * 3 * 4, 2 * 3 * 128, 0, 2 * 256];
    // Enough blocks to be spread over host threads.
    assert_eq!(traffic(shape(2000, 64), 4, thrice), one_block.map(|n| 2000 * n));
    assert_eq!(traffic(shape(1, 64), 0, "red.global.add.u32 [g], 1;"), [2, 2, 256, 0, 64]);
}

#[test]
fn most_loads_are_those_of_the_busiest_warp() {
    let uneven = "ld.global.u32 a, [g]; @p ld.global.u32 b, [g]; @p ld.u32 c, [g];
        ld.shared.u32 d, [s]; st.global.u32 [g], a;";
    let line = count(shape(3, 96), "setp.eq.u32 p, t, 40;", 4, uneven);
    assert_eq!(field(&line, "most_loads"), 3);
}

#[test]
fn host_calls_are_listed_in_order_and_kernels_as_they_run() {
    let lines = logged(&common::ptx("st.global.u32 [%array], 1;"), |rig| {
        let array = rig.upload(&[0u32; 3]);
        let Rig { device, module } = rig;
        let (stream, kernel) = (device.create_stream(), device.function(*module, "test").unwrap());
        device.launch(stream, kernel, shape(2, 1), &[&array]).unwrap();
        device.begin_capture(stream, CaptureMode::Global).unwrap();
        device.launch(stream, kernel, shape(2, 1), &[&array]).unwrap();
        device.fill(stream, u64::from_ne_bytes(array), 4, 0).unwrap();
        let graph = device.end_capture(stream).unwrap();
        let executable = device.instantiate(graph).unwrap();
        device.launch_graph(stream, executable).unwrap();
        device.download(stream, u64::from_ne_bytes(array), 8).unwrap();
    });
    let kernel = concat!(
        r#"{"kernel":"test","blocks":2,"shared_requests":0,"bank_conflicts":0,"conflict_lines":[],"#,
        r#""global_requests":2,"sectors":2,"bytes_asked":8,"bytes_wide":0,"bytes_moved":64,"#,
        r#""most_loads":0,"wgmma":0,"fp8_products":0,"tma_copies":0,"tma_bytes_read":0,"barrier_phases":0}"#
    );
    let expected = [
        r#"{"call":"allocate","bytes":12}"#,
        r#"{"call":"upload","bytes":12}"#,
        r#"{"call":"launch","kernel":"test"}"#,
        r#"{"call":"graph_launch","kernels":1}"#,
        kernel,
        kernel,
        r#"{"call":"read_back","bytes":8}"#,
    ];
    assert_eq!(lines, expected);
}

#[test]
fn the_variable_names_a_file_to_append_to() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), "earlier\n").unwrap();
    let ran = common::simulated(&[("HALFSTEP_SIM_COUNTS", file.path().to_str().unwrap())], || {
        let _context = cudarc::driver::CudaContext::new(0).unwrap();
        // SAFETY: the memory is never read.
        unsafe { cudarc::driver::result::malloc_sync(8) }.unwrap();
    });
    let text = fs::read_to_string(file.path()).unwrap();
    assert!(ran.is_none() || text == "earlier\n{\"call\":\"allocate\",\"bytes\":8}\n", "{text}");
    assert!(Log::open(&file.path().join("below")).unwrap_err().report.contains("cannot write"));
}
