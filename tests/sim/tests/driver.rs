//! The C interface, reached through cudarc as the product reaches it.

mod common;

use std::thread;

use common::{pinned, simulated};
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

#[test]
fn the_environment_chooses_the_card() {
    let settings = [
        ("HALFSTEP_SIM_GPU", "rtx4090"),
        ("HALFSTEP_SIM_DRIVER", "12020"),
        ("HALFSTEP_SIM_MEMORY", "4096"),
        ("HALFSTEP_SIM_MULTIPROCESSORS", "true"),
    ];
    simulated(&settings, || {
        let context = cudarc::driver::CudaContext::new(0).unwrap();
        assert_eq!(context.name().unwrap(), "NVIDIA GeForce RTX 4090 (simulated)");
        assert_eq!(context.compute_capability().unwrap(), (8, 9));
        let opt_in = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        assert_eq!(context.attribute(opt_in), Ok(99 << 10));
        let multiprocessors = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        assert_eq!(context.attribute(multiprocessors), Ok(128));
        assert_eq!(result::mem_get_info(), Ok((4096, 4096)));
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().unwrap();
        assert_eq!(version, 12020);

        let elsewhere = thread::spawn(result::mem_get_info).join().unwrap();
        assert_eq!(elsewhere.unwrap_err().0, CUresult::CUDA_ERROR_INVALID_CONTEXT);
    });
}

#[test]
fn a_mistyped_setting_fails_initialization() {
    let stderr = simulated(&[("HALFSTEP_SIM_GPU", "a1000")], || assert!(result::init().is_err()));
    assert!(stderr.is_none_or(|text| text.contains("no GPU `a1000`")));
}

#[test]
fn a_kernel_runs_and_its_fault_is_reported_once_and_sticks() {
    let stderr = simulated(&[], || {
        let context = cudarc::driver::CudaContext::new(0).unwrap();
        let source = common::ptx(
            ".reg .b32 t, x; .reg .b64 at; mov.u32 t, %tid.x; mad.wide.u32 at, t, 4, %array;
            ld.global.u32 x, [at]; add.u32 x, x, t; st.global.u32 [at], x;",
        ) + "\0";
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        let mut values = [10u32; 4];
        // SAFETY: the source ends in a zero, the copies fit, and the kernel takes one pointer.
        let error = unsafe {
            let module = result::module::load_data(source.as_ptr().cast()).unwrap();
            let function = result::module::get_function(module, c"test".into()).unwrap();
            let address = result::malloc_sync(16).unwrap();
            let launch = |threads| {
                let arguments = &mut [(&raw const address).cast_mut().cast()];
                result::launch_kernel(function, (1, 1, 1), (threads, 1, 1), 0, stream, arguments)
            };
            let pageable = result::memcpy_htod_async(address, &values, stream);
            assert_eq!(pageable.unwrap_err().0, CUresult::CUDA_ERROR_NOT_SUPPORTED);
            result::memcpy_htod_async(address, pinned(&values), stream).unwrap();
            result::memset_d8_async(address, 0, 4, stream).unwrap();
            launch(4).unwrap();
            result::memcpy_dtoh_async(&mut values, address, stream).unwrap();
            launch(5).unwrap();
            result::stream::synchronize(stream).unwrap_err()
        };
        assert_eq!(values, [0, 11, 12, 13]);
        assert_eq!(error.error_name(), Ok(c"CUDA_ERROR_ILLEGAL_ADDRESS"));
        assert_eq!(context.synchronize(), Err(error));
    });
    assert!(stderr.is_none_or(|text| text.matches("thread [4, 0, 0]").count() == 1));
}

#[test]
fn a_graph_keeps_its_arguments_and_events_time_its_replay() {
    simulated(&[], || {
        let context = cudarc::driver::CudaContext::new(0).unwrap();
        let l2 = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE;
        assert_eq!(context.attribute(l2), Ok(40 << 20));
        let source = common::ptx("red.global.add.u32 [%array], 1;") + "\0";
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        let [start, end] =
            [(); 2].map(|()| result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).unwrap());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let mut values = [10u32; 2];
        // SAFETY: the source ends in a zero, the copies fit, the kernel takes one pointer, and no
        // handle is used after it is destroyed.
        unsafe {
            let module = result::module::load_data(source.as_ptr().cast()).unwrap();
            let function = result::module::get_function(module, c"test".into()).unwrap();
            let address = result::malloc_sync(8).unwrap();
            result::memcpy_htod_async(address, pinned(&values), stream).unwrap();

            result::stream::begin_capture(stream, mode).unwrap();
            let mut argument = address;
            let arguments = &mut [(&raw mut argument).cast()];
            result::launch_kernel(function, (1, 1, 1), (1, 1, 1), 0, stream, arguments).unwrap();
            (&raw mut argument).write_volatile(0);
            result::memcpy_dtod_async(address + 4, address, 4, stream).unwrap();
            let graph = result::stream::end_capture(stream).unwrap();
            let mut executable = std::ptr::null_mut();
            let refusal = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 2);
            assert_eq!(refusal, CUresult::CUDA_ERROR_INVALID_VALUE);
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
            result::graph::destroy(graph).unwrap();

            result::event::record(start, stream).unwrap();
            (0..3).for_each(|_| result::graph::launch(executable, stream).unwrap());
            result::event::record(end, stream).unwrap();
            let early = result::event::elapsed(start, end).unwrap_err();
            assert_eq!(early.0, CUresult::CUDA_ERROR_NOT_READY);
            result::event::synchronize(end).unwrap();
            assert!(result::event::elapsed(start, end).unwrap() > 0.0);
            result::event::destroy(start).unwrap();
            result::graph::exec_destroy(executable).unwrap();
            result::memcpy_dtoh_async(&mut values, address, stream).unwrap();
        }
        assert_eq!(values, [13, 13]);
    });
}

#[test]
fn a_captured_launch_keeps_its_cluster_and_its_early_start() {
    let settings = [("HALFSTEP_SIM_GPU", "h100"), ("HALFSTEP_SIM_MULTIPROCESSORS", "true")];
    simulated(&settings, || {
        use sys::CUlaunchAttributeID::*;
        let _context = cudarc::driver::CudaContext::new(0).unwrap();
        let source = common::ptx("red.global.add.u32 [%array], %cluster_ctarank;") + "\0";
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: zeros are valid in these C types, the source ends in a zero, the copies fit, and the
        // kernel takes one pointer.
        unsafe {
            let module = result::module::load_data(source.as_ptr().cast()).unwrap();
            let function = result::module::get_function(module, c"test".into()).unwrap();
            let address = result::malloc_sync(4).unwrap();
            let mut attributes: [sys::CUlaunchAttribute; 2] = std::mem::zeroed();
            attributes[0].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            let size = &mut attributes[0].value.clusterDim;
            (size.x, size.y, size.z) = (4, 1, 1);
            attributes[1].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[1].value.programmaticStreamSerializationAllowed = 1;
            let mut config: sys::CUlaunchConfig = std::mem::zeroed();
            (config.gridDimX, config.gridDimY, config.gridDimZ) = (8, 1, 1);
            (config.blockDimX, config.blockDimY, config.blockDimZ) = (1024, 1, 1);
            (config.hStream, config.attrs, config.numAttrs) = (stream, attributes.as_mut_ptr(), 1);
            let mut clusters = 0;
            sys::cuOccupancyMaxActiveClusters(&mut clusters, function, &config).result().unwrap();
            assert_eq!(clusters, 132 * 2 / 4);

            let replay = |config: &sys::CUlaunchConfig| {
                let (mut executable, mut sum) = (std::ptr::null_mut(), [0u32]);
                result::stream::begin_capture(stream, mode)?;
                result::memset_d8_async(address, 0, 4, stream)?;
                let arguments = &mut [(&raw const address).cast_mut().cast()];
                sys::cuLaunchKernelEx(
                    config,
                    function,
                    arguments.as_mut_ptr(),
                    std::ptr::null_mut(),
                )
                .result()?;
                let graph = result::stream::end_capture(stream)?;
                sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
                result::graph::launch(executable, stream)?;
                result::memcpy_dtoh_async(&mut sum, address, stream).map(|()| sum[0])
            };
            assert_eq!(replay(&config), Ok(2 * 1024 * (1 + 2 + 3)));
            // The kernel has no `griddepcontrol.wait`.
            config.numAttrs = 2;
            assert_eq!(replay(&config).unwrap_err().0, CUresult::CUDA_ERROR_LAUNCH_FAILED);
        }
    });
}

#[test]
fn in_exclusive_mode_a_card_has_one_context_at_a_time() {
    let lock = tempfile::NamedTempFile::new().unwrap();
    simulated(&[("HALFSTEP_SIM_EXCLUSIVE", lock.path().to_str().unwrap())], || {
        // This handle stands for another process, since locks belong to handles.
        let other = std::fs::File::open(std::env::var("HALFSTEP_SIM_EXCLUSIVE").unwrap()).unwrap();
        let open = || cudarc::driver::CudaContext::new(0);
        let contexts = [open().unwrap(), open().unwrap()];
        assert!(other.try_lock().is_err());
        drop(contexts);
        other.try_lock().unwrap();
        assert_eq!(open().unwrap_err().0, CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE);
        other.unlock().unwrap();
        open().unwrap();
    });
}
