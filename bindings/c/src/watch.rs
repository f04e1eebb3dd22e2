//! Watches and their events.

use std::ffi::c_char;
use std::time::{Duration, Instant};

use coordination_service::crossbeam_channel::RecvTimeoutError;
use coordination_service::{Code, Error, Result, Watch, WatchEvent};

use crate::arguments::{output, required, seconds, text};
use crate::boundary::{attempt, contain};
use crate::cancel::is_cancelled;
use crate::error::coord_error;
use crate::store::{coord_store, store_of};
use crate::values::coord_bytes;

/// How often a wait for an event looks at its thread's cancel.
const STEP: Duration = Duration::from_millis(20);

/// What was present, and then every change in order, with no gap or repeat.
pub struct coord_watch {
    inner: Watch,
}

/// One change to a watched key.
pub struct coord_event {
    key: coord_bytes,
    value: Option<coord_bytes>,
}

impl coord_event {
    fn boxed(event: WatchEvent) -> Result<Box<coord_event>> {
        let (key, value) = match event {
            WatchEvent::Set { key, value } => (key, Some(coord_bytes::new(value))),
            WatchEvent::Deleted { key } => (key, None),
            _ => return Err(Error::new(Code::Unimplemented, "an unknown kind of event")),
        };
        let key = coord_bytes::new(key);
        Ok(Box::new(coord_event { key, value }))
    }
}

impl coord_watch {
    fn next(&self, timeout: Duration) -> Result<WatchEvent> {
        let began = Instant::now();
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let (code, message) = match self.inner.events().recv_timeout(left.min(STEP)) {
                Ok(event) => return event,
                Err(RecvTimeoutError::Disconnected) => {
                    (Code::FailedPrecondition, "the watch has ended")
                }
                Err(_) if is_cancelled() => (Code::Cancelled, "the wait was interrupted"),
                Err(_) if left <= STEP => (Code::DeadlineExceeded, "no change came in time"),
                Err(_) => continue,
            };
            return Err(Error::new(code, message));
        }
    }
}

/// Watches a key and everything below it. "/" watches all. It takes one of the calls in flight.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_store_watch(
    store: Option<&coord_store>,
    key: *const c_char,
    watch: *mut Option<Box<coord_watch>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let watch = output(watch, "watch")?;
        let inner = store_of(store)?.watch(text(key, "key")?)?;
        *watch = Some(Box::new(coord_watch { inner }));
        Ok(())
    })
}

/// Waits for the next event. The watch goes on after this call's own timeout or cancel. Any other error ends it,
/// and later calls give COORD_FAILED_PRECONDITION.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_watch_next(
    watch: Option<&coord_watch>,
    timeout: f64,
    event: *mut Option<Box<coord_event>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let event = output(event, "event")?;
        let next = required(watch, "watch")?.next(seconds(timeout, "timeout")?)?;
        *event = Some(coord_event::boxed(next)?);
        Ok(())
    })
}

/// Stops a watch, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn coord_watch_free(watch: Option<Box<coord_watch>>) {
    contain(|| drop(watch));
}

/// The whole key.
#[unsafe(no_mangle)]
pub extern "C" fn coord_event_key(event: Option<&coord_event>) -> Option<&coord_bytes> {
    Some(&event?.key)
}

/// The key's value, or NULL if the key was deleted.
#[unsafe(no_mangle)]
pub extern "C" fn coord_event_value(event: Option<&coord_event>) -> Option<&coord_bytes> {
    event?.value.as_ref()
}

/// Frees an event, with its key and its value.
#[unsafe(no_mangle)]
pub extern "C" fn coord_event_free(event: Option<Box<coord_event>>) {
    drop(event);
}
