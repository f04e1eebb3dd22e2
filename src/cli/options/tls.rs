//! The flags for TLS, which a coordinator and a client share.

use std::path::{self, PathBuf};

use clap::Args;

use crate::cli::exit::{Failure, Outcome};
use crate::environment::Vars;
use crate::text::tidy;
use crate::transport::tls::{TlsScope, TlsSettings};

#[derive(Args)]
pub struct TlsFlags {
    /// Encrypt on loopback too; without certificates it needs a token [default: $COORDINATOR_TLS]
    #[arg(long, help_heading = "TLS")]
    tls: bool,
    /// Do not encrypt, even beyond loopback. Both ends must have it [default: $COORDINATOR_TLS=0]
    #[arg(long, conflicts_with_all = ["tls", "tls_cert", "tls_key", "tls_ca", "tls_name"], help_heading = "TLS")]
    no_tls: bool,
    /// This end's certificate and its chain, in PEM form; it implies --tls
    #[arg(long, value_name = "PATH", help_heading = "TLS")]
    tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "PATH", help_heading = "TLS")]
    tls_key: Option<PathBuf>,
    /// The other end must have a certificate from an authority in this file; it implies --tls
    #[arg(long, value_name = "PATH", help_heading = "TLS")]
    tls_ca: Option<PathBuf>,
    /// The name that clients expect in the coordinator's certificate [default: the address's host]
    #[arg(long, value_name = "NAME", help_heading = "TLS")]
    tls_name: Option<String>,
}

impl TlsFlags {
    /// What the flags alone say.
    pub fn given(&self) -> TlsSettings {
        TlsSettings {
            is_asked_for: self.tls,
            is_refused: self.no_tls,
            cert: self.tls_cert.clone(),
            key: self.tls_key.clone(),
            ca: self.tls_ca.clone(),
            name: self.tls_name.as_deref().map(|name| tidy(name).to_owned()),
        }
    }

    /// With the variables in place of absent flags, and with paths that hold in any directory.
    pub fn or(&self, vars: &Vars) -> Outcome<TlsSettings> {
        let mut tls = self.given().or(vars.tls_or(TlsSettings::default())?);
        for file in [&mut tls.cert, &mut tls.key, &mut tls.ca]
            .into_iter()
            .flatten()
        {
            if let Ok(absolute) = path::absolute(&file) {
                *file = absolute;
            }
        }
        Ok(tls)
    }
}

/// Checks that the tasks of a `run` could trust the coordinator that it holds.
pub fn check_for_own_coordinator(tls: &TlsSettings) -> Outcome {
    let fault = if tls.ca.is_some() != tls.name.is_some() {
        "`run` needs --tls-ca and --tls-name together, since its tasks reach the coordinator by \
         an IP address; give a name that the coordinator's certificate is for"
    } else if tls.ca.is_some() && tls.cert.is_none() {
        "with --tls-ca, `run` needs a certificate for its coordinator (--tls-cert, --tls-key)"
    } else {
        return Ok(());
    };
    Err(Failure::Usage(fault.to_owned()))
}

/// The flags with which a client would connect as this end does, each after a space.
pub fn as_arguments(tls: &TlsSettings) -> String {
    let mut arguments = String::new();
    for (name, value) in as_variables(tls) {
        arguments += &match name.strip_prefix("COORDINATOR_TLS_") {
            Some(flag) => format!(" --tls-{} {value}", flag.to_lowercase()),
            None if tls.is_on() => " --tls".to_owned(),
            None => " --no-tls".to_owned(),
        };
    }
    arguments
}

/// What `run` hands to its tasks.
pub fn as_variables(tls: &TlsSettings) -> Vec<(&'static str, String)> {
    let text = |file: &Option<PathBuf>| file.as_ref().map(|path| path.display().to_string());
    let switch = match tls.scope() {
        TlsScope::Never => Some("0"),
        TlsScope::BeyondLoopback => None,
        TlsScope::Always => Some("1"),
    };
    let variables = [
        ("COORDINATOR_TLS", switch.map(str::to_owned)),
        ("COORDINATOR_TLS_CERT", text(&tls.cert)),
        ("COORDINATOR_TLS_KEY", text(&tls.key)),
        ("COORDINATOR_TLS_CA", text(&tls.ca)),
        ("COORDINATOR_TLS_NAME", tls.name.clone()),
    ];
    let given = variables.into_iter();
    Vec::from_iter(given.filter_map(|(name, value)| Some((name, value?))))
}
