//! Checks against work from other hands: results recorded on GPUs, and kernels known to run on one.

mod common;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use bytemuck::bytes_of;
use common::Rig;
use half::f16;
use halfstep_sim::{Gpu, Shape, TensorMap};

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

fn with_cutlass(name: &str, flags: &[&str]) -> Vec<u8> {
    let source = folder("HALFSTEP_CUTLASS").join("cutlass_library/source");
    let [core, tools, tutorial] = ["include", "tools/util/include", "examples/cute/tutorial"]
        .map(|path| format!("-I{}", source.join(path).display()));
    common::compile(
        name,
        &[&["--expt-relaxed-constexpr", &core, &tools, &tutorial], flags].concat(),
    )
    .expect("NVCC is not set")
}

/// A line is `a… | b… | c | d`, each value the hex bits of an `f32`.
fn record(line: &str) -> [Vec<f32>; 4] {
    let value = |hex| f32::from_bits(u32::from_str_radix(hex, 16).unwrap());
    let fields = line.split('|').map(|field| field.split_whitespace().map(value).collect());
    fields.collect::<Vec<_>>().try_into().unwrap()
}

#[test]
#[ignore = "needs NVCC, and recorded results in $HALFSTEP_SHARED/data/tensor_core"]
fn mma_gives_every_result_recorded_on_real_gpus() {
    let data = folder("HALFSTEP_SHARED").join("data/tensor_core");
    let fatbin = common::compile("mma", &[]).expect("NVCC is not set");
    for card in ["a100", "h100"] {
        let mut rig = Rig::on(Gpu::named(card).unwrap(), &fatbin).unwrap();
        for (format, kernel, k) in
            [("fp16", "f16_k16", 16), ("bf16", "bf16_k16", 16), ("tf32", "tf32_k8", 8)]
        {
            let text = std::fs::read_to_string(data.join(format!("{card}_{format}.txt"))).unwrap();
            let records: Vec<_> = text.lines().map(record).collect();
            assert!(records.len() >= 1000);
            // A tile for each record, which takes each place in the tile in turn.
            let [mut a, mut b, mut c] = [16 * k, 8 * k, 128].map(|n| vec![0.0; n * records.len()]);
            for (n, [row, column, addend, _]) in records.iter().enumerate() {
                a[(n * 16 + n % 128 / 8) * k..][..row.len()].copy_from_slice(row);
                b[(n * 8 + n % 8) * k..][..column.len()].copy_from_slice(column);
                c[n * 128 + n % 128] = addend[0];
            }
            let d = rig.mma(kernel, &a, &b, &c);
            for (n, [.., recorded]) in records.iter().enumerate() {
                let got = d[n * 128 + n % 128];
                assert_eq!(got.to_bits(), recorded[0].to_bits(), "{card}_{format}, line {}", n + 1);
            }
        }
    }
}

/// The kernel uses `cp.async`, swizzled `ldmatrix` and `mma` with `f16` accumulators. Small
/// integers keep all of its sums exact.
#[test]
#[ignore = "needs NVCC, and the nvidia-cutlass 4.2 wheel installed in $HALFSTEP_CUTLASS"]
fn the_cutlass_tutorial_multiplies_matrices() {
    let mut rig = Rig::new(&with_cutlass("cutlass", &[]));
    let names = rig.device.kernel_names(rig.module).unwrap();
    let name = names.iter().find(|name| name.contains("SM80_16x8x16")).unwrap();

    let (m, n, k) = (256, 384, 320);
    let mut random = fastrand::Rng::with_seed(1);
    let [a, b, c] =
        [m * k, n * k, m * n].map(|len| (0..len).map(|_| random.i8(-2..=2)).collect::<Vec<_>>());
    let [at_a, at_b, at_c] =
        [&a, &b, &c].map(|x| rig.upload(&x.iter().map(|&x| f16::from(x)).collect::<Vec<_>>()));
    let (sizes, alpha, beta) = ([m, n, k].map(|size| size as i32), f16::from(-1i8), f16::from(2i8));
    // Layouts and copy atoms are empty structs.
    let (rows, depth, empty) = (bytes_of(&sizes[0]), bytes_of(&sizes[2]), &[0u8][..]);
    let arguments = [
        &[bytes_of(&sizes), empty][..],
        &[&at_a, depth, empty, empty, empty],
        &[&at_b, depth, empty, empty, empty],
        &[&at_c, rows, empty, empty, bytes_of(&alpha), bytes_of(&beta)],
    ];
    let shared = 2 * 3 * 128 * 64 * 2;
    let function = rig.device.function(rig.module, name).unwrap();
    rig.device.set_max_dynamic_shared(function, shared).unwrap();
    let shape = Shape::new([m as u32 / 128, n as u32 / 128, 1], [128, 1, 1], shared);
    rig.run(name, shape, &arguments.concat()).unwrap();

    for (at, got) in rig.download::<f16>(at_c, m * n).into_iter().enumerate() {
        let (i, j) = (at % m, at / m);
        let dot: i32 = (0..k).map(|p| i32::from(a[i * k + p] * b[j * k + p])).sum();
        assert_eq!(got.to_f32(), (2 * i32::from(c[at]) - dot) as f32, "at ({i}, {j})");
    }
}

#[test]
#[ignore = "needs NVCC, and recorded results in $HALFSTEP_SHARED/data/tensor_core"]
fn wgmma_gives_every_16_bit_result_recorded_on_an_h100() {
    let data = folder("HALFSTEP_SHARED").join("data/tensor_core");
    let mut rig = Rig::h100(&common::compile("hopper", &[]).expect("NVCC is not set"));
    for format in ["fp16", "bf16"] {
        let text = std::fs::read_to_string(data.join(format!("h100_{format}.txt"))).unwrap();
        let records: Vec<_> = text.lines().map(record).collect();
        assert!(records.len() >= 1000);
        // Record n is on the diagonal of block n / 64.
        let blocks = records.len().div_ceil(64);
        let [mut a, mut b, mut c] = [16, 16, 64].map(|n| vec![0f32; blocks * 64 * n]);
        for (n, [row, column, addend, _]) in records.iter().enumerate() {
            a[16 * n..][..row.len()].copy_from_slice(row);
            b[16 * n..][..column.len()].copy_from_slice(column);
            c[64 * n + n % 64] = addend[0];
        }
        let [a, b, d] = [&a, &b, &c].map(|values| rig.upload(values));
        let shape = Shape { shared: 16 << 10, ..common::shape(blocks as u32, 128) };
        rig.run(&format!("products_{format}"), shape, &[&a, &b, &d]).unwrap();
        let d = rig.download::<f32>(d, c.len());
        for (n, [.., recorded]) in records.iter().enumerate() {
            assert_eq!(
                d[64 * n + n % 64].to_bits(),
                recorded[0].to_bits(),
                "{format}, line {}",
                n + 1
            );
        }
    }
}

/// The kernel uses TMA, mbarriers and `wgmma`, with factors in either order. CuTe makes all of its descriptors.
#[test]
#[ignore = "needs NVCC, and the nvidia-cutlass 4.2 wheel installed in $HALFSTEP_CUTLASS"]
fn the_cutlass_hopper_tutorial_multiplies_matrices() {
    let mut rig = Rig::h100(&with_cutlass("cutlass_hopper", &[]));
    let mut names = rig.device.kernel_names(rig.module).unwrap();
    names.retain(|name| name.contains("gemm_device"));
    assert_eq!(names.len(), 10);
    let (m, n, k) = (256, 384, 448);
    let mut random = fastrand::Rng::with_seed(1);
    let [a, b, c] =
        [m * k, n * k, m * n].map(|len| (0..len).map(|_| random.i8(-2..=2)).collect::<Vec<_>>());
    for name in names {
        let span: u64 =
            name.split_once("span_").unwrap().1.split_once('_').unwrap().0.parse().unwrap();
        // `GMMA::Major::MN`, in the mangled name.
        let is_transposed = name.contains("5MajorE1E");
        let [at_a, at_b, at_c] =
            [&a, &b, &c].map(|x| rig.upload(&x.iter().map(|&x| f16::from(x)).collect::<Vec<_>>()));
        // Its boxes are those into which CuTe cuts these tiles.
        let map = |address, outer: usize| {
            let (sizes, rows) = if is_transposed { ([outer, k], 8) } else { ([k, outer], 128) };
            let (address, sizes) = (u64::from_ne_bytes(address), sizes.map(|size| size as u64));
            let map =
                TensorMap::new(2, address, &sizes, &[2 * sizes[0]], &[span as u32 / 2, rows], span);
            [bytes_of(&map.unwrap()), &[0; 128]].concat()
        };
        let (sizes, alpha, beta) =
            ([m, n, k].map(|size| size as i32), f16::from(-1i8), f16::from(2i8));
        let (map_a, map_b) = (map(at_a, m), map(at_b, n));
        let function = rig.device.function(rig.module, &name).unwrap();
        // The atom holds only whether it adds, and padding.
        let atom = vec![1i32; rig.device.parameter_sizes(function).unwrap()[8] / 4];
        let arguments = [
            bytes_of(&sizes),
            &[0],
            &at_a,
            &map_a,
            &at_b,
            &map_b,
            &at_c,
            bytes_of(&sizes[0]),
            bytemuck::cast_slice(&atom),
            bytes_of(&alpha),
            bytes_of(&beta),
        ];
        let shared = 2 * 3 * 128 * 64 * 2 + 128;
        rig.device.set_max_dynamic_shared(function, shared).unwrap();
        let shape = Shape::new([m as u32 / 128, n as u32 / 128, 1], [128, 1, 1], shared);
        rig.run(&name, shape, &arguments).unwrap_or_else(|error| panic!("{error}"));

        let of = |x: &[i8], outer: usize, i: usize, p: usize| {
            x[if is_transposed { p * outer + i } else { i * k + p }]
        };
        for (at, got) in rig.download::<f16>(at_c, m * n).into_iter().enumerate() {
            let dot: i32 =
                (0..k).map(|p| i32::from(of(&a, m, at % m, p) * of(&b, n, at / m, p))).sum();
            assert_eq!(got.to_f32(), (2 * i32::from(c[at]) - dot) as f32, "element {at} of {name}");
        }
    }
}

/// Each card with FP8: its name, that of its recorded files, and the sizes of a block's product.
const FP8_CARDS: [(&str, &str, [usize; 3]); 2] =
    [("h100", "h100", [64, 64, 128]), ("rtx4090", "ada", [16, 8, 32])];

/// Runs a kernel of `cutlass_hopper_fp8.cu` on as many tiles as `c` holds.
fn fp8_products(card: &str, kernel: &str, [a, b, c]: [&[f32]; 3]) -> Vec<f32> {
    static FATBIN: LazyLock<Vec<u8>> = LazyLock::new(|| {
        with_cutlass("cutlass_hopper_fp8", &["-gencode=arch=compute_89,code=[sm_89,compute_89]"])
    });
    let mut rig = Rig::on(Gpu::named(card).unwrap(), &FATBIN).unwrap();
    let (tile, threads) = if card == "h100" { (64 * 64, 128) } else { (16 * 8, 32) };
    let shape = Shape { shared: 16 << 10, ..common::shape(c.len() as u32 / tile, threads) };
    let [a, b, d] = [a, b, c].map(|values| rig.upload(values));
    rig.run(kernel, shape, &[&a, &b, &d]).unwrap_or_else(|error| panic!("{error}"));
    rig.download(d, c.len())
}

#[test]
#[ignore = "needs NVCC, $HALFSTEP_CUTLASS, and recorded results in $HALFSTEP_SHARED/data/tensor_core"]
fn fp8_gives_every_result_recorded_on_hopper_and_ada() {
    let data = folder("HALFSTEP_SHARED").join("data/tensor_core");
    for (card, file, [m, n, k]) in FP8_CARDS {
        for format in ["e4m3", "e5m2"] {
            let text = std::fs::read_to_string(data.join(format!("{file}_{format}.txt"))).unwrap();
            let records: Vec<_> = text.lines().map(record).collect();
            assert!(records.len() >= 1000);
            // The records lie on the diagonals of the tiles.
            let row_of = |index: usize| index / n * m + index % n;
            let tiles = records.len().div_ceil(n);
            let [mut a, mut b, mut c] = [m * k, n * k, m * n].map(|len| vec![0f32; tiles * len]);
            for (index, [row, column, addend, _]) in records.iter().enumerate() {
                a[row_of(index) * k..][..32].copy_from_slice(row);
                b[index * k..][..32].copy_from_slice(column);
                c[row_of(index) * n + index % n] = addend[0];
            }
            let d = fp8_products(card, &format!("{format}_{format}").to_uppercase(), [&a, &b, &c]);
            for (index, [.., recorded]) in records.iter().enumerate() {
                let got = d[row_of(index) * n + index % n];
                assert_eq!(got.to_bits(), recorded[0].to_bits(), "{file}_{format}:{}", index + 1);
            }
        }
    }
}

/// Small integers keep all sums exact, and 9 is one that only E4M3 holds.
#[test]
#[ignore = "needs NVCC, and the nvidia-cutlass 4.2 wheel installed in $HALFSTEP_CUTLASS"]
fn cute_multiplies_fp8_matrices_of_each_pair_of_formats() {
    let mut random = fastrand::Rng::with_seed(1);
    for (card, _, [m, n, k]) in FP8_CARDS {
        for kernel in ["E4M3_E4M3", "E4M3_E5M2", "E5M2_E4M3", "E5M2_E5M2"] {
            let mut draw = |len, has_nine| {
                let most = if has_nine { 9 } else { 8 };
                Vec::from_iter((0..len).map(|_| f32::from(random.i8(-most..=most))))
            };
            let a = draw(m * k, kernel.starts_with("E4M3"));
            let b = draw(n * k, kernel.ends_with("E4M3"));
            let c = draw(m * n, true);
            for (at, got) in fp8_products(card, kernel, [&a, &b, &c]).into_iter().enumerate() {
                let dot: f32 = (0..k).map(|p| a[at / n * k + p] * b[at % n * k + p]).sum();
                assert_eq!(got, dot + c[at], "element {at} of {kernel} on {card}");
            }
        }
    }
}

/// Runs a program to its successful end, and returns what it printed.
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The kernel uses clusters, multicast, named barriers, `stmatrix`, TMA stores and `griddepcontrol`.
/// Its host code is CUTLASS's too, and calls the simulator through NVIDIA's own header.
#[test]
#[ignore = "needs NVCC, and the nvidia-cutlass 4.2 wheel installed in $HALFSTEP_CUTLASS"]
fn the_cutlass_gemm_multiplies_matrices_in_clusters() {
    let (nvcc, scratch) = (folder("NVCC"), tempfile::tempdir().unwrap());
    let simulator = std::env::current_exe().unwrap().with_file_name("libhalfstep_sim.so");
    let include = folder("HALFSTEP_CUTLASS").join("cutlass_library/source/include");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kernels/cutlass_cluster.cu");
    let program = scratch.path().join("program");
    output_of(
        Command::new(&nvcc)
            .current_dir(&scratch)
            .args(["-std=c++17", "--expt-relaxed-constexpr", "--keep", "-DNDEBUG"])
            .args(["-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL", "-DCUTLASS_ENABLE_GDC_FOR_SM90"])
            .arg("-gencode=arch=compute_90a,code=compute_90a")
            .arg(format!("-I{}", include.display()))
            // NVIDIA's wheels keep the runtime in `lib`, where nvcc does not look.
            .arg(format!("-L{}", nvcc.with_file_name("../lib").display()))
            .arg(format!("-Xlinker={}", simulator.display()))
            .args([&source, Path::new("-o"), &program]),
    );
    // No size is a multiple of the tile's, and each of the clusters takes several tiles.
    let (m, n, k): (u64, u64, u64) = (440, 168, 280);
    let command = |ptx: &Path| {
        let mut command = Command::new(&program);
        command.arg(ptx).args([m, n, k].map(|size| size.to_string()));
        command.env_clear().env("HALFSTEP_SIM_GPU", "h100");
        command
    };
    let ptx = scratch.path().join("cutlass_cluster.ptx");
    for (seed, multiprocessors) in [("0", "2"), ("1", "2"), ("2", "4")] {
        let counts = scratch.path().join(seed);
        let exact = output_of(
            command(&ptx)
                .env("HALFSTEP_SIM_SEED", seed)
                .env("HALFSTEP_SIM_MULTIPROCESSORS", multiprocessors)
                .env("HALFSTEP_SIM_COUNTS", &counts),
        );
        assert_eq!(exact.trim(), (m * n).to_string());
        // A is read for each column of tiles, B for each pair of rows, and C once.
        let elements = m * k * n.div_ceil(64) + n * k * m.div_ceil(2 * 128) + m * n;
        let counts = std::fs::read_to_string(counts).unwrap();
        assert_eq!(common::field(&counts, "tma_bytes_read"), 2 * elements);
    }
    // The kernel needs each of these instructions, and a guard notices when one is taken out.
    let text = std::fs::read_to_string(&ptx).unwrap();
    for (instruction, words) in [
        ("fence.proxy.async", "no proxy fence"),
        ("cp.async.bulk.wait_group", "TMA store may still read"),
        ("griddepcontrol.wait", "before griddepcontrol.wait"),
        ("bar.sync", "race"),
    ] {
        std::fs::write(&ptx, text.replace(instruction, "// ")).unwrap();
        let report = String::from_utf8(command(&ptx).output().unwrap().stderr).unwrap();
        assert!(report.contains(words), "without {instruction}: {report}");
    }
}
