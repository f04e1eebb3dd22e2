//! A number that tells lists of byte strings apart, and is the same in every release.

use byteorder::{BigEndian, ByteOrder};
use sha2::{Digest, Sha256};

/// The first eight bytes of the SHA-256 of the parts, each after its length as a `u64`.
pub fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    BigEndian::read_u64(&hash.finalize())
}
