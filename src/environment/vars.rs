//! Reading variables, with errors that name them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use crate::error::{Result, error};
use crate::protocol::token::Token;
use crate::sys::ancestors::{self, Ancestor};
use crate::text::{parse_duration, quoted, read_line_file, tidy};
use crate::transport::address::Address;
use crate::transport::tls::TlsSettings;

/// A copy of the environment. Values are trimmed, and an empty one counts as unset.
pub struct Vars {
    values: BTreeMap<String, String>,
    /// The processes that handed it down.
    pub ancestors: fn() -> Vec<Ancestor>,
}

impl Vars {
    pub fn new(pairs: impl Iterator<Item = (String, String)>) -> Vars {
        let mut values = BTreeMap::new();
        for (name, value) in pairs {
            let value = tidy(&value);
            if !value.is_empty() {
                values.insert(name, value.to_owned());
            }
        }
        Vars {
            values,
            ancestors: Vec::new,
        }
    }

    pub fn of_this_process() -> Vars {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let pairs = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Vars {
            ancestors: ancestors::of_this_process,
            ..Vars::new(pairs)
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// The first of these that is set.
    pub fn any_of(&self, names: &[&'static str]) -> Option<&'static str> {
        names
            .iter()
            .copied()
            .find(|name| self.values.contains_key(*name))
    }

    pub fn parsed<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(name)
            .map(parse)
            .transpose()
            .map_err(|error| error!(InvalidArgument, "{name}: {}", error.message()))
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parsed(name, |text| {
            text.parse()
                .map_err(|_| error!(InvalidArgument, "{} is not a whole number", quoted(text)))
        })
    }

    /// A number that must be set because `because` is.
    pub fn required_number(&self, name: &str, because: &str) -> Result<usize> {
        self.number(name)?
            .ok_or_else(|| error!(InvalidArgument, "{because} is set, but {name} is not"))
    }

    pub fn duration(&self, name: &str) -> Result<Option<Duration>> {
        self.parsed(name, parse_duration)
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.parsed(name, |text| match text.to_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            _ => Err(error!(
                InvalidArgument,
                "{} is neither 1 nor 0",
                quoted(text)
            )),
        })
    }

    pub fn list(&self, name: &str) -> Vec<&str> {
        self.get(name)
            .unwrap_or_default()
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .collect()
    }

    pub fn address(&self) -> Result<Option<Address>> {
        self.parsed("COORDINATOR_ADDRESS", Address::parse)
    }

    /// Overrides those of `settings` whose variables are set.
    pub fn read_tls(&self, settings: &mut TlsSettings) -> Result<()> {
        let [cert, key, ca, name] = [
            "COORDINATOR_TLS_CERT",
            "COORDINATOR_TLS_KEY",
            "COORDINATOR_TLS_CA",
            "COORDINATOR_TLS_NAME",
        ];
        match (
            self.flag("COORDINATOR_TLS")?,
            self.any_of(&[cert, key, ca, name]),
        ) {
            (Some(false), Some(other)) => {
                return Err(error!(
                    InvalidArgument,
                    "COORDINATOR_TLS turns TLS off, and {other} turns it on; unset one"
                ));
            }
            (Some(is_on), _) => settings.turn(is_on),
            (None, _) => {}
        }
        let files = [
            (cert, &mut settings.cert),
            (key, &mut settings.key),
            (ca, &mut settings.ca),
        ];
        for (variable, file) in files {
            if let Some(path) = self.get(variable) {
                *file = Some(path.into());
            }
        }
        if let Some(name) = self.get(name) {
            settings.name = Some(name.to_owned());
        }
        Ok(())
    }

    pub fn token(&self) -> Result<Option<Token>> {
        let from_file = self.parsed("COORDINATOR_TOKEN_FILE", |path| {
            Token::new(&read_line_file(Path::new(path), "token")?)
        })?;
        match (self.parsed("COORDINATOR_TOKEN", Token::new)?, from_file) {
            (Some(one), Some(other)) if one != other => Err(error!(
                InvalidArgument,
                "COORDINATOR_TOKEN and COORDINATOR_TOKEN_FILE give different tokens; unset one"
            )),
            (one, other) => Ok(one.or(other)),
        }
    }
}
