//! Reading a saved state back one record at a time, so that it is never in memory twice.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::kind::{Kind, LAST_KIND};
use crate::budget::{Blob, Budget, Payload};
use crate::error::{Result, error};
use crate::protocol::{Wire, decode};

/// Remembering a shorter payload would cost more than finding its copies saves.
const SHARED_BYTES: usize = 2 << 10;

/// One record, as it was read back.
pub struct Record<'a> {
    pub key: &'a [u8],
    pub fields: &'a [u8],
    pub payload: Vec<u8>,
}

/// A saved state.
pub trait Source {
    /// The highest kind of any record.
    fn last_kind(&self) -> Result<u8>;

    /// Visits the records of one kind, in the order of their keys' bytes. Those of [`Kind::Key`] may come in any.
    fn read(&self, kind: Kind, visit: &mut dyn FnMut(Record<'_>) -> Result<()>) -> Result<()>;
}

/// A saved state, from which each part takes its own.
pub struct Records<'a> {
    source: &'a dyn Source,
    budget: Arc<Budget>,
    /// The long payloads so far, by their samples.
    blobs: RefCell<HashMap<u64, Blob>>,
}

impl<'a> Records<'a> {
    /// Refuses a state that has a kind from a later release.
    pub fn new(source: &'a dyn Source, budget: Arc<Budget>) -> Result<Records<'a>> {
        let kind = source.last_kind()?;
        if kind > LAST_KIND {
            return Err(error!(
                DataLoss,
                "it has a record of the unknown kind {kind}"
            ));
        }
        Ok(Records {
            source,
            budget,
            blobs: RefCell::default(),
        })
    }

    /// Visits the key, fields and payload of each record of one kind, in the order of [`Source::read`].
    pub fn each<K: Wire, F: Wire>(
        &self,
        kind: Kind,
        mut visit: impl FnMut(K, F, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        self.source.read(kind, &mut |record| {
            let read = decode::<K>(record.key).and_then(|key| Ok((key, decode(record.fields)?)));
            let (key, fields) = read.map_err(|cause| {
                error!(
                    DataLoss,
                    "a record of the kind {kind:?} cannot be read: {cause}"
                )
            })?;
            visit(key, fields, record.payload)
        })
    }

    /// All of one kind at once, in the order of their keys. A kind that can fill the store needs [`Records::each`].
    pub fn take<K: Wire + Ord, F: Wire>(&mut self, kind: Kind) -> Result<Vec<(K, F, Vec<u8>)>> {
        let mut taken = Vec::new();
        self.each(kind, |key: K, fields, payload| {
            taken.push((key, fields, payload));
            Ok(())
        })?;
        taken.sort_unstable_by(|(one, ..), (other, ..)| one.cmp(other));
        Ok(taken)
    }

    /// The fields of a kind that has one record, and no key.
    pub fn take_only<F: Wire>(&mut self, kind: Kind) -> Result<F> {
        match self.take::<(), F>(kind)?.pop() {
            Some(((), fields, _)) => Ok(fields),
            None => Err(error!(
                DataLoss,
                "the record of the kind {kind:?} is missing"
            )),
        }
    }

    /// What the restored state is charged to.
    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Charges a payload and its `overhead`, even past a limit that has since been lowered.
    ///
    /// One with no overhead is no entry of the store, but was a reply's or a watch's share of some
    /// value. Each share has a record of its own, so equal ones become one again.
    pub fn blob(&self, bytes: Vec<u8>, overhead: usize) -> Result<Blob> {
        let keep = |bytes| Payload::new(bytes, &self.budget).keep(overhead, u64::MAX);
        if bytes.len() < SHARED_BYTES {
            return keep(bytes);
        }
        let (mut blobs, sample) = (self.blobs.borrow_mut(), sample(&bytes));
        if let Some(same) = blobs.get(&sample)
            && overhead == 0
            && **same == *bytes
        {
            return Ok(same.clone());
        }
        let blob = keep(bytes)?;
        blobs.insert(sample, blob.clone());
        Ok(blob)
    }
}

/// Tells most payloads apart, at a cost that does not grow with their length.
fn sample(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytes.len().hash(&mut hasher);
    for end in bytes
        .rchunks(bytes.len() / 8)
        .map(|part| part.rchunks(64).next())
    {
        end.hash(&mut hasher);
    }
    bytes[..64].hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Empty;

    impl Source for Empty {
        fn last_kind(&self) -> Result<u8> {
            Ok(0)
        }

        fn read(&self, _: Kind, _: &mut dyn FnMut(Record<'_>) -> Result<()>) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn shares_of_a_value_become_one_again_and_entries_stay_apart() {
        let budget = Budget::new(0);
        let records = Records::new(&Empty, budget.clone()).unwrap();
        let blob = |bytes: &Vec<u8>, overhead| records.blob(bytes.clone(), overhead).unwrap();
        let value = vec![7; 10_000];
        let (first, second) = (blob(&value, 100), blob(&value, 100));
        assert!(!first.is(&second) && blob(&value, 0).is(&second));
        assert_eq!(budget.used(), 20_200);

        let mut other = value.clone();
        other[100] = 8;
        assert_eq!(sample(&other), sample(&value));
        assert_eq!(*blob(&other, 0), *other);
    }
}
