//! TCPStore's requests and replies. Numbers are 8 bytes in the host's order, and nothing is framed.

use std::io::{self, Read};

use byteorder::{NativeEndian, ReadBytesExt};

const MAGIC: u32 = 0x3C85_F7CE;
const KEY_BYTES: u64 = 1 << 20;
/// As many as TCPStore takes.
const MOST_KEYS: u64 = 1 << 17;
const REQUEST_BYTES: u64 = 512 << 20;

/// The replies to a wait.
pub const STOP_WAITING: u8 = 0;
pub const WAIT_CANCELLED: u8 = 1;

pub type Bytes = Vec<u8>;

#[derive(Debug)]
pub enum Call {
    Validate,
    Set(Bytes, Bytes),
    CompareSet {
        key: Bytes,
        expected: Bytes,
        desired: Bytes,
    },
    /// Of one key or of several.
    Get(Vec<Bytes>),
    Add(Bytes, i64),
    Check(Vec<Bytes>),
    Wait(Vec<Bytes>),
    Count,
    Delete(Bytes),
    Append(Bytes, Bytes),
    SetMany(Vec<(Bytes, Bytes)>),
    Cancel,
    Ping([u8; 4]),
    Push(Bytes, Bytes),
    Pop(Bytes),
    QueueLength(Bytes),
    ListKeys,
    Barrier(Bytes, i64),
}

/// Reads one call. Memory is taken as its bytes arrive, and not by the lengths that it claims.
pub fn read(source: &mut impl Read) -> io::Result<Call> {
    let mut fields = Fields(source.take(REQUEST_BYTES));
    Ok(match fields.0.read_u8()? {
        0 if fields.0.read_u32::<NativeEndian>()? == MAGIC => Call::Validate,
        1 => Call::Set(fields.key()?, fields.value()?),
        2 => Call::CompareSet {
            key: fields.key()?,
            expected: fields.value()?,
            desired: fields.value()?,
        },
        3 => Call::Get(vec![fields.key()?]),
        4 => Call::Add(fields.key()?, fields.number()?),
        5 => Call::Check(fields.list(Fields::key)?),
        6 => Call::Wait(fields.list(Fields::key)?),
        7 => Call::Count,
        8 => Call::Delete(fields.key()?),
        9 => Call::Append(fields.key()?, fields.value()?),
        10 => Call::Get(fields.list(Fields::key)?),
        11 => Call::SetMany(fields.list(|it| Ok((it.key()?, it.value()?)))?),
        12 => Call::Cancel,
        13 => Call::Ping(fields.0.read_u32::<NativeEndian>()?.to_ne_bytes()),
        14 => Call::Push(fields.key()?, fields.value()?),
        15 => Call::Pop(fields.key()?),
        16 => Call::QueueLength(fields.key()?),
        17 => Call::ListKeys,
        18 => Call::Barrier(fields.key()?, fields.number()?),
        opcode => {
            return Err(invalid(format!(
                "the call with the opcode {opcode} is not known"
            )));
        }
    })
}

fn invalid(fault: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, fault)
}

struct Fields<R>(io::Take<R>);

impl<R: Read> Fields<R> {
    fn number(&mut self) -> io::Result<i64> {
        self.0.read_i64::<NativeEndian>()
    }

    fn length(&mut self, limit: u64, what: &str) -> io::Result<u64> {
        match self.0.read_u64::<NativeEndian>()? {
            length if length <= limit => Ok(length),
            length => Err(invalid(format!(
                "{what} is {length}, and the limit is {limit}"
            ))),
        }
    }

    fn bytes(&mut self, limit: u64, what: &str) -> io::Result<Bytes> {
        let length = self.length(limit.min(self.0.limit()), what)?;
        let mut bytes = Vec::new();
        if (&mut self.0).take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }

    fn key(&mut self) -> io::Result<Bytes> {
        self.bytes(KEY_BYTES, "a key's length")
    }

    fn value(&mut self) -> io::Result<Bytes> {
        self.bytes(REQUEST_BYTES, "a value's length")
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> io::Result<T>) -> io::Result<Vec<T>> {
        let count = self.length(MOST_KEYS, "the number of keys")?;
        (0..count).map(|_| item(self)).collect()
    }
}

pub fn number(number: u64) -> Bytes {
    number.to_ne_bytes().to_vec()
}

/// Adds each string to `reply`, with its length before it.
pub fn with_strings(mut reply: Bytes, strings: impl IntoIterator<Item = Bytes>) -> Bytes {
    for string in strings {
        reply.extend(number(string.len() as u64));
        reply.extend(string);
    }
    reply
}

/// Reads calls until one is refused.
pub fn exercise(mut bytes: &[u8]) {
    while read(&mut bytes).is_ok() {}
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_call_that_is_cut_short_or_damaged_is_refused_or_read_whole() {
        let entries = with_strings(
            [vec![11], number(2)].concat(),
            ["/a", "1", "/b", ""].map(Bytes::from),
        );
        assert!(matches!(read(&mut &entries[..]), Ok(Call::SetMany(it)) if it.len() == 2));
        for end in 0..entries.len() {
            assert!(read(&mut &entries[..end]).is_err());
        }
        let mut random = StdRng::seed_from_u64(7470);
        for _ in 0..20_000 {
            let mut damaged = entries.clone();
            damaged[0] = random.random_range(0..20);
            damaged[random.random_range(1..entries.len())] = random.random();
            exercise(&damaged);
        }
    }

    #[test]
    fn a_length_past_its_limit_is_refused_before_its_bytes_come() {
        for (opcode, words) in [(3, "a key's length"), (6, "the number of keys")] {
            let call = [vec![opcode], number(1 << 40)].concat();
            let refusal = read(&mut &call[..]).unwrap_err().to_string();
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
