//! TLS 1.3 under a [`Stream`](super::stream::Stream).
//!
//! [`TlsSettings`] is what the user said. It gives a [`ServerTls`] or a [`ClientTls`], whose `accept` or
//! `connect` shakes hands on a stream. From then on the stream's reads and writes are encrypted.

#[cfg(not(feature = "tls"))]
mod absent;
#[cfg(feature = "tls")]
mod client;
#[cfg(feature = "tls")]
mod files;
#[cfg(feature = "tls")]
mod handshake;
#[cfg(feature = "tls")]
mod records;
#[cfg(feature = "tls")]
mod server;
#[cfg(all(test, feature = "tls"))]
mod tests;

use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[cfg(not(feature = "tls"))]
pub use self::absent::{ClientTls, Records, ServerTls};
#[cfg(feature = "tls")]
pub use self::{client::ClientTls, records::Records, server::ServerTls};
use super::address::Address;
use crate::error::{Result, error};

/// A value that only the two ends of one TLS session share: RFC 9266's `tls-exporter`.
pub type Binding = [u8; 32];

/// The first byte of a TLS handshake. No plain handshake begins with it.
pub const HANDSHAKE_RECORD: u8 = 0x16;
/// The most that TLS holds for one connection: a few records in each direction, and the keys.
pub const CONNECTION_BYTES: u64 = 112 << 10;
/// An impostor gets a proof against which to try guesses. This is 128 bits in hexadecimal.
pub const SHORTEST_TOKEN: usize = 32;

/// Which connections are encrypted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TlsScope {
    Never,
    BeyondLoopback,
    Always,
}

impl TlsScope {
    /// Whether a connection with this peer must be encrypted.
    pub fn covers(self, peer: IpAddr) -> bool {
        match self {
            TlsScope::Never => false,
            TlsScope::BeyondLoopback => !is_loopback(peer),
            TlsScope::Always => true,
        }
    }
}

/// The kernel takes a call to the unspecified address for one to loopback.
pub fn is_loopback(peer: IpAddr) -> bool {
    let peer = peer.to_canonical();
    peer.is_loopback() || peer.is_unspecified()
}

/// The settings of either end. With none, TLS is used beyond loopback, and any file or name turns it on there too.
/// The list of runs holds them under their flags' names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TlsSettings {
    #[serde(rename = "tls")]
    pub is_asked_for: bool,
    #[serde(rename = "no_tls", default)]
    pub is_refused: bool,
    /// This end's chain of certificates, and its key.
    #[serde(rename = "tls_cert")]
    pub cert: Option<PathBuf>,
    #[serde(rename = "tls_key")]
    pub key: Option<PathBuf>,
    /// The authorities, one of which must have signed the other end's certificate.
    #[serde(rename = "tls_ca")]
    pub ca: Option<PathBuf>,
    /// What the coordinator's certificate must be for, in place of the address's host.
    #[serde(rename = "tls_name")]
    pub name: Option<String>,
}

impl TlsSettings {
    /// Turning it off also forgets the files.
    pub fn turn(&mut self, is_on: bool) {
        if !is_on {
            *self = TlsSettings::default();
        }
        (self.is_asked_for, self.is_refused) = (is_on, !is_on);
    }

    /// These settings, with `others` for what they leave unsaid.
    pub fn or(self, others: TlsSettings) -> TlsSettings {
        if self.scope() == TlsScope::Never {
            return self;
        }
        TlsSettings {
            is_asked_for: self.is_asked_for || others.is_asked_for,
            is_refused: others.is_refused,
            cert: self.cert.or(others.cert),
            key: self.key.or(others.key),
            ca: self.ca.or(others.ca),
            name: self.name.or(others.name),
        }
    }

    pub fn is_on(&self) -> bool {
        let has_file = self.cert.is_some() || self.key.is_some() || self.ca.is_some();
        self.is_asked_for || has_file || self.name.is_some()
    }

    pub fn scope(&self) -> TlsScope {
        match (self.is_on(), self.is_refused) {
            (true, _) => TlsScope::Always,
            (false, true) => TlsScope::Never,
            (false, false) => TlsScope::BeyondLoopback,
        }
    }

    fn is_unused(&self) -> bool {
        match self.scope() {
            TlsScope::Never => true,
            TlsScope::BeyondLoopback => !cfg!(feature = "tls"),
            TlsScope::Always => false,
        }
    }

    /// The side that accepts, or `None` if it can have no TLS. `token_length` is `None` without a token.
    pub fn server(&self, token_length: Option<usize>) -> Result<Option<ServerTls>> {
        if self.is_unused() {
            return Ok(None);
        }
        self.check()?;
        if self.is_on() && self.cert.is_none() {
            check_token(
                token_length,
                "a certificate (--tls-cert, COORDINATOR_TLS_CERT)",
            )?;
        }
        ServerTls::new(self).map(Some)
    }

    /// The side that dials `address`, or `None` if it can have no TLS.
    pub fn client(
        &self,
        address: &Address,
        token_length: Option<usize>,
    ) -> Result<Option<ClientTls>> {
        if self.is_unused() {
            return Ok(None);
        }
        self.check()?;
        if self.is_on() && self.ca.is_none() {
            let authority = "an authority (--tls-ca, COORDINATOR_TLS_CA)";
            if self.name.is_some() {
                return Err(error!(
                    InvalidArgument,
                    "a certificate's name cannot be checked without {authority}"
                ));
            }
            check_token(token_length, authority)?;
        }
        ClientTls::new(self, address).map(Some)
    }

    fn check(&self) -> Result<()> {
        if !cfg!(feature = "tls") {
            return Err(error!(
                InvalidArgument,
                "this program was built without the feature tls"
            ));
        }
        if self.cert.is_some() != self.key.is_some() {
            return Err(error!(
                InvalidArgument,
                "a certificate (--tls-cert, COORDINATOR_TLS_CERT) and its key (--tls-key, COORDINATOR_TLS_KEY) go together"
            ));
        }
        Ok(())
    }
}

/// Checks a token that is all that tells the coordinator from an impostor.
fn check_token(length: Option<usize>, alternative: &str) -> Result<()> {
    let fault = match length {
        Some(SHORTEST_TOKEN..) => return Ok(()),
        Some(length) => format!("this one has {length}"),
        None => "there is none".to_owned(),
    };
    Err(error!(
        InvalidArgument,
        "TLS without {alternative} needs a token of at least {SHORTEST_TOKEN} characters, and {fault}; \
         make one with `coordinator token`"
    ))
}
