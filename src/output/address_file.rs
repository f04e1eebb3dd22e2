//! The file in which `serve` and `run` leave their address for as long as they listen.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process;

use crate::error::{Result, error};
use crate::sys::host_name;

/// Removes the file when dropped, unless a successor has replaced it.
pub struct AddressFile {
    path: PathBuf,
    /// Kept open, so that no successor's file gets its inode. A link or a device has none, and stays.
    own: Option<File>,
}

impl AddressFile {
    pub fn write(path: &Path, address: SocketAddr) -> Result<AddressFile> {
        let line = if address.ip().is_unspecified() {
            format!("{}:{}\n", host_name(), address.port())
        } else {
            format!("{address}\n")
        };
        let own = write_atomically(path, &line).map_err(|cause| {
            let path = path.display();
            error!(Unavailable, "cannot write the address file {path}: {cause}")
        })?;
        let path = path.to_owned();
        Ok(AddressFile { path, own })
    }

    fn is_at(&self, path: &Path) -> bool {
        let own = self.own.as_ref().map(File::metadata);
        match (own, fs::symlink_metadata(path)) {
            (Some(Ok(own)), Ok(found)) => own.dev() == found.dev() && own.ino() == found.ino(),
            _ => false,
        }
    }
}

impl Drop for AddressFile {
    fn drop(&mut self) {
        let aside = temporary(&self.path);
        if !self.is_at(&self.path) || fs::rename(&self.path, &aside).is_err() {
            return;
        }
        // A successor may have written just between the look and the move.
        if !self.is_at(&aside) {
            let _ = fs::hard_link(&aside, &self.path);
        }
        // NFS would keep a file that is still open, under another name.
        self.own = None;
        let _ = fs::remove_file(aside);
    }
}

fn temporary(path: &Path) -> PathBuf {
    path.with_added_extension(format!("{}.tmp", process::id()))
}

/// Returns the file, if it made one.
fn write_atomically(path: &Path, text: &str) -> io::Result<Option<File>> {
    // A rename would replace /dev/stdout or a named pipe rather than write to it.
    if fs::metadata(path).is_ok_and(|target| !target.is_file()) || path.is_symlink() {
        return fs::write(path, text).map(|()| None);
    }
    let temporary = temporary(path);
    fs::write(&temporary, text)?;
    let file = File::open(&temporary);
    let renamed = fs::rename(&temporary, path);
    if renamed.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    renamed.map(|()| file.ok())
}
