//! Thread-local state that holds for the length of a call.

use std::cell::RefCell;
use std::thread::LocalKey;

/// Runs `body` with `slot` set to `value`, and returns its result and what it left in the slot.
/// The earlier value comes back afterwards, on unwind too.
pub(crate) fn with<T: 'static, R>(
    slot: &'static LocalKey<RefCell<T>>,
    mut value: T,
    body: impl FnOnce() -> R,
) -> (R, T) {
    struct Swap<'a, T: 'static>(&'static LocalKey<RefCell<T>>, &'a mut T);
    impl<T> Drop for Swap<'_, T> {
        fn drop(&mut self) {
            self.0.with_borrow_mut(|held| std::mem::swap(held, self.1));
        }
    }
    slot.with_borrow_mut(|held| std::mem::swap(held, &mut value));
    let restore = Swap(slot, &mut value);
    let result = body();
    drop(restore);
    (result, value)
}
