//! The settings that a flag, a variable and a builder's method can each give.
//!
//! A new one is a field here. `environment::vars` reads its variable, `cli::options` has its flag, and
//! `or` gives the order of precedence, as in `flags.or(variables)`.

use std::time::Duration;

use crate::error::Result;
use crate::protocol::token::Token;
use crate::transport::tls::TlsSettings;

/// What a client and its coordinator must agree on before they talk.
#[derive(Clone, Default)]
pub struct Access {
    /// A bad token is reported when the client or the coordinator is built.
    pub token: Option<Result<Token>>,
    pub run_id: Option<String>,
    pub tls: TlsSettings,
}

impl Access {
    /// Takes the token and the run id as a user wrote them.
    #[cfg(feature = "cli")]
    pub fn new(token: Option<&str>, run_id: Option<&str>, tls: TlsSettings) -> Access {
        Access {
            token: token.map(Token::new),
            run_id: run_id.map(|run_id| crate::text::tidy(run_id).to_owned()),
            tls,
        }
    }

    /// These settings, with `others` for what they leave unsaid.
    #[cfg(feature = "cli")]
    pub fn or(self, others: Access) -> Access {
        Access {
            token: self.token.or(others.token),
            run_id: self.run_id.or(others.run_id),
            tls: self.tls.or(others.tls),
        }
    }

    /// Empty if there is none.
    pub fn run_id(&self) -> &str {
        self.run_id.as_deref().unwrap_or_default()
    }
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
