//! How fields become bytes. Decoding never reserves what a peer claims, and rejects trailing bytes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use byteorder::{BigEndian, ByteOrder};

use crate::error::{Error, Result, error};

pub trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(input: &mut &[u8]) -> Result<Self>;
}

pub fn encode(value: &impl Wire) -> Vec<u8> {
    let mut out = Vec::new();
    value.put(&mut out);
    out
}

pub fn decode<T: Wire>(mut input: &[u8]) -> Result<T> {
    let value = T::take(&mut input)?;
    if input.is_empty() {
        Ok(value)
    } else {
        Err(malformed("bytes follow its last field"))
    }
}

pub fn malformed(fault: &str) -> Error {
    error!(InvalidArgument, "malformed frame: {fault}")
}

fn take_bytes<'a>(input: &mut &'a [u8], count: usize) -> Result<&'a [u8]> {
    input
        .split_off(..count)
        .ok_or_else(|| malformed("it ends inside a field"))
}

pub fn take_text<'a>(input: &mut &'a [u8]) -> Result<&'a str> {
    let length = u32::take(input)? as usize;
    str::from_utf8(take_bytes(input, length)?).map_err(|_| malformed("text is not UTF-8"))
}

impl Wire for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn take(input: &mut &[u8]) -> Result<u8> {
        Ok(take_bytes(input, 1)?[0])
    }
}

macro_rules! integers {
    ($($integer:ty: $write:ident $read:ident),+) => {$(
        impl Wire for $integer {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                let mut bytes = [0; size_of::<$integer>()];
                BigEndian::$write(&mut bytes, *self);
                out.extend_from_slice(&bytes);
            }

            #[inline]
            fn take(input: &mut &[u8]) -> Result<$integer> {
                Ok(BigEndian::$read(take_bytes(input, size_of::<$integer>())?))
            }
        }
    )+};
}
integers!(u16: write_u16 read_u16, u32: write_u32 read_u32, u64: write_u64 read_u64, i64: write_i64 read_i64);

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(input: &mut &[u8]) -> Result<bool> {
        match u8::take(input)? {
            flag @ 0..=1 => Ok(flag == 1),
            _ => Err(malformed("a flag is neither 0 nor 1")),
        }
    }
}

impl<const N: usize> Wire for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn take(input: &mut &[u8]) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(take_bytes(input, N)?);
        Ok(bytes)
    }
}

macro_rules! strings {
    ($($string:ty),+) => {$(
        impl Wire for $string {
            fn put(&self, out: &mut Vec<u8>) {
                (self.len() as u32).put(out);
                out.extend_from_slice(self.as_bytes());
            }

            fn take(input: &mut &[u8]) -> Result<$string> {
                take_text(input).map(Into::into)
            }
        }
    )+};
}
strings!(String, Arc<str>);

/// Microseconds, rounded up. All ones means no limit.
impl Wire for Duration {
    fn put(&self, out: &mut Vec<u8>) {
        u64::try_from(self.as_nanos().div_ceil(1000))
            .unwrap_or(u64::MAX)
            .put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Duration> {
        match u64::take(input)? {
            u64::MAX => Ok(Duration::MAX),
            micros => Ok(Duration::from_micros(micros)),
        }
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Result<Option<T>> {
        if bool::take(input)? {
            Ok(Some(T::take(input)?))
        } else {
            Ok(None)
        }
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        for item in self {
            item.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Result<Vec<T>> {
        let count = u32::take(input)? as usize;
        // A false count reserves no more than the frame has taken.
        let mut items = Vec::with_capacity(count.min(input.len() / size_of::<T>().max(1)));
        for _ in 0..count {
            items.push(T::take(input)?);
        }
        Ok(items)
    }
}

impl<V: Wire> Wire for BTreeMap<u64, V> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        for (key, value) in self {
            key.put(out);
            value.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Result<BTreeMap<u64, V>> {
        (0..u32::take(input)?).map(|_| Wire::take(input)).collect()
    }
}

impl<T: Wire> Wire for Box<T> {
    fn put(&self, out: &mut Vec<u8>) {
        T::put(self, out);
    }

    fn take(input: &mut &[u8]) -> Result<Box<T>> {
        T::take(input).map(Box::new)
    }
}

impl Wire for () {
    fn put(&self, _: &mut Vec<u8>) {}

    fn take(_: &mut &[u8]) -> Result<()> {
        Ok(())
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        let (first, second) = self;
        first.put(out);
        second.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<(A, B)> {
        Ok((A::take(input)?, B::take(input)?))
    }
}

/// Encodes a struct as the listed fields, in that order.
///
/// The fields after each `optional` are left out together if they and all that follow have their defaults, so such
/// a record must end its message. The fields after `left out` are never encoded.
macro_rules! record {
    ($name:ident: $($field:ident),+ $(; optional: $($optional:ident),+)+) => {
        impl $crate::protocol::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::protocol::Wire::put(&self.$field, out);)+
                let plain = $name::default();
                let differs = [$($(self.$optional != plain.$optional)||+),+];
                let mut sent = 0..differs.iter().rposition(|it| *it).map_or(0, |last| last + 1);
                $(if sent.next().is_some() {
                    $($crate::protocol::Wire::put(&self.$optional, out);)+
                })+
            }

            fn take(input: &mut &[u8]) -> $crate::Result<$name> {
                let mut record = $name {
                    $($field: $crate::protocol::Wire::take(input)?,)+
                    ..$name::default()
                };
                $(if !input.is_empty() {
                    $(record.$optional = $crate::protocol::Wire::take(input)?;)+
                })+
                Ok(record)
            }
        }
    };
    ($name:ident: $($field:ident),+; if some: $last:ident; left out: $unsent:ident) => {
        impl $crate::protocol::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::protocol::Wire::put(&self.$field, out);)+
                self.$last.iter().for_each(|last| $crate::protocol::Wire::put(last, out));
            }

            fn take(input: &mut &[u8]) -> $crate::Result<$name> {
                Ok($name {
                    $($field: $crate::protocol::Wire::take(input)?,)+
                    $last: (!input.is_empty()).then(|| $crate::protocol::Wire::take(input)).transpose()?,
                    $unsent: Default::default(),
                })
            }
        }
    };
    ($name:ident: $($field:ident),+ $(; left out: $($unsent:ident),+)?) => {
        impl $crate::protocol::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::protocol::Wire::put(&self.$field, out);)+
            }

            fn take(input: &mut &[u8]) -> $crate::Result<$name> {
                Ok($name { $($field: $crate::protocol::Wire::take(input)?,)+ $($($unsent: Default::default()),+)? })
            }
        }
    };
}
pub(crate) use record;

/// Encodes an enum as a tag byte and the variant's listed fields. An unknown tag is Unimplemented.
macro_rules! choice {
    ($name:ident, $what:literal: $($tag:literal => $variant:ident $({ $($field:ident),+ })? $(($only:ident))?),+ $(,)?) => {
        impl $crate::protocol::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {$(
                    $name::$variant $({ $($field),+ })? $(($only))? => {
                        out.push($tag);
                        $($($crate::protocol::Wire::put($field, out);)+)?
                        $($crate::protocol::Wire::put($only, out);)?
                    }
                )+}
            }

            fn take(input: &mut &[u8]) -> $crate::Result<$name> {
                match <u8 as $crate::protocol::Wire>::take(input)? {
                    $($tag => {
                        $($(let $field = $crate::protocol::Wire::take(input)?;)+)?
                        $(let $only = $crate::protocol::Wire::take(input)?;)?
                        Ok($name::$variant $({ $($field),+ })? $(($only))?)
                    })+
                    tag => Err($crate::error::error!(Unimplemented, "unknown {} {tag:#04x}", $what)),
                }
            }
        }
    };
}
pub(crate) use choice;
