//! Files and a directory that only this user can read.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

pub fn temp_dir() -> PathBuf {
    or_tmp(std::env::temp_dir())
}

/// An empty `TMPDIR` counts as none, and not as the working directory.
fn or_tmp(named: PathBuf) -> PathBuf {
    if named.as_os_str().is_empty() {
        return "/tmp".into();
    }
    named
}

/// This user's directory on this host. It may not exist.
pub fn directory() -> PathBuf {
    temp_dir().join(format!("coordinator-{}", geteuid().as_raw()))
}

/// Makes [`directory`] if it is missing.
pub fn make_directory() -> io::Result<PathBuf> {
    let directory = directory();
    match DirBuilder::new().mode(0o700).create(&directory) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => check_directory(&directory).map(|()| directory),
    }
}

/// Anyone can make a directory of this name first, and would then choose what is in it.
pub fn check_directory(directory: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(directory)?;
    if found.is_dir() && is_private(&found) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "{} is not a directory that only this user can use",
        directory.display()
    )))
}

pub fn is_private(found: &Metadata) -> bool {
    found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0
}

/// Fails if the path exists.
pub fn create_file(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(0o600).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_tmpdir_is_not_the_working_directory() {
        assert_eq!(or_tmp("".into()), Path::new("/tmp"));
        assert_eq!(or_tmp("scratch".into()), Path::new("scratch"));
    }
}
