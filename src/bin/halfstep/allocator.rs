//! Replaces Rust's abort with an error that names the file, when data does not fit in memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

use parking_lot::Mutex;

/// The message to print if memory runs out. It is set only while a file is being loaded.
static MESSAGE: Mutex<Option<String>> = Mutex::new(None);

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Ends the process with the status of bad input if an allocation failed while a file was being
/// loaded. An allocator cannot unwind, so it cannot return an error.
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

/// Names the file to blame if memory runs out from now on.
pub fn blame(file: Option<&str>) {
    let cure = "split it, raise the limit on memory, or give its tokens as a .bin file, which may have any size";
    let message = file.map(|name| format!("error: {name}: it does not fit in memory; {cure}\n"));
    *MESSAGE.lock() = message;
}
