//! The writes of one commit. There may be one for every key, so they are packed, and share their payloads.

use super::kind::Kind;
use crate::budget::Blob;
use crate::protocol::Wire;

/// A page is small, so that it fits into the gaps that deleted keys have left.
const PAGE_WRITES: usize = 256;
const PAGE_BYTES: usize = 16 << 10;

/// Replaces one record, or without fields deletes it.
#[cfg_attr(not(feature = "state-dir"), allow(dead_code))]
pub struct Write<'a> {
    pub kind: Kind,
    pub key: &'a [u8],
    pub fields: Option<&'a [u8]>,
    pub payload: &'a [Blob],
}

/// How much of its page a write takes.
struct Lengths {
    kind: Kind,
    key: u32,
    fields: Option<u32>,
    parts: u32,
}

#[derive(Default)]
struct Page {
    lengths: Vec<Lengths>,
    /// Each write's key, and then its fields.
    bytes: Vec<u8>,
    parts: Vec<Blob>,
}

impl Page {
    fn is_full(&self) -> bool {
        self.lengths.len() >= PAGE_WRITES || self.bytes.len() >= PAGE_BYTES
    }

    /// Returns the length of the value's encoding.
    fn put(&mut self, value: &impl Wire) -> u32 {
        let start = self.bytes.len();
        value.put(&mut self.bytes);
        (self.bytes.len() - start) as u32
    }

    fn iter(&self) -> impl Iterator<Item = Write<'_>> {
        let (mut bytes, mut parts) = (&self.bytes[..], &self.parts[..]);
        self.lengths.iter().map(move |lengths| Write {
            kind: lengths.kind,
            key: take_front(&mut bytes, lengths.key),
            fields: lengths.fields.map(|length| take_front(&mut bytes, length)),
            payload: take_front(&mut parts, lengths.parts),
        })
    }
}

fn take_front<'a, T>(all: &mut &'a [T], count: u32) -> &'a [T] {
    let (front, rest) = all.split_at(count as usize);
    *all = rest;
    front
}

/// Writes, in the order in which they must be made.
#[derive(Default)]
pub struct Writes {
    full: Vec<Page>,
    last: Page,
}

impl Writes {
    /// Replaces a record that has no payload, or with `None` deletes one.
    pub fn set(&mut self, kind: Kind, key: &impl Wire, fields: Option<impl Wire>) {
        self.set_with(kind, key, fields.map(|fields| (fields, Vec::new())));
    }

    /// The same with a payload, which is the concatenation of its parts.
    pub fn set_with(&mut self, kind: Kind, key: &impl Wire, value: Option<(impl Wire, Vec<Blob>)>) {
        if self.last.is_full() {
            self.last.bytes.shrink_to_fit();
            self.full.push(std::mem::take(&mut self.last));
        }
        let (fields, parts) = value.unzip();
        let (page, parts) = (&mut self.last, parts.unwrap_or_default());
        let lengths = Lengths {
            kind,
            key: page.put(key),
            fields: fields.map(|fields| page.put(&fields)),
            parts: parts.len() as u32,
        };
        page.lengths.push(lengths);
        page.parts.extend(parts);
    }

    /// Keeps only the chosen writes. It copies them, so it is for a few.
    pub fn retain(&mut self, mut is_chosen: impl FnMut(&Write<'_>) -> bool) {
        let mut kept = Page::default();
        for write in self.iter().filter(|write| is_chosen(write)) {
            kept.lengths.push(Lengths {
                kind: write.kind,
                key: write.key.len() as u32,
                fields: write.fields.map(|fields| fields.len() as u32),
                parts: write.payload.len() as u32,
            });
            kept.bytes.extend(write.key);
            kept.bytes.extend(write.fields.unwrap_or_default());
            kept.parts.extend_from_slice(write.payload);
        }
        (self.full, self.last) = (Vec::new(), kept);
    }

    /// Each of them, in order.
    pub fn iter(&self) -> impl Iterator<Item = Write<'_>> {
        self.full.iter().chain([&self.last]).flat_map(Page::iter)
    }
}
