//! One record as a row of the table, with its checksum.

use rusqlite::{CachedStatement, Connection, MAIN_DB, params};

use crate::budget::Blob;
use crate::error::{Error, Result, error};
use crate::state::records::{Kind, Record};
use crate::text::show_size;

/// A statement copies its values twice. So a longer payload goes straight to and from its row.
const COPIED_BYTES: usize = 1 << 20;

const PUT: &str = "INSERT INTO records VALUES (?1, ?2, ?3, ?4, ?5)
    ON CONFLICT DO UPDATE SET checksum = ?3, fields = ?4, payload = ?5";
const PUT_BLANK: &str = "INSERT INTO records VALUES (?1, ?2, ?3, ?4, zeroblob(?5))";
const DELETE: &str = "DELETE FROM records WHERE kind = ?1 AND key = ?2";

/// The error for a database that cannot be trusted.
pub fn damaged(how: impl std::fmt::Display) -> Error {
    error!(DataLoss, "it is damaged: {how}")
}

/// SQLite checks its own structure, but not the bytes in it.
fn checksum<'a>(
    kind: u8,
    key: &[u8],
    fields: &[u8],
    payload: impl IntoIterator<Item = &'a [u8]>,
) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for part in [&[kind], key, fields] {
        hasher.update(part);
    }
    payload.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

/// Visits the records of one kind.
pub fn read(
    connection: &Connection,
    kind: u8,
    visit: &mut dyn FnMut(Record<'_>) -> Result<()>,
) -> Result<()> {
    // In the order in which they were written, keys are read faster, and fill their tree as well as they did.
    let order = match kind == Kind::Key as u8 {
        true => "NOT INDEXED WHERE kind = ?1",
        false => "WHERE kind = ?1 ORDER BY key",
    };
    let query = format!(
        "SELECT rowid, key, fields, checksum, iif(length(payload) <= {COPIED_BYTES}, payload, NULL)
         FROM records {order}"
    );
    let mut statement = connection.prepare(&query).map_err(damaged)?;
    let mut rows = statement.query([kind])?;
    while let Some(row) = rows.next()? {
        let key = row.get_ref(1)?.as_blob().map_err(damaged)?;
        let fields = row.get_ref(2)?.as_blob().map_err(damaged)?;
        let payload = match row.get_ref(4)?.as_blob_or_null().map_err(damaged)? {
            Some(short) => {
                let mut payload = room_for(short.len())?;
                payload.extend_from_slice(short);
                payload
            }
            None => read_long_payload(connection, row.get(0)?)?,
        };
        if checksum(kind, key, fields, [&payload[..]]) != row.get::<_, u32>(3)? {
            return Err(damaged("a record does not match its checksum"));
        }
        visit(Record {
            key,
            fields,
            payload,
        })?;
    }
    Ok(())
}

fn read_long_payload(connection: &Connection, row: i64) -> Result<Vec<u8>> {
    let stored = connection.blob_open(MAIN_DB, c"records", c"payload", row, true)?;
    let mut payload = room_for(stored.len())?;
    payload.resize(stored.len(), 0);
    stored.read_at_exact(&mut payload, 0)?;
    Ok(payload)
}

fn room_for(length: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length).map_err(|_| {
        let size = show_size(length as u64);
        error!(
            ResourceExhausted,
            "the coordinator's memory has run out, with no room for a saved value of {size}"
        )
    })?;
    Ok(bytes)
}

/// Changes rows within one transaction.
pub struct Writer<'a> {
    connection: &'a Connection,
    put: CachedStatement<'a>,
    delete: CachedStatement<'a>,
}

impl<'a> Writer<'a> {
    /// `connection` has begun the transaction.
    pub fn new(connection: &'a Connection) -> Result<Writer<'a>> {
        Ok(Writer {
            connection,
            put: connection.prepare_cached(PUT)?,
            delete: connection.prepare_cached(DELETE)?,
        })
    }

    /// Adds or replaces a record, whose payload is the concatenation of `parts`.
    pub fn put(&mut self, kind: u8, key: &[u8], fields: &[u8], parts: &[Blob]) -> Result<()> {
        let slices = || parts.iter().map(|part| &**part);
        let sum = checksum(kind, key, fields, slices());
        let length: usize = slices().map(<[u8]>::len).sum();
        if length <= COPIED_BYTES {
            let joined;
            let payload: &[u8] = match parts {
                [whole] => whole,
                _ => {
                    joined = Vec::from_iter(slices()).concat();
                    &joined
                }
            };
            self.put.execute(params![kind, key, sum, fields, payload])?;
            return Ok(());
        }
        self.delete(kind, key)?;
        let connection = self.connection;
        connection.execute(PUT_BLANK, params![kind, key, sum, fields, length as i64])?;
        let row = connection.last_insert_rowid();
        let mut stored = connection.blob_open(MAIN_DB, c"records", c"payload", row, false)?;
        let mut start = 0;
        for part in slices() {
            stored.write_at(part, start)?;
            start += part.len();
        }
        Ok(stored.close()?)
    }

    /// Removes a record, if there is one.
    pub fn delete(&mut self, kind: u8, key: &[u8]) -> Result<()> {
        self.delete.execute(params![kind, key])?;
        Ok(())
    }
}

impl Drop for Writer<'_> {
    /// A statement keeps its own copy of the last value.
    fn drop(&mut self) {
        self.put.clear_bindings();
    }
}
