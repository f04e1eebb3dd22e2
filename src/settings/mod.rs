//! The settings that a flag, a variable and a builder's method can each give.
//!
//! A new one is a field here. `environment::vars` reads its variable, `cli::options` has its flag, and
//! `or` gives the order of precedence, as in `flags.or(variables)`.

mod default_token;

use std::time::Duration;

pub use self::default_token::default_token;
use crate::error::{Result, error};
use crate::limits::check_run_id;
use crate::protocol::token::Token;
use crate::transport::address::Address;
use crate::transport::tls::{ClientTls, SHORTEST_TOKEN, TlsScope, TlsSettings};

/// What a client and its coordinator must agree on before they talk.
#[derive(Clone, Default)]
pub struct Access {
    /// A bad token is reported when the client or the coordinator is built.
    pub token: Option<Result<Token>>,
    /// Without a token of its own, this end has none, where it would have the user's default one.
    pub no_auth: bool,
    pub run_id: Option<String>,
    pub tls: TlsSettings,
}

impl Access {
    /// These settings, with `others` for what they leave unsaid.
    #[cfg(feature = "cli")]
    pub fn or(self, others: Access) -> Access {
        Access {
            token: self.token.or(others.token),
            no_auth: self.no_auth || others.no_auth,
            run_id: self.run_id.or(others.run_id),
            tls: self.tls.or(others.tls),
        }
    }

    /// The token that was given, or else the default one.
    pub fn token(&self) -> Result<Option<Token>> {
        match &self.token {
            None if !self.no_auth => default_token().map(Some),
            given => given.clone().transpose(),
        }
    }

    /// Fails if a listener with these settings would have to stay on loopback. It reads no certificate,
    /// whose file may be a pipe.
    pub fn check_for_network(&self) -> Result<()> {
        check_token_for_network(self.token()?.as_ref(), self.tls.cert.is_some())?;
        check_tls_for_network(self.tls.scope())
    }

    /// Empty if there is none.
    pub fn run_id(&self) -> &str {
        self.run_id.as_deref().unwrap_or_default()
    }
}

/// What a client shows to get in.
#[derive(Clone)]
pub struct Pass {
    pub token: Option<Token>,
    pub tls: Option<ClientTls>,
    pub tls_scope: TlsScope,
    /// It fails if the client must stay on loopback.
    pub network: Result<()>,
    pub run_id: String,
}

impl Pass {
    pub fn new(access: &Access, address: &Address) -> Result<Pass> {
        check_run_id(access.run_id())?;
        let (token, tls) = (access.token()?, &access.tls);
        Ok(Pass {
            tls: tls.client(address, token.as_ref().map(Token::length))?,
            tls_scope: tls.scope(),
            network: check_token_for_network(token.as_ref(), tls.ca.is_some())
                .and(check_tls_for_network(tls.scope())),
            token,
            run_id: access.run_id().to_owned(),
        })
    }
}

/// Refuses a token that could be guessed from a proof, if strangers on the network can get one.
/// `has_certificates` says that the coordinator's certificate keeps them from it.
pub fn check_token_for_network(token: Option<&Token>, has_certificates: bool) -> Result<()> {
    match token.map(Token::length) {
        Some(length @ ..SHORTEST_TOKEN) if !has_certificates => Err(error!(
            InvalidArgument,
            "beyond loopback a token needs at least {SHORTEST_TOKEN} characters, and this one has {length}; \
             make one with `coordinator token`"
        )),
        _ => Ok(()),
    }
}

/// Refuses to leave loopback unencrypted, unless that was asked for.
pub fn check_tls_for_network(scope: TlsScope) -> Result<()> {
    if scope == TlsScope::Never || cfg!(feature = "tls") {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "traffic beyond loopback is encrypted, but this program was built without the feature tls; \
         build it with that, or set COORDINATOR_TLS=0 on both ends"
    ))
}

/// The timeouts that were given. Their defaults are in `limits`.
#[derive(Clone, Copy, Default)]
pub struct Timeouts {
    pub heartbeat: Option<Duration>,
    pub reconnect_grace: Option<Duration>,
    pub shutdown: Option<Duration>,
    pub handshake: Option<Duration>,
    pub recovery: Option<Duration>,
    /// Only a client uses these two, and only a coordinator the others.
    pub connect: Option<Duration>,
    pub request: Option<Duration>,
}

impl Timeouts {
    /// These timeouts, with `others` for what they leave unsaid.
    pub fn or(self, others: Timeouts) -> Timeouts {
        Timeouts {
            heartbeat: self.heartbeat.or(others.heartbeat),
            reconnect_grace: self.reconnect_grace.or(others.reconnect_grace),
            shutdown: self.shutdown.or(others.shutdown),
            handshake: self.handshake.or(others.handshake),
            recovery: self.recovery.or(others.recovery),
            connect: self.connect.or(others.connect),
            request: self.request.or(others.request),
        }
    }
}
