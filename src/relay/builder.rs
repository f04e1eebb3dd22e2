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
use crate::front::gate::Gate;
use crate::front::listen;
use crate::limits::{HANDSHAKE_TIMEOUT, Limits};
use crate::protocol::token::Token;
use crate::settings::Access;
use crate::sys::host_name;
use crate::sys::memory::MemoryGuard;
use crate::text::tidy;
use crate::transport::address::Address;
use crate::transport::tls::TlsSettings;

/// The settings of a [`Relay`]. They are checked by [`bind`](Self::bind).
///
/// By default its clients need the token and the TLS that it uses upstream, and it shows them the certificate
/// that it has there. It shows that to an upstream which demands one only if it has a [`token`](Self::token) of
/// its own or [`tls_client_ca`](Self::tls_client_ca), since it would otherwise let in clients that have none.
#[must_use]
pub struct RelayBuilder {
    upstream: ConnectOptions,
    token: Option<Result<Token>>,
    client_ca: Option<PathBuf>,
    host_name: String,
}

impl RelayBuilder {
    pub(super) fn new(upstream: StoreBuilder) -> RelayBuilder {
        RelayBuilder {
            token: None,
            upstream: upstream.options,
            client_ca: None,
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

    /// Without a token, proves none upstream and admits anyone, for a coordinator that has the same setting.
    pub fn no_auth(mut self, no_auth: bool) -> Self {
        self.upstream.access.no_auth = no_auth;
        self
    }

    /// The name by which a root cause calls this host, if it is lost.
    pub fn host_name(self, name: impl AsRef<str>) -> Self {
        Self {
            host_name: tidy(name.as_ref()).to_owned(),
            ..self
        }
    }

    /// Starts to serve at `host:port`. It does not wait for its upstream, which may start later.
    pub fn bind(mut self, address: impl ToString) -> Result<Relay> {
        let address = Address::parse(&address.to_string())?;
        let vouches_for_clients = self.token.is_some() || self.client_ca.is_some();
        let upstream = &mut self.upstream.access;
        upstream.tls.is_asked_for = upstream.tls.is_on();
        let downstream = Access {
            token: self.token.or(upstream.token.clone()),
            tls: TlsSettings {
                ca: self.client_ca,
                name: None,
                ..upstream.tls.clone()
            },
            ..upstream.clone()
        };
        if !vouches_for_clients {
            (upstream.tls.cert, upstream.tls.key) = (None, None);
        }
        let target = self.upstream.into_target(None, None)?;
        let gate = Gate::new(&downstream)?;

        // Only calls that are on their way count against the store's limit here.
        let mut limits = Limits::default();
        let budget = Budget::new(limits.store_bytes);
        if let Some(guard) = MemoryGuard::of_this_process() {
            // This leaves the threads their share. The guard refuses, since it can name the real limit.
            limits.store_bytes = limits.store_bytes.min(guard.fitting_store());
            budget.set_guard(Box::new(guard.in_relay()));
        }
        let listener = listen::bind(&address, &gate.check_for_network())?;
        gate.warn_if_open(listener.local_addr()?);
        let encrypts = gate.may_encrypt(listener.local_addr()?);
        let mut capacity = Capacity::of_this_process(&limits, 0, encrypts)?;
        capacity.expect_any_number();

        let front = Front {
            gate,
            handshake_timeout: HANDSHAKE_TIMEOUT,
            handshake_bytes: limits.handshake_bytes as usize,
            budget,
            lists: Default::default(),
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
