//! Thread-local state that holds for the length of a call.

use std::cell::RefCell;
use std::thread::LocalKey;

/// Runs `body` with `slot` set to `value`, and returns its result and what it left in the slot.
/// The earlier value comes back afterwards, even if `body` panics.
pub(crate) fn with<T: 'static, R>(
    slot: &'static LocalKey<RefCell<T>>,
    value: T,
    body: impl FnOnce() -> R,
) -> (R, T) {
    with_field(slot, |whole| whole, value, body)
}

/// Runs `body` with one field of a thread-local struct set to `value`, and restores the field
/// afterwards, as [`with`] does for a whole slot.
pub(crate) fn with_field<S: 'static, T, R>(
    slot: &'static LocalKey<RefCell<S>>,
    field: impl Fn(&mut S) -> &mut T,
    mut value: T,
    body: impl FnOnce() -> R,
) -> (R, T) {
    let mut swap = || slot.with_borrow_mut(|whole| std::mem::swap(field(whole), &mut value));
    swap();
    let restore = OnDrop(swap);
    let result = body();
    drop(restore);
    (result, value)
}

/// Calls a function when it is dropped, which also happens during a panic.
pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
