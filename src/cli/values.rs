//! How values come in from a script, and go out to it.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use crate::Store;
use crate::error::{Result, error};
use crate::text::{Printable, show_size};

/// The argument, or else standard input, which is read no further than the store's limit on a value.
pub fn given_or_stdin(argument: Option<OsString>, store: &Store) -> Result<Vec<u8>> {
    if let Some(value) = argument {
        return Ok(value.into_vec());
    }
    let limit = store.params()?.value_bytes;
    let mut value = Vec::new();
    io::stdin()
        .take(limit.saturating_add(1))
        .read_to_end(&mut value)?;
    if value.len() as u64 > limit {
        return Err(error!(
            ResourceExhausted,
            "standard input is past the limit of {} on a value (--max-value)",
            show_size(limit)
        ));
    }
    Ok(value)
}

/// Bytes on one line, in a form that can be read back.
pub fn escaped(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        let valid = chunk.valid().replace('\\', "\\\\");
        text += &format!("{}{}", Printable(&valid), chunk.invalid().escape_ascii());
    }
    text
}

/// One line of `--json`. A field with nothing to say is left out.
#[derive(Default, Serialize)]
pub struct Record<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<&'a str>,
    key: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<&'a str>,
    /// Takes the place of a value that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
}

impl<'a> Record<'a> {
    pub fn new(key: &'a str, bytes: Option<&'a [u8]>) -> Record<'a> {
        let mut record = Record {
            key,
            ..Record::default()
        };
        if let Some(bytes) = bytes {
            match str::from_utf8(bytes) {
                Ok(text) => record.value = Some(text),
                Err(_) => record.base64 = Some(BASE64_STANDARD.encode(bytes)),
            }
        }
        record
    }

    pub fn event(self, event: &'a str) -> Record<'a> {
        Record {
            event: Some(event),
            ..self
        }
    }

    /// With its newline.
    pub fn line(&self) -> String {
        let json = serde_json::to_string(self).expect("a record holds only text");
        // JSON allows some characters that a terminal acts on, so all but ASCII is escaped.
        let mut line = String::with_capacity(json.len() + 1);
        for unit in json.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => line.push(byte.into()),
                _ => line += &format!("\\u{unit:04x}"),
            }
        }
        line + "\n"
    }
}
