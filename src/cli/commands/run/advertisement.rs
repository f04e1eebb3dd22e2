//! What tells this user's other commands where a run's coordinator is.

use std::path::Path;

use super::Run;
use super::site::Site;
use crate::Coordinator;
use crate::cli::discovery::runs::{Entry, Listing, local_address};
use crate::cli::exit::Outcome;
use crate::cli::options::tls;
use crate::output::address_file::AddressFile;

/// Its files are removed when it is dropped.
#[derive(Default)]
pub struct Advertisement {
    listing: Option<Listing>,
    _address_file: Option<AddressFile>,
}

impl Advertisement {
    /// Those that must go even if `run` is killed.
    pub fn files(&self) -> Vec<&Path> {
        Vec::from_iter(self.listing.iter().map(|it| it.path.as_path()))
    }
}

impl Run {
    /// The job runs all the same if the listing cannot be written.
    pub(super) fn advertise(
        &self,
        coordinator: &Coordinator,
        site: &Site,
        token_file: Option<&Path>,
    ) -> Outcome<Advertisement> {
        let program = self.program.join(" ".as_ref()).display().to_string();
        let (no_auth, tls) = (site.token().is_none(), &site.access.tls);
        let entry = Entry::new(
            coordinator.address(),
            program,
            token_file,
            no_auth,
            tls.clone(),
        );
        let listing = Listing::add(&entry);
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
        if no_auth {
            command += " --no-auth";
        }
        log::info!("to look in: {command}{}", tls::as_arguments(tls));
        Ok(Advertisement {
            listing: listing.ok(),
            _address_file: address_file,
        })
    }
}
