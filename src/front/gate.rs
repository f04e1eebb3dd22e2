//! Whom a listener lets in.

use std::net::{IpAddr, SocketAddr};

use crate::error::{Result, error};
use crate::protocol::token::Token;
use crate::settings::{Access, check_tls_for_network, check_token_for_network};
use crate::state::Protection;
use crate::transport::tls::{ServerTls, TlsScope};

pub struct Gate {
    pub token: Option<Token>,
    /// Any client may use it, and those within `tls_scope` must.
    pub tls: Option<ServerTls>,
    pub tls_scope: TlsScope,
    has_certificate: bool,
    demands_certificates: bool,
}

impl Gate {
    pub fn new(access: &Access) -> Result<Gate> {
        let token = access.token()?;
        Ok(Gate {
            tls: access.tls.server(token.as_ref().map(Token::length))?,
            tls_scope: access.tls.scope(),
            token,
            has_certificate: access.tls.cert.is_some(),
            demands_certificates: access.tls.ca.is_some(),
        })
    }

    /// Fails if the main port must stay on loopback.
    pub fn check_for_network(&self) -> Result<()> {
        self.check_pages_for_network()?;
        check_tls_for_network(self.tls_scope)
    }

    /// The same for the status pages, which are encrypted only with a certificate.
    pub fn check_pages_for_network(&self) -> Result<()> {
        check_token_for_network(self.token.as_ref(), self.has_certificate)
    }

    /// Whether the clients of a listener at this address are likely to use TLS, which takes memory.
    pub fn may_encrypt(&self, listener: SocketAddr) -> bool {
        let is_open = listener.ip().is_unspecified() && self.tls_scope != TlsScope::Never;
        is_open || self.tls_scope.covers(listener.ip())
    }

    /// The setting may have been inherited, from a job that is kept on loopback.
    pub fn warn_if_open(&self, listener: SocketAddr) {
        if self.token.is_none() && !self.demands_certificates && !listener.ip().is_loopback() {
            crate::logging::warn!(
                "anyone who can reach {listener} is let in (--no-auth, COORDINATOR_NO_AUTH)"
            );
        }
    }

    /// Fails if this peer had to use TLS.
    pub fn check_plain(&self, peer: IpAddr) -> Result<()> {
        match self.tls_scope {
            scope if !scope.covers(peer) => Ok(()),
            TlsScope::Always => Err(error!(
                Unauthenticated,
                "the coordinator uses TLS, and this client does not (--tls, COORDINATOR_TLS=1)"
            )),
            _ => Err(error!(
                Unauthenticated,
                "the coordinator uses TLS beyond loopback, and this client does not; give the client --tls or \
                 COORDINATOR_TLS=1, or give both ends --no-tls or COORDINATOR_TLS=0"
            )),
        }
    }

    pub fn protection(&self) -> Protection {
        Protection {
            has_token: self.token.is_some(),
            encrypts_network: self.tls_scope != TlsScope::Never,
            encrypts_loopback: self.tls_scope == TlsScope::Always,
            demands_certificates: self.demands_certificates,
        }
    }
}
