//! Memory accounting. A charge lives with the bytes that it pays for, so sharing a value costs it once.

use std::fmt::Debug;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use crate::error::{Error, Result, error};
use crate::text::show_size;

/// What memory is wanted for.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Value,
    /// The next part of a value that has been charged, and is still being received.
    Arriving,
    Bookkeeping,
}

/// Knows how much memory the process really has left, which the rules cannot.
pub trait Guard: Debug + Send + Sync {
    /// Fails if `more` bytes do not fit beside those that are `charged`.
    fn admit(&self, more: u64, charged: u64, purpose: Purpose) -> Result<()>;
    /// The error for an allocation that has failed.
    fn ran_out(&self, wanted: u64, charged: u64) -> Error;
}

#[derive(Debug)]
pub struct Budget {
    used: AtomicU64,
    limit: u64,
    guard: OnceLock<Box<dyn Guard>>,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Budget> {
        Arc::new(Budget {
            used: AtomicU64::new(0),
            limit,
            guard: OnceLock::new(),
        })
    }

    /// From now on, a charge must also pass this guard.
    pub fn set_guard(&self, guard: Box<dyn Guard>) {
        self.guard.get_or_init(|| guard);
    }

    /// Asks the guard, and charges nothing.
    pub fn admit(&self, more: u64, purpose: Purpose) -> Result<()> {
        match self.guard.get() {
            Some(guard) => guard.admit(more, self.used(), purpose),
            None => Ok(()),
        }
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// An empty charge, to be raised.
    pub fn open(self: &Arc<Self>) -> Charge {
        Charge {
            budget: self.clone(),
            bytes: 0,
        }
    }

    /// Charges bookkeeping, which may run past the limit so that a full store stops no barrier.
    pub fn overdraw(self: &Arc<Self>, bytes: usize) -> Result<Charge> {
        let mut charge = self.open();
        charge.overdraw_to(bytes)?;
        Ok(charge)
    }

    /// The error for an allocation that has failed.
    pub fn ran_out(&self, wanted: usize) -> Error {
        match self.guard.get() {
            Some(guard) => guard.ran_out(wanted as u64, self.used()),
            None => error!(
                ResourceExhausted,
                "the coordinator's memory has run out: the system refused {wanted} more bytes"
            ),
        }
    }

    fn exhausted(&self, wanted: usize) -> Error {
        let (used, limit) = (show_size(self.used()), show_size(self.limit));
        error!(
            ResourceExhausted,
            "the store is full: {used} is in use, and {wanted} more bytes would pass the limit of {limit} \
             (store_bytes, --max-store)"
        )
    }
}

/// Bytes counted against a budget until this is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Charge {
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Grows to `bytes`, if the total then stays within the limit plus `credit`.
    pub fn raise_to(&mut self, bytes: usize, credit: u64) -> Result<()> {
        self.raise_for(Purpose::Value, bytes, credit)
    }

    fn raise_for(&mut self, purpose: Purpose, bytes: usize, credit: u64) -> Result<()> {
        let more = (bytes as u64).saturating_sub(self.bytes);
        let ceiling = self.budget.limit.saturating_add(credit);
        // Unlimited credit is for bytes that are there already, and must not be refused.
        if more > 0 && credit != u64::MAX && self.budget.used() + more <= ceiling {
            self.budget.admit(more, purpose)?;
        }
        let grow = |used: u64| Some(used + more).filter(|total| more == 0 || *total <= ceiling);
        self.budget
            .used
            .fetch_update(Relaxed, Relaxed, grow)
            .map_err(|_| self.budget.exhausted(bytes))?;
        self.bytes += more;
        Ok(())
    }

    /// Grows to `bytes` as bookkeeping, which may run past the limit.
    pub fn overdraw_to(&mut self, bytes: usize) -> Result<()> {
        self.raise_for(
            Purpose::Bookkeeping,
            bytes,
            self.budget.limit / 8 + (4 << 20),
        )
    }

    /// Shrinks to `bytes`, if it is more.
    pub fn lower_to(&mut self, bytes: usize) {
        let less = self.bytes.saturating_sub(bytes as u64);
        self.budget.used.fetch_sub(less, Relaxed);
        self.bytes -= less;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}

/// Bytes that have been received, and are charged in full only if they are kept.
#[derive(Debug)]
pub struct Payload {
    pub bytes: Vec<u8>,
    pub charge: Charge,
}

impl Payload {
    pub fn new(bytes: Vec<u8>, budget: &Arc<Budget>) -> Payload {
        Payload {
            bytes,
            charge: budget.open(),
        }
    }

    /// A copy that is not yet charged. It fails, and does not abort, if memory has run out.
    pub fn copy(bytes: &[u8], budget: &Arc<Budget>) -> Result<Payload> {
        budget.admit(bytes.len() as u64, Purpose::Arriving)?;
        let mut copy = Vec::new();
        copy.try_reserve_exact(bytes.len())
            .map_err(|_| budget.ran_out(bytes.len()))?;
        copy.extend_from_slice(bytes);
        Ok(Payload::new(copy, budget))
    }

    /// Removes the first bytes, and gives their memory back.
    pub fn drop_front(&mut self, count: usize) {
        self.bytes.drain(..count);
        self.bytes.shrink_to_fit();
        self.charge.lower_to(self.bytes.len());
    }

    /// Makes room for `capacity` bytes, and charges them and `overhead`.
    fn reserve(&mut self, capacity: usize, overhead: usize) -> Result<()> {
        let before = self.charge.bytes as usize;
        self.charge.raise_to(capacity + overhead, 0)?;
        if self
            .bytes
            .try_reserve_exact(capacity - self.bytes.len())
            .is_err()
        {
            self.charge.lower_to(before);
            return Err(self.charge.budget.ran_out(capacity));
        }
        Ok(())
    }

    /// Charges the bytes and `overhead`. `credit` is what keeping them is about to free.
    pub fn keep(mut self, overhead: usize, credit: u64) -> Result<Blob> {
        self.charge.raise_to(self.bytes.len() + overhead, credit)?;
        Ok(Blob(Arc::new(self)))
    }

    /// Shares bytes that are small, or that replace others which were charged.
    pub fn keep_anyway(mut self) -> Blob {
        let _ = self.charge.raise_to(self.bytes.len(), u64::MAX);
        Blob(Arc::new(self))
    }
}

/// Shared, charged, immutable bytes.
#[derive(Clone, Debug)]
pub struct Blob(Arc<Payload>);

impl Blob {
    pub fn charged(&self) -> u64 {
        self.0.charge.bytes
    }

    /// Whether the two share their bytes.
    pub fn is(&self, other: &Blob) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn downgrade(&self) -> WeakBlob {
        WeakBlob(Arc::downgrade(&self.0))
    }

    /// Appends bytes. Only while a reply or a watcher shares the value does that take a copy, and
    /// then both are charged. `overhead` is as for [`Payload::keep`].
    pub fn extend(&mut self, suffix: &[u8], overhead: usize) -> Result<()> {
        let length = self.len() + suffix.len();
        if suffix.is_empty() {
            return Ok(());
        }
        let Some(own) = Arc::get_mut(&mut self.0) else {
            let mut copy = Payload::new(Vec::new(), &self.0.charge.budget);
            copy.reserve(length, overhead)?;
            copy.bytes.extend_from_slice(self);
            copy.bytes.extend_from_slice(suffix);
            *self = Blob(Arc::new(copy));
            return Ok(());
        };
        // Spare room in proportion to the value keeps the cost of many appends linear.
        let is_charged = own.charge.bytes >= (length + overhead) as u64;
        let has_room = is_charged && length <= own.bytes.capacity();
        if !has_room && own.reserve(length + length / 16, overhead).is_err() {
            own.reserve(length, overhead)?;
        }
        own.bytes.extend_from_slice(suffix);
        Ok(())
    }
}

/// Recognises a value without keeping it. While there is one, the value is never changed in place.
#[derive(Default)]
pub struct WeakBlob(Weak<Payload>);

impl WeakBlob {
    pub fn is(&self, value: &Blob) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&value.0)
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_dropped_are_no_longer_charged() {
        let budget = Budget::new(1000);
        let mut payload = Payload::new(vec![0; 100], &budget);
        payload.charge.raise_to(100, 0).unwrap();
        payload.drop_front(30);
        assert_eq!(budget.used(), 70);
    }

    #[test]
    fn an_append_takes_a_sixteenth_as_spare_room_if_that_fits() {
        for (limit, charged) in [(2000, 1700), (1699, 1600)] {
            let budget = Budget::new(limit);
            let mut value = Payload::new(vec![0; 1599], &budget).keep(0, 0).unwrap();
            value.extend(b"x", 0).unwrap();
            assert_eq!((value.len(), budget.used()), (1600, charged));
        }
    }
}
