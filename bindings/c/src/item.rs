//! Items of queues that are reserved while they are worked on.

use std::ffi::c_char;

use coordination_service::ItemGuard;

use crate::arguments::{output, required, seconds, text};
use crate::boundary::{attempt, contain};
use crate::error::coord_error;
use crate::store::{coord_store, store_of};
use crate::values::coord_bytes;

/// An item that is reserved.
pub struct coord_item {
    guard: ItemGuard,
    value: coord_bytes,
}

impl coord_item {
    fn boxed(guard: ItemGuard) -> Box<coord_item> {
        let value = coord_bytes::new(guard.item());
        Box::new(coord_item { guard, value })
    }
}

/// Waits for the item at the front of a queue, and reserves it. Unless it is finished, it goes to the back of
/// the queue when it is freed or this process dies.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_reserve(
    store: Option<&coord_store>,
    queue: *const c_char,
    timeout: f64,
    item: *mut Option<Box<coord_item>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let item = output(item, "item")?;
        let guard =
            store_of(store)?.reserve(text(queue, "queue")?, seconds(timeout, "timeout")?)?;
        *item = Some(coord_item::boxed(guard));
        Ok(())
    })
}

/// The same, but it sets `item` to NULL if the queue is empty. It waits only for an item whose worker has just died.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_try_reserve(
    store: Option<&coord_store>,
    queue: *const c_char,
    item: *mut Option<Box<coord_item>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let item = output(item, "item")?;
        let guard = store_of(store)?.try_reserve(text(queue, "queue")?)?;
        *item = guard.map(coord_item::boxed);
        Ok(())
    })
}

/// The item's value, which is freed with it.
#[unsafe(no_mangle)]
pub extern "C" fn coord_item_value(item: Option<&coord_item>) -> Option<&coord_bytes> {
    Some(&item?.value)
}

/// Removes an item for good, and frees it whatever the result. After an error, another worker may get it too.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_item_finish(item: Option<Box<coord_item>>) -> Option<Box<coord_error>> {
    attempt(|| required(item, "item")?.guard.finish())
}

/// Gives an item back to its queue, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn coord_item_free(item: Option<Box<coord_item>>) {
    contain(|| drop(item));
}
