//! The key-value store.

use std::ffi::{c_char, c_void};

use coordination_service::{Result, Store};

use crate::agent::{agent_of, coord_agent};
use crate::arguments::{bytes, invalid, output, required, seconds, text, texts};
use crate::boundary::{attempt, contain};
use crate::error::coord_error;
use crate::options::{configure_store, coord_options};
use crate::process::prepare;
use crate::values::{coord_bytes, coord_list};

/// The coordinator's keys and queues. Keys are paths, so "/a//b/" is "a/b". Every call is linearizable,
/// and is applied once across cut connections.
pub struct coord_store {
    inner: Store,
}

impl coord_store {
    fn boxed(inner: Store) -> Box<coord_store> {
        Box::new(coord_store { inner })
    }
}

pub fn store_of(store: Option<&coord_store>) -> Result<&Store> {
    Ok(&required(store, "store")?.inner)
}

/// Gives an agent's store, which stops working when the agent ends.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_store(
    agent: Option<&coord_agent>,
    store: *mut Option<Box<coord_store>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let store = output(store, "store")?;
        *store = Some(coord_store::boxed(agent_of(agent)?.store()));
        Ok(())
    })
}

/// Connects as a client that is no task, to the coordinator that the COORDINATOR_* variables or the
/// launcher name. The cluster's failures do not touch it. `options` may be NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_connect_from_env(
    options: Option<&coord_options>,
    store: *mut Option<Box<coord_store>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let store = output(store, "store")?;
        prepare();
        let builder = configure_store(Store::builder_from_env()?, options);
        *store = Some(coord_store::boxed(builder.connect()?));
        Ok(())
    })
}

/// The same for the coordinator at `address`, such as "host:7470".
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_connect(
    address: *const c_char,
    options: Option<&coord_options>,
    store: *mut Option<Box<coord_store>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let store = output(store, "store")?;
        let builder = configure_store(Store::builder(text(address, "address")?), options);
        prepare();
        *store = Some(coord_store::boxed(builder.connect()?));
        Ok(())
    })
}

/// Gives a store that sees only `directory`, with keys relative to it. The two share their connections.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_scoped(
    store: Option<&coord_store>,
    directory: *const c_char,
    scoped: *mut Option<Box<coord_store>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let scoped = output(scoped, "scoped")?;
        let directory = text(directory, "directory")?;
        *scoped = Some(coord_store::boxed(store_of(store)?.scoped(directory)));
        Ok(())
    })
}

/// Frees a handle to the store. The keys stay.
#[unsafe(no_mangle)]
pub extern "C" fn coord_store_free(store: Option<Box<coord_store>>) {
    contain(|| drop(store));
}

/// Writes a key, present or not.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_set(
    store: Option<&coord_store>,
    key: *const c_char,
    value: *const c_void,
    size: usize,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe { store_of(store)?.set(text(key, "key")?, bytes(value, size, "value")?) })
}

/// Writes a key that is absent. If it is present, the error is COORD_ALREADY_EXISTS.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_insert(
    store: Option<&coord_store>,
    key: *const c_char,
    value: *const c_void,
    size: usize,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe { store_of(store)?.insert(text(key, "key")?, bytes(value, size, "value")?) })
}

/// Waits until the key is present, and gives its value.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_get(
    store: Option<&coord_store>,
    key: *const c_char,
    timeout: f64,
    value: *mut Option<Box<coord_bytes>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let value = output(value, "value")?;
        let found = store_of(store)?.get(text(key, "key")?, seconds(timeout, "timeout")?)?;
        *value = Some(coord_bytes::boxed(found));
        Ok(())
    })
}

/// Gives the value at once, or sets `value` to NULL if the key is absent.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_try_get(
    store: Option<&coord_store>,
    key: *const c_char,
    value: *mut Option<Box<coord_bytes>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let value = output(value, "value")?;
        let found = store_of(store)?.try_get(text(key, "key")?)?;
        *value = found.map(coord_bytes::boxed);
        Ok(())
    })
}

/// Adds to the end of a key's value. An absent key counts as empty.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_append(
    store: Option<&coord_store>,
    key: *const c_char,
    value: *const c_void,
    size: usize,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe { store_of(store)?.append(text(key, "key")?, bytes(value, size, "value")?) })
}

/// Takes the item at the front of a queue, or sets `item` to NULL if it is empty.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_try_pop(
    store: Option<&coord_store>,
    queue: *const c_char,
    item: *mut Option<Box<coord_bytes>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let item = output(item, "item")?;
        let found = store_of(store)?.try_pop(text(queue, "queue")?)?;
        *item = found.map(coord_bytes::boxed);
        Ok(())
    })
}

/// Waits until all the keys are present at once. A timeout names the absent ones.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_wait_for(
    store: Option<&coord_store>,
    keys: *const *const c_char,
    count: usize,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        store_of(store)?.wait_for(texts(keys, count, "keys")?, seconds(timeout, "timeout")?)
    })
}

/// Waits until `count` callers, tasks or not, wait under this name, which can then be used again.
/// A timeout names those who did come.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_barrier(
    store: Option<&coord_store>,
    name: *const c_char,
    count: usize,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        store_of(store)?.barrier(text(name, "name")?, count, seconds(timeout, "timeout")?)
    })
}

/// Gives the keys below `directory`, at any depth, whole and in order. "/" lists all.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_keys(
    store: Option<&coord_store>,
    directory: *const c_char,
    keys: *mut Option<Box<coord_list>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let keys = output(keys, "keys")?;
        let found = store_of(store)?.keys(text(directory, "directory")?)?;
        *keys = Some(coord_list::boxed(found));
        Ok(())
    })
}

/// Gives the keys that coord_store_keys would, and in the same order their values, all as of one moment.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_list(
    store: Option<&coord_store>,
    directory: *const c_char,
    keys: *mut Option<Box<coord_list>>,
    values: *mut Option<Box<coord_list>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        if !keys.is_null() && keys == values {
            output(keys, "keys")?;
            return Err(invalid("values", "is the same place as `keys`"));
        }
        let (keys, values) = (output(keys, "keys"), output(values, "values"));
        let (keys, values) = (keys?, values?);
        let entries = store_of(store)?.list(text(directory, "directory")?)?;
        let (names, contents): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        *keys = Some(coord_list::boxed(names));
        *values = Some(coord_list::boxed(contents));
        Ok(())
    })
}

/// Removes the key, everything below it and any queues there, and gives how many went.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_delete(
    store: Option<&coord_store>,
    key: *const c_char,
    count: *mut u64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let count = output(count, "count")?;
        *count = store_of(store)?.delete(text(key, "key")?)?;
        Ok(())
    })
}

/// Adds to a counter that is kept as decimal text, and gives the sum. An absent key starts at 0.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_increment(
    store: Option<&coord_store>,
    key: *const c_char,
    amount: i64,
    sum: *mut i64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let sum = output(sum, "sum")?;
        *sum = store_of(store)?.increment(text(key, "key")?, amount)?;
        Ok(())
    })
}

/// Writes `value` if the key holds `expected`, and gives whether it did. An `expected` of NULL means that
/// the key must be absent, so pass "" to expect an empty value.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_compare_and_set(
    store: Option<&coord_store>,
    key: *const c_char,
    expected: *const c_void,
    expected_size: usize,
    value: *const c_void,
    size: usize,
    written: *mut bool,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let written = output(written, "written")?;
        let old = bytes(expected, expected_size, "expected")?;
        let old = (!expected.is_null()).then_some(old);
        let new = bytes(value, size, "value")?;
        *written = store_of(store)?.compare_and_set(text(key, "key")?, old, new)?;
        Ok(())
    })
}

/// Adds an item to the back of a queue. A queue and a key of the same name are separate things.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_push(
    store: Option<&coord_store>,
    queue: *const c_char,
    item: *const c_void,
    size: usize,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe { store_of(store)?.push(text(queue, "queue")?, bytes(item, size, "item")?) })
}

/// Waits for the item at the front of a queue, and takes it. A timeout takes nothing.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_pop(
    store: Option<&coord_store>,
    queue: *const c_char,
    timeout: f64,
    item: *mut Option<Box<coord_bytes>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let item = output(item, "item")?;
        let taken = store_of(store)?.pop(text(queue, "queue")?, seconds(timeout, "timeout")?)?;
        *item = Some(coord_bytes::boxed(taken));
        Ok(())
    })
}
