//! A relay's settings.

use std::fmt;
use std::path::PathBuf;

use super::Relay;
use super::shared::Shared;
use crate::agent::{ConnectOptions, StoreBuilder};
use crate::budget::Budget;
use crate::error::Result;
use crate::front::backend::Front;
use crate::front::capacity::Capacity;
use crate::front::listen;
use crate::limits::{HANDSHAKE_TIMEOUT, Limits};
use crate::protocol::token::Token;
use crate::sys::host_name;
use crate::sys::memory::MemoryGuard;
use crate::text::tidy;
use crate::transport::address::Address;
use crate::transport::tls::TlsSettings;

/// The settings of a [`Relay`]. They are checked by [`bind`](Self::bind).
///
/// By default its clients need the token that it uses upstream. If it uses TLS upstream, so must they,
/// and it shows them the certificate that it has there.
#[must_use]
pub struct RelayBuilder {
    upstream: ConnectOptions,
    token: Option<Result<Token>>,
    client_ca: Option<PathBuf>,
    no_auth: bool,
    host_name: String,
}

impl RelayBuilder {
    pub(super) fn new(upstream: StoreBuilder) -> RelayBuilder {
        RelayBuilder {
            token: upstream.options.access.token.clone(),
            upstream: upstream.options,
            client_ca: None,
            no_auth: false,
            host_name: host_name(),
        }
    }

    /// Admits clients that prove this secret, in place of the one that it uses upstream.
    pub fn token(self, token: impl AsRef<str>) -> Self {
        Self {
            token: Some(Token::new(token.as_ref())),
            ..self
        }
    }

    /// Admits only clients with a certificate from an authority in this PEM file.
    pub fn tls_client_ca(self, path: impl Into<PathBuf>) -> Self {
        Self {
            client_ca: Some(path.into()),
            ..self
        }
    }

    /// Allows listening beyond loopback without a token.
    pub fn no_auth(self, no_auth: bool) -> Self {
        Self { no_auth, ..self }
    }

    /// The name by which a root cause calls this host, if it is lost.
    pub fn host_name(self, name: impl AsRef<str>) -> Self {
        Self {
            host_name: tidy(name.as_ref()).to_owned(),
            ..self
        }
    }

    /// Starts to serve at `host:port`. It does not wait for its upstream, which may start later.
    pub fn bind(self, address: impl ToString) -> Result<Relay> {
        let address = Address::parse(&address.to_string())?;
        let token = self.token.transpose()?;
        let tls = TlsSettings {
            is_asked_for: self.upstream.access.tls.is_on(),
            ca: self.client_ca,
            name: None,
            ..self.upstream.access.tls.clone()
        };
        let target = self.upstream.into_target(None, None)?;
        let tls = tls.server(token.as_ref().map(Token::length))?;

        // Only calls that are on their way count against the store's limit here.
        let mut limits = Limits::default();
        let guard = MemoryGuard::of_this_process();
        if let Some(guard) = &guard {
            limits.store_bytes = limits.store_bytes.min(guard.fitting_store());
        }
        let budget = Budget::new(limits.store_bytes);
        if let Some(guard) = guard {
            budget.set_guard(Box::new(guard));
        }
        let mut capacity = Capacity::of_this_process(&limits, 0, tls.is_some())?;
        capacity.expect_any_number();

        let listener = listen::bind(&address, token.is_none() && !self.no_auth)?;
        let front = Front {
            token,
            tls,
            handshake_timeout: HANDSHAKE_TIMEOUT,
            handshake_bytes: limits.handshake_bytes as usize,
            budget,
            log: Default::default(),
        };
        let shared = Shared::new(front, target, self.host_name, capacity.shared());
        Relay::start(shared, listener, capacity.limits())
    }
}

impl fmt::Debug for RelayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RelayBuilder")
            .field("upstream", &self.upstream.address)
            .finish_non_exhaustive()
    }
}
