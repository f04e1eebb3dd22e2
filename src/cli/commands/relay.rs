//! `coordinator relay`.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::Args;

use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::{DEFAULT_ADDRESS, DEFAULT_PORT, access_of};
use crate::cli::options::tls::TlsFlags;
use crate::environment::Vars;
use crate::output::address_file::AddressFile;
use crate::output::console;
use crate::sys::descriptors;
use crate::sys::signals::stop_signal;
use crate::text::Printable;
use crate::{Code, Error, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Relay {
    /// The coordinator, or another relay; with standbys, all their addresses, separated by commas
    #[arg(long, value_name = "UPSTREAM")]
    address: String,
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value_t = format!("{DEFAULT_ADDRESS}:{DEFAULT_PORT}"))]
    bind: String,
    /// Write its own HOST:PORT to this file, atomically, once listening, and remove it at the end
    #[arg(long, value_name = "PATH")]
    address_file: Option<PathBuf>,
    /// The token, which it proves upstream and asks of its clients [default: $COORDINATOR_TOKEN_FILE, or ~/.coordinator-token]
    #[arg(long, value_name = "PATH", help_heading = "Access")]
    token_file: Option<PathBuf>,
    /// Have no token, and admit anyone. The coordinator and the clients must have this flag too
    #[arg(long, conflicts_with = "token_file", help_heading = "Access")]
    no_auth: bool,
    #[command(flatten)]
    tls: TlsFlags,
    /// Its clients must have a certificate from an authority in this file, which a coordinator that demands certificates needs; --tls-ca is for the upstream's
    #[arg(long, value_name = "PATH", help_heading = "TLS")]
    tls_client_ca: Option<PathBuf>,
}

impl Relay {
    fn start(&self) -> Outcome<crate::Relay> {
        let vars = Vars::of_this_process();
        let access = access_of(self.token_file.as_deref(), self.no_auth, None, &self.tls)?;
        let upstream = Store::builder(&self.address).with_env()?.access(access);
        let mut builder = crate::Relay::builder(upstream).host_name(vars.host_name());
        if let Some(path) = &self.tls_client_ca {
            builder = builder.tls_client_ca(path);
        }
        Ok(builder.bind(&self.bind)?)
    }

    fn explained(&self, refusal: Error) -> Failure {
        let tls = self.tls.or(&Vars::of_this_process());
        let has_certificate = tls.is_ok_and(|tls| tls.cert.is_some());
        if refusal.code() != Code::Unauthenticated
            || !has_certificate
            || self.tls_client_ca.is_some()
        {
            return refusal.into();
        }
        Failure::Failed(format!(
            "{refusal}; a relay shows its certificate upstream only if it demands its own clients' (--tls-client-ca)"
        ))
    }

    pub fn run(self) -> Outcome {
        let is_stopped = stop_signal()?;
        console::write_in_background();
        descriptors::raise_limit();
        let relay = self.start()?;
        let (own, upstream) = (relay.address(), Printable(self.address.trim()));
        log::info!("listening on {own} as a relay to {upstream}");
        let write = |path| AddressFile::write(path, own);
        let _address_file = self.address_file.as_deref().map(write).transpose()?;
        while !is_stopped() {
            if let Some(refusal) = relay.refusal() {
                return Err(self.explained(refusal));
            }
            thread::sleep(POLL_INTERVAL);
        }
        relay.stop();
        log::info!("stopped; its clients wait for the next relay");
        Ok(())
    }
}
