//! Whether a coordinator's clients may hold locks from another that they found in the same place.
//!
//! Beyond loopback, that one may have been on any host. On this host it has left two signs, either of which can be
//! missing: a file that only a clean stop removes, and what the kernel remembers of its connections.

use std::fs;
use std::path::{self, Path, PathBuf};

use crate::protocol::fingerprint;
use crate::sys::{private, sockets};
use crate::transport::address::Address;

/// Where clients look for a coordinator: at a fixed port, in an address file, or both.
#[derive(Default)]
pub struct Place {
    pub may_have_predecessor: bool,
    marks: Vec<PathBuf>,
}

impl Place {
    /// Call it before listening, since a new coordinator's own clients would count.
    pub fn look_at(address: &Address, address_file: Option<&Path>) -> Place {
        let mut place = Place::default();
        if address.port != 0 {
            place.may_have_predecessor =
                !address.is_loopback() || sockets::has_had_clients(address.port);
            place.add_mark(format!("port-{}", address.port));
        }
        if let Some(file) = address_file.and_then(|file| path::absolute(file).ok()) {
            place.may_have_predecessor |= file.exists();
            place.add_mark(format!(
                "file-{:x}",
                fingerprint([file.as_os_str().as_encoded_bytes()])
            ));
        }
        place
    }

    fn add_mark(&mut self, name: String) {
        let mark = private::directory().join("served").join(name);
        self.may_have_predecessor |= mark.exists();
        self.marks.push(mark);
    }

    /// Leaves a sign for a successor. A host with nowhere to write has only the kernel's.
    pub fn take(&self) {
        for mark in &self.marks {
            let directory =
                private::make_directory().and_then(|it| fs::create_dir_all(it.join("served")));
            let _ = directory.and_then(|()| fs::write(mark, ""));
        }
    }

    /// Call it at a stop after which nobody trusts a lock.
    pub fn leave(&self) {
        for mark in &self.marks {
            let _ = fs::remove_file(mark);
        }
    }
}
