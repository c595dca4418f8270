//! An error that names the file, in place of Rust's abort, when data does not fit in memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

use anyhow::{Context, Result};
use parking_lot::Mutex;

/// What to say if memory runs out, while a file is being loaded.
static MESSAGE: Mutex<Option<String>> = Mutex::new(None);

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// An allocator cannot unwind, so this ends the process, with the status of bad input.
fn checked(block: *mut u8) -> *mut u8 {
    if block.is_null()
        && let Some(Some(message)) = MESSAGE.try_lock().as_deref()
    {
        _ = std::io::stderr().write_all(message.as_bytes());
        signal_hook::low_level::exit(2);
    }
    block
}

// SAFETY: each method passes its call on to the system's allocator, and returns what that does.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        checked(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        checked(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        checked(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `work`, whose errors then name the file. So does running out of memory.
pub fn loading<R>(name: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let cure = "split it, raise the limit on memory, or give its tokens as a .bin file, which may have any size";
    let message = format!("error: {name}: it does not fit in memory; {cure}\n");
    *MESSAGE.lock() = Some(message);
    let result = work();
    *MESSAGE.lock() = None;
    result.with_context(|| name.to_owned())
}
