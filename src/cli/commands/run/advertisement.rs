//! What tells this user's other commands where a run's coordinator is.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::Run;
use super::site::Site;
use crate::Coordinator;
use crate::cli::discovery::runs::{Entry, Listing, local_address, temp_dir};
use crate::cli::exit::Outcome;
use crate::cli::options::tls;
use crate::output::address_file::AddressFile;
use crate::protocol::token::generate_token;

/// Its files are removed when it is dropped.
#[derive(Default)]
pub struct Advertisement {
    listing: Option<Listing>,
    token_file: Option<TokenFile>,
    _address_file: Option<AddressFile>,
}

impl Advertisement {
    /// Those that must go even if `run` is killed.
    pub fn files(&self) -> Vec<&Path> {
        let token_file = self.token_file.iter().map(|file| file.path.as_path());
        token_file
            .chain(self.listing.iter().map(|it| it.path.as_path()))
            .collect()
    }
}

impl Run {
    /// The job runs all the same if the listing or a fresh token's file cannot be written.
    pub(super) fn advertise(
        &self,
        coordinator: &Coordinator,
        site: &Site,
    ) -> Outcome<Advertisement> {
        let fresh_token = site.token.as_ref().filter(|_| site.token_file.is_none());
        let fresh_file = fresh_token.and_then(|token| TokenFile::create(token).ok());
        let fresh_path = fresh_file.as_ref().map(|file| file.path.as_path());
        let token_file = fresh_path.or(site.token_file.as_deref());

        let program = self.program.join(" ".as_ref()).display().to_string();
        let tls = site.tls.clone();
        let listing = Listing::add(&Entry::new(coordinator.address(), program, token_file, tls));
        let listing = listing.inspect_err(|cause| {
            log::warn!("commands will not find this run by themselves: {cause}");
        });
        // It comes after the listing, so that whoever reads the address can find the token.
        let address_file = self.settings.write_address_file(coordinator)?;

        let address = local_address(coordinator.address());
        let mut command = format!("coordinator status --address {address}");
        if let Some(path) = token_file.map(Path::display) {
            command += &format!(" --token-file {path}");
            if coordinator.http_address().is_some() {
                log::info!("for the page's password: coordinator token --viewer-key {path}");
            }
        }
        log::info!("to look in: {command}{}", tls::as_arguments(&site.tls));
        Ok(Advertisement {
            listing: listing.ok(),
            token_file: fresh_file,
            _address_file: address_file,
        })
    }
}

/// The fresh token, where only this user's `coordinator status` can read it.
struct TokenFile {
    path: PathBuf,
}

impl TokenFile {
    fn create(token: &str) -> io::Result<TokenFile> {
        let name = format!("coordinator-{}.token", &generate_token()[..12]);
        let path = temp_dir().join(name);
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        writeln!(file, "{token}")?;
        Ok(TokenFile { path })
    }
}

impl Drop for TokenFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
