//! The flags for TLS, which a coordinator and a client share.

use std::path::{self, PathBuf};

use clap::Args;
use serde::{Deserialize, Serialize};

use super::settings::{is_set, variable};
use crate::cli::exit::{Failure, Outcome};
use crate::text::tidy;
use crate::{CoordinatorBuilder, StoreBuilder};

#[derive(Args, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TlsFlags {
    /// Encrypt every connection. Both ends must; without certificates it needs a token [default: $COORDINATOR_TLS]
    #[arg(long, help_heading = "TLS")]
    tls: bool,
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

/// The two builders have the same methods, but no trait in common.
macro_rules! apply {
    ($flags:expr, $builder:ident) => {
        if $flags.is_on() {
            $builder = $builder.tls(true);
        }
        if let Some(path) = &$flags.tls_cert {
            $builder = $builder.tls_cert(path);
        }
        if let Some(path) = &$flags.tls_key {
            $builder = $builder.tls_key(path);
        }
        if let Some(path) = &$flags.tls_ca {
            $builder = $builder.tls_ca(path);
        }
    };
}

impl TlsFlags {
    pub fn is_on(&self) -> bool {
        *self != TlsFlags::default()
    }

    pub fn has_certificates(&self) -> bool {
        let all = self.with_variables();
        all.tls_ca.is_some() || all.tls_cert.is_some()
    }

    pub fn for_coordinator(&self, mut builder: CoordinatorBuilder) -> CoordinatorBuilder {
        apply!(self, builder);
        builder
    }

    pub fn for_client(&self, mut builder: StoreBuilder) -> StoreBuilder {
        apply!(self, builder);
        match &self.tls_name {
            Some(name) => builder.tls_name(name),
            None => builder,
        }
    }

    /// That of a coordinator's status page, which is encrypted only with a certificate.
    pub fn scheme(&self) -> &'static str {
        match self.with_variables().tls_cert {
            Some(_) => "https",
            None => "http",
        }
    }

    /// With the variables in place of absent flags, and with paths that hold in any directory.
    pub fn with_variables(&self) -> TlsFlags {
        let text = |name| variable(name).map(|value| tidy(&value).to_owned());
        let file = |flag: &Option<PathBuf>, name| {
            let given = flag.clone().or(text(name).map(PathBuf::from))?;
            Some(path::absolute(&given).unwrap_or(given))
        };
        TlsFlags {
            tls: self.tls || is_set("COORDINATOR_TLS"),
            tls_cert: file(&self.tls_cert, "COORDINATOR_TLS_CERT"),
            tls_key: file(&self.tls_key, "COORDINATOR_TLS_KEY"),
            tls_ca: file(&self.tls_ca, "COORDINATOR_TLS_CA"),
            tls_name: self.tls_name.clone().or(text("COORDINATOR_TLS_NAME")),
        }
    }

    /// Checks that the tasks of a `run` could trust the coordinator that it holds.
    pub fn check_for_own_coordinator(&self) -> Outcome {
        let all = self.with_variables();
        let fault = if all.tls_ca.is_some() != all.tls_name.is_some() {
            "`run` needs --tls-ca and --tls-name together, since its tasks reach the coordinator by \
             an IP address; give a name that the coordinator's certificate is for"
        } else if all.tls_ca.is_some() && all.tls_cert.is_none() {
            "with --tls-ca, `run` needs a certificate for its coordinator (--tls-cert, --tls-key)"
        } else {
            return Ok(());
        };
        Err(Failure::Usage(fault.to_owned()))
    }

    /// The flags with which a client would connect as this end does, each after a space.
    pub fn as_arguments(&self) -> String {
        let mut arguments = String::new();
        for (name, value) in self.variables_of_tasks() {
            arguments += &match name.strip_prefix("COORDINATOR_TLS_") {
                Some(flag) => format!(" --tls-{} {value}", flag.to_lowercase()),
                None => " --tls".to_owned(),
            };
        }
        arguments
    }

    /// What `run` hands to its tasks.
    pub fn variables_of_tasks(&self) -> Vec<(&'static str, String)> {
        let all = self.with_variables();
        let text = |file: &Option<PathBuf>| file.as_ref().map(|path| path.display().to_string());
        let variables = [
            ("COORDINATOR_TLS", all.is_on().then(|| "1".to_owned())),
            ("COORDINATOR_TLS_CERT", text(&all.tls_cert)),
            ("COORDINATOR_TLS_KEY", text(&all.tls_key)),
            ("COORDINATOR_TLS_CA", text(&all.tls_ca)),
            ("COORDINATOR_TLS_NAME", all.tls_name),
        ];
        let given = variables.into_iter();
        Vec::from_iter(given.filter_map(|(name, value)| Some((name, value?))))
    }
}
