//! The one reader of the environment, for the library and the command. Its errors name the variable.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use crate::error::{Result, error};
use crate::protocol::token::Token;
use crate::settings::{Access, Timeouts};
use crate::sys::ancestors::{self, Ancestor};
use crate::text::{parse_duration, quoted, read_line_file, tidy};
use crate::transport::address::Address;
use crate::transport::tls::TlsSettings;

const TOKEN: &str = "COORDINATOR_TOKEN";
const TOKEN_FILE: &str = "COORDINATOR_TOKEN_FILE";
/// Each of these turns TLS on.
pub const CERTIFICATE_VARIABLES: [&str; 4] = [
    "COORDINATOR_TLS_CERT",
    "COORDINATOR_TLS_KEY",
    "COORDINATOR_TLS_CA",
    "COORDINATOR_TLS_NAME",
];

/// A copy of the environment. Values are trimmed, and an empty one counts as unset.
#[derive(Clone)]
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

    /// The same, as though these variables had been set too. An empty value unsets one.
    pub fn overridden(self, pairs: impl Iterator<Item = (String, String)>) -> Vars {
        let mut values = self.values;
        values.extend(pairs);
        Vars {
            ancestors: self.ancestors,
            ..Vars::new(values.into_iter())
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

    fn duration(&self, name: &str) -> Result<Option<Duration>> {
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

    pub fn run_id(&self) -> Option<&str> {
        self.get("COORDINATOR_RUN_ID")
    }

    /// A client also checks the coordinator's, or it would wait minutes for a leader that refuses them.
    pub fn timeouts(&self) -> Result<Timeouts> {
        Ok(Timeouts {
            heartbeat: self.duration("COORDINATOR_HEARTBEAT_TIMEOUT")?,
            reconnect_grace: self.duration("COORDINATOR_RECONNECT_GRACE")?,
            shutdown: self.duration("COORDINATOR_SHUTDOWN_TIMEOUT")?,
            handshake: self.duration("COORDINATOR_HANDSHAKE_TIMEOUT")?,
            recovery: None,
            connect: self.duration("COORDINATOR_CONNECT_TIMEOUT")?,
            request: self.duration("COORDINATOR_REQUEST_TIMEOUT")?,
        })
    }

    /// What the variables say, with `earlier` for the rest.
    pub fn access_or(&self, earlier: Access) -> Result<Access> {
        Ok(Access {
            token: self.token()?.map(Ok).or(earlier.token),
            no_auth: self.flag("COORDINATOR_NO_AUTH")?.unwrap_or(earlier.no_auth),
            run_id: self.run_id().map(str::to_owned).or(earlier.run_id),
            tls: self.tls_or(earlier.tls)?,
        })
    }

    /// The same for TLS alone. `COORDINATOR_TLS=0` also forgets the earlier files.
    pub fn tls_or(&self, mut earlier: TlsSettings) -> Result<TlsSettings> {
        let [cert, key, ca, name] = CERTIFICATE_VARIABLES;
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
            (Some(is_on), _) => earlier.turn(is_on),
            (None, _) => {}
        }
        let given = TlsSettings {
            cert: self.get(cert).map(Into::into),
            key: self.get(key).map(Into::into),
            ca: self.get(ca).map(Into::into),
            name: self.get(name).map(Into::into),
            ..TlsSettings::default()
        };
        Ok(given.or(earlier))
    }

    fn token(&self) -> Result<Option<Token>> {
        let from_file = self.parsed(TOKEN_FILE, |path| {
            Token::new(&read_line_file(Path::new(path), "token")?)
        })?;
        match (self.parsed(TOKEN, Token::new)?, from_file) {
            (Some(one), Some(other)) if one != other => Err(error!(
                InvalidArgument,
                "{TOKEN} and {TOKEN_FILE} give different tokens; unset one"
            )),
            (one, other) => Ok(one.or(other)),
        }
    }
}

#[cfg(feature = "cli")]
impl Vars {
    /// The name of the variable that gives a token, if one does.
    pub fn token_variable(&self) -> Option<&'static str> {
        self.any_of(&[TOKEN_FILE, TOKEN])
    }

    /// This host's name in a job.
    pub fn host_name(&self) -> String {
        let named = self.get("COORDINATOR_HOST").or(self.get("SLURMD_NODENAME"));
        named.map_or_else(crate::sys::host_name, str::to_owned)
    }
}
