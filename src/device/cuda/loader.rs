//! Finding NVIDIA's driver.
//!
//! On Linux the driver is `libcuda.so.1`. The name `libcuda.so` is for linking, and often leads to
//! a toolkit's stub, in which every call fails. cudarc asks for that name first, and has no
//! setting for another. So where the two names lead to different files, this module makes the
//! dynamic loader answer `libcuda.so` with the driver, before cudarc's first call.

use std::sync::LazyLock;

use cudarc::driver::sys;

/// Loads the driver's library, or says why it cannot. Without it, cudarc's functions panic.
pub(super) fn load_driver() -> Result<(), String> {
    static LOADED: LazyLock<Result<(), String>> = LazyLock::new(|| {
        #[cfg(target_os = "linux")]
        linux::prefer_versioned_name()?;
        // SAFETY: this only tries to load the library, whose start-up code is sound.
        match unsafe { sys::is_culib_present() } {
            true => Ok(()),
            false => Err("no NVIDIA driver was found (libcuda does not load)".into()),
        }
    });
    LOADED.clone()
}

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::c_void;
    use std::fs::File;
    use std::io::Write;
    use std::mem::ManuallyDrop;
    use std::os::fd::FromRawFd;

    use libloading::Library;

    const VERSIONED: &str = "libcuda.so.1";
    const UNVERSIONED: &str = "libcuda.so";

    pub fn prefer_versioned_name() -> Result<(), String> {
        let Some(driver) = open(VERSIONED).map(ManuallyDrop::new) else { return Ok(()) };
        // The other library is closed again at once, which frees its name.
        let is_shadowed = || open(UNVERSIONED).is_some_and(|other| entry(&other) != entry(&driver));
        if is_shadowed() {
            load_forwarder();
            if is_shadowed() {
                return Err(format!(
                    "a {UNVERSIONED} that is not the driver hides {VERSIONED}; take its folder, \
                     such as a toolkit's stubs, off LD_LIBRARY_PATH"
                ));
            }
        }
        Ok(())
    }

    fn open(name: &str) -> Option<Library> {
        // SAFETY: the library is NVIDIA's or the forwarder, and the start-up code of each is sound.
        unsafe { Library::new(name) }.ok()
    }

    /// The address of `cuInit`, which tells two libraries apart.
    fn entry(library: &Library) -> Option<*const c_void> {
        // SAFETY: the address is only compared.
        unsafe { library.get("cuInit") }.ok().map(|symbol| *symbol)
    }

    /// Loads the [`forwarder`] from a file in memory. Both stay until the process ends.
    fn load_forwarder() {
        // SAFETY: the name ends in a NUL.
        let descriptor = unsafe { libc::memfd_create(c"libcuda".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return;
        }
        // SAFETY: the descriptor is new, and has no other owner.
        let mut file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        if file.write_all(&forwarder()).is_ok() {
            std::mem::forget(open(&format!("/proc/self/fd/{descriptor}")));
        }
    }

    /// A shared library with no code, which calls itself `libcuda.so` and depends on `libcuda.so.1`.
    /// The loader looks for a name among the loaded libraries before it searches any folder, and
    /// looks for a symbol in a library's dependencies too.
    fn forwarder() -> Vec<u8> {
        // The offsets of the file's parts, after its header of 64 bytes.
        const SEGMENTS: u64 = 64;
        const DYNAMIC: u64 = SEGMENTS + 3 * 56;
        const SYMBOLS: u64 = DYNAMIC + 5 * 16;
        const STRINGS: u64 = SYMBOLS + 24;
        // ELF's tags for the entries of the dynamic segment.
        const DT_NEEDED: u64 = 1;
        const DT_STRTAB: u64 = 5;
        const DT_SYMTAB: u64 = 6;
        const DT_SONAME: u64 = 14;

        let strings = format!("{UNVERSIONED}\0{VERSIONED}\0");
        let machine =
            if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };
        // The magic number is followed by "64 bits", "little-endian" and "version 1".
        let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
        file.extend(bytemuck::bytes_of(&[libc::ET_DYN, machine, 1, 0]));
        // These are the entry point, and the offsets of the segment and section tables.
        file.extend(bytemuck::bytes_of(&[0, SEGMENTS, 0]));
        // These are the flags, the sizes of the header and of a segment's entry, and their count.
        file.extend(bytemuck::bytes_of(&[0u16, 0, 64, 56, 3, 0, 0, 0]));
        for (kind, start, size, alignment) in [
            (libc::PT_LOAD, 0, STRINGS + strings.len() as u64, 1 << 16),
            (libc::PT_DYNAMIC, DYNAMIC, SYMBOLS - DYNAMIC, 8),
            // Without this segment, the loader would make the stack executable.
            (libc::PT_GNU_STACK, 0, 0, 16),
        ] {
            file.extend(bytemuck::bytes_of(&[kind, libc::PF_R | libc::PF_W]));
            file.extend(bytemuck::bytes_of(&[start, start, start, size, size, alignment]));
        }
        file.extend(bytemuck::bytes_of(&[
            [DT_SONAME, 0],
            [DT_NEEDED, UNVERSIONED.len() as u64 + 1],
            [DT_STRTAB, STRINGS],
            [DT_SYMTAB, SYMBOLS],
            [0, 0],
        ]));
        // The table of symbols has only its first entry, which is all zeros.
        file.resize(STRINGS as usize, 0);
        file.extend(strings.as_bytes());
        file
    }
}
