//! Frames: two lengths, the fields, and a payload that goes to and from its owner without a copy.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use byteorder::{BigEndian, ByteOrder};

use super::codec::{Wire, decode};

const HEADER: usize = 8;
/// Enough for most frames in one read, and small because every connection has one.
const READ_AHEAD: usize = 384;
/// A buffer starts at this size at most, and grows only in proportion to the bytes that have arrived.
const FIRST_CAPACITY: usize = 64 << 10;
const GROWTH: usize = 8;
const SKIP_STEP: usize = 16 << 10;
/// Zeroed just ahead of each read, so that it is still in the cache.
const READ_STEP: usize = 256 << 10;
/// A body's memory is taken only as it is filled, so the caller is asked again after this many bytes.
pub const CHECK_STEP: usize = 1 << 20;

/// The header and fields of a frame whose payload has `payload` bytes.
pub fn frame_head(message: &impl Wire, payload: usize) -> Vec<u8> {
    let mut head = Vec::with_capacity(96);
    append_frame(&mut head, message, payload);
    head
}

/// Adds the same to a buffer.
pub fn append_frame(buffer: &mut Vec<u8>, message: &impl Wire, payload: usize) {
    let start = buffer.len();
    buffer.resize(start + HEADER, 0);
    message.put(buffer);
    let head = &mut buffer[start..];
    let fields = head.len() - HEADER;
    BigEndian::write_u32(&mut head[..4], (4 + fields + payload) as u32);
    BigEndian::write_u32(&mut head[4..HEADER], fields as u32);
}

/// A whole frame without a payload.
pub fn small_frame(message: &impl Wire) -> Vec<u8> {
    frame_head(message, 0)
}

/// How many keys the fields of a call list, found without decoding them.
pub fn listed_keys(fields: &[u8]) -> usize {
    // The sequence number, the tag of a request that begins with its keys, and the length of its list.
    match fields.get(8..13) {
        Some([0x27 | 0x28 | 0x2d | 0x39, count @ ..]) => {
            (BigEndian::read_u32(count) as usize).min(fields.len() / 4)
        }
        _ => 0,
    }
}

/// Writes a head and its payload's parts, in one system call where they fit.
pub fn write_frame<'a>(
    sink: &mut impl Write,
    head: &'a [u8],
    payload: impl IntoIterator<Item = &'a [u8]>,
) -> io::Result<()> {
    let mut payload = payload
        .into_iter()
        .filter(|part| !part.is_empty())
        .peekable();
    if payload.peek().is_none() {
        return sink.write_all(head);
    }
    let mut parts: Vec<_> = [head]
        .into_iter()
        .chain(payload)
        .map(IoSlice::new)
        .collect();
    let mut rest = parts.as_mut_slice();
    while !rest.is_empty() {
        // The kernel takes at most 1,024 parts in a call.
        match sink.write_vectored(&rest[..rest.len().min(1024)])? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut rest, written),
        }
    }
    Ok(())
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message)
}

/// Reads frames in steps, so that the caller can judge each length before any memory is spent on it.
pub struct FrameReader {
    buffer: [u8; READ_AHEAD],
    /// The unread bytes lie between this and `end`.
    start: usize,
    end: usize,
}

impl Default for FrameReader {
    fn default() -> FrameReader {
        FrameReader {
            buffer: [0; READ_AHEAD],
            start: 0,
            end: 0,
        }
    }
}

impl FrameReader {
    /// The bytes that have been read but not yet used.
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Waits for the first bytes of a frame, whatever signals arrive.
    pub fn await_frame(&mut self, source: &mut impl Read) -> io::Result<()> {
        while self.start == self.end {
            match read_some(source, &mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                count => {
                    self.end = count?;
                    self.start = 0;
                }
            }
        }
        Ok(())
    }

    /// The lengths of the next frame's fields and payload.
    pub fn header(&mut self, source: &mut impl Read, limit: usize) -> io::Result<(usize, usize)> {
        // The first length is judged alone, since a peer that speaks something else may send no more.
        self.fill_to(source, 4)?;
        let total = BigEndian::read_u32(self.unread()) as usize;
        if !(5..=limit).contains(&total) {
            return Err(invalid(format!(
                "a frame of {total} bytes, where 5 to {limit} are allowed"
            )));
        }
        self.fill_to(source, HEADER)?;
        let fields = BigEndian::read_u32(&self.unread()[4..]) as usize;
        let Some(payload) = (total - 4).checked_sub(fields) else {
            return Err(invalid("a frame is shorter than its fields".into()));
        };
        self.start += HEADER;
        Ok((fields, payload))
    }

    /// Reads ahead until at least `count` bytes are unread.
    fn fill_to(&mut self, source: &mut impl Read, count: usize) -> io::Result<()> {
        while self.end - self.start < count {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
            self.end += read_some(source, &mut self.buffer[self.end..])?;
        }
        Ok(())
    }

    fn take_unread(&mut self, most: usize) -> &[u8] {
        let count = most.min(self.end - self.start);
        self.start += count;
        &self.buffer[self.start - count..self.start]
    }

    /// Reads `length` bytes. `may_grow` is given the capacity before each large allocation, and again
    /// as that fills. If it refuses, or memory runs out, the rest is skipped and the result is `None`.
    pub fn body(
        &mut self,
        source: &mut impl Read,
        length: usize,
        mut may_grow: impl FnMut(usize) -> bool,
    ) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(length.min(FIRST_CAPACITY)).is_err() {
            return self.skip(source, length).map(|()| None);
        }
        bytes.extend_from_slice(self.take_unread(length));
        let mut filled = bytes.len();
        let mut next_check = CHECK_STEP;
        while filled < length {
            if filled == bytes.capacity() || filled >= next_check {
                next_check = filled + CHECK_STEP;
                let mut capacity = bytes.capacity();
                if filled == capacity {
                    capacity = length.min(filled.saturating_mul(GROWTH));
                }
                if !may_grow(capacity) || bytes.try_reserve_exact(capacity - bytes.len()).is_err() {
                    drop(bytes);
                    return self.skip(source, length - filled).map(|()| None);
                }
            }
            bytes.resize(length.min(bytes.capacity()).min(filled + READ_STEP), 0);
            filled += read_some(source, &mut bytes[filled..])?;
        }
        Ok(Some(bytes))
    }

    /// Reads `length` bytes, with no budget but the memory that there is.
    pub fn whole_body(&mut self, source: &mut impl Read, length: usize) -> io::Result<Vec<u8>> {
        self.body(source, length, |_| true)?
            .ok_or_else(|| ErrorKind::OutOfMemory.into())
    }

    /// Decodes the next `length` bytes, in place if they have been read ahead. The outer error is the source's.
    pub fn decode<T: Wire>(
        &mut self,
        source: &mut impl Read,
        length: usize,
        may_grow: impl FnMut(usize) -> bool,
    ) -> io::Result<crate::error::Result<T>> {
        if length <= self.unread().len() {
            return Ok(decode(self.take_unread(length)));
        }
        match self.body(source, length, may_grow)? {
            Some(bytes) => Ok(decode(&bytes)),
            None => Err(ErrorKind::OutOfMemory.into()),
        }
    }

    /// Discards `length` bytes. It is not inlined, so that only its callers touch that much stack.
    #[inline(never)]
    pub fn skip(&mut self, source: &mut impl Read, length: usize) -> io::Result<()> {
        let mut left = length - self.take_unread(length).len();
        // On the stack, since this may be called because memory has run out.
        let mut scratch = [0; SKIP_STEP];
        while left > 0 {
            left -= read_some(source, &mut scratch[..left.min(SKIP_STEP)])?;
        }
        Ok(())
    }

    /// The fields of a frame that has no payload.
    pub fn fields(&mut self, source: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
        match self.header(source, limit)? {
            (fields, 0) => self.whole_body(source, fields),
            _ => Err(invalid("a frame has a payload where none belongs".into())),
        }
    }

    /// The message of a frame that has no payload.
    pub fn message<T: Wire>(&mut self, source: &mut impl Read, limit: usize) -> io::Result<T> {
        decode(&self.fields(source, limit)?).map_err(|error| invalid(error.message().to_owned()))
    }
}

fn read_some(source: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    match source.read(buffer)? {
        0 => Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "the connection was closed",
        )),
        count => Ok(count),
    }
}
