//! The directory itself, which one coordinator at a time may have.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Result, error};
use crate::sys::mounts::{Mount, mount_of};
use crate::transport::deadline::Deadline;
use crate::transport::fork::Listed;
use crate::transport::interrupt;

const LOCK: &str = "lock";
/// Each standby holds a shared lock on it.
const STANDBY: &str = "standby";
const RESERVE: &str = "reserve";
pub const DATABASE: &str = "state.sqlite";
pub const LOG: &str = "state.sqlite-wal";
pub const TALLY: &str = "commits";
pub const DRAFT: &str = "draft.sqlite";

/// Space that is given up when the disk is full, so that barriers and deletes can still be saved.
const RESERVE_BYTES: usize = 1 << 20;
/// A coordinator that was killed a moment ago may not have let go yet.
const PREDECESSORS_EXIT: Duration = Duration::from_secs(1);
const LOCK_INTERVAL: Duration = Duration::from_millis(50);

/// It is locked until this is dropped, or the process ends. A process that is frozen keeps it.
pub struct Directory {
    path: PathBuf,
    /// The program may change its working directory.
    absolute: PathBuf,
    lock: Listed<File>,
}

impl Drop for Directory {
    /// A close would not free it while a forked child has the descriptor too.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

/// Opens a file for writing that only its owner can read.
pub fn private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options.open(path)
}

impl Directory {
    /// Makes it if need be. If another coordinator has it, a standby waits, and any other gets `AlreadyExists`.
    pub fn lock(path: &Path, is_standby: bool) -> Result<Directory> {
        let unusable = |cause: io::Error| error!(InvalidArgument, "{cause}");
        let mut builder = DirBuilder::new();
        builder
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(unusable)?;
        check_is_ours(path).map_err(unusable)?;
        mount_of(path).map_or(Ok(()), |mount| check_mount(&mount))?;
        let lock = Listed::new(private_file(&path.join(LOCK)).map_err(unusable)?);

        let try_lock = |until: Instant| match lock.try_lock() {
            Ok(()) => Some(Ok(())),
            Err(TryLockError::Error(cause)) => {
                Some(Err(error!(InvalidArgument, "it cannot be locked: {cause}")))
            }
            Err(TryLockError::WouldBlock) => {
                thread::sleep(
                    until
                        .saturating_duration_since(Instant::now())
                        .min(LOCK_INTERVAL),
                );
                None
            }
        };
        let mut deadline = Deadline::after(PREDECESSORS_EXIT);
        let mut _sign = None;
        loop {
            match interrupt::wait_until(Deadline::after(LOCK_INTERVAL), try_lock)? {
                Some(outcome) => break outcome?,
                None if !deadline.has_passed() => {}
                None if is_standby => {
                    crate::logging::info!("standing by until {} is free", path.display());
                    deadline = Deadline::NEVER;
                    // It is only for the status, so a standby does without.
                    let file = private_file(&path.join(STANDBY)).ok().map(Listed::new);
                    _sign = file.filter(|file| file.lock_shared().is_ok());
                }
                None => {
                    return Err(error!(
                        AlreadyExists,
                        "another coordinator has it; to wait for that one to end, be a standby (--standby)"
                    ));
                }
            }
        }
        Ok(Directory {
            absolute: path::absolute(path).map_err(unusable)?,
            path: path.to_owned(),
            lock,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_standby(&self) -> bool {
        let file = File::options()
            .write(true)
            .open(self.absolute.join(STANDBY));
        // A lock that this gets must not last in a forked child.
        file.is_ok_and(|file| {
            matches!(
                file.try_lock().map(|()| file.unlock()),
                Err(TryLockError::WouldBlock)
            )
        })
    }

    /// Fails if a successor would not find what is written from now on.
    pub fn check_is_present(&self) -> Result<()> {
        let id = |file: fs::Metadata| (file.dev(), file.ino());
        let named = fs::metadata(self.absolute.join(LOCK)).map(id).ok();
        if named == Some(id(self.lock.metadata()?)) && self.absolute.join(DATABASE).exists() {
            return Ok(());
        }
        Err(error!(Unavailable, "it has been removed or moved"))
    }

    /// The root of a volume may be another user's. The files are private all the same.
    pub fn make_private(&self) {
        let _ = fs::set_permissions(&self.path, Permissions::from_mode(0o700));
    }

    /// Returns whether the disk has taken it.
    pub fn take_reserve(&self) -> bool {
        let path = self.path.join(RESERVE);
        if path
            .metadata()
            .is_ok_and(|file| file.len() == RESERVE_BYTES as u64)
        {
            return true;
        }
        // A file system may compress zeros away.
        let bytes = Vec::from_iter((0..RESERVE_BYTES / 8).flat_map(|_| rand::random::<[u8; 8]>()));
        let written = private_file(&path).and_then(|mut file| {
            file.write_all(&bytes)?;
            file.sync_all()
        });
        written.inspect_err(|_| self.give_up_reserve()).is_ok()
    }

    pub fn give_up_reserve(&self) {
        let _ = fs::remove_file(self.path.join(RESERVE));
    }
}

/// Refuses a file system whose locks do not hold between hosts, since two coordinators could then serve at once.
fn check_mount(mount: &Mount) -> Result<()> {
    const OBJECT_STORES: [&str; 6] = [
        "s3fs",
        "gcsfuse",
        "mountpoint-s3",
        "goofys",
        "rclone",
        "blobfuse",
    ];
    const LOCAL_LOCKS: [&str; 5] = [
        "nolock",
        "localflock",
        "local_lock=all",
        "local_lock=flock",
        "local_lock=posix",
    ];
    let is_named = |name: &str| mount.kind.contains(name) || mount.source.starts_with(name);
    let fault = if mount.kind == "nfs" && !mount.options.contains("vers=4") {
        "NFS before version 4".to_owned()
    } else if mount.kind.starts_with("fuse") && OBJECT_STORES.into_iter().any(is_named) {
        "an object store".to_owned()
    } else if let Some(option) = mount.options.split(',').find(|it| LOCAL_LOCKS.contains(it)) {
        format!("a mount with {option}")
    } else {
        return Ok(());
    };
    Err(error!(
        InvalidArgument,
        "it is on {fault}, whose locks would let two coordinators serve at once; use a local disk, or NFSv4 with locks"
    ))
}

/// A mistyped path must not make somebody's home the coordinator's.
fn check_is_ours(path: &Path) -> io::Result<()> {
    let mut foreign = None;
    for file in fs::read_dir(path)? {
        let name = file?.file_name();
        if name == DATABASE {
            return Ok(());
        }
        if ![LOCK, STANDBY, RESERVE, LOG, TALLY, DRAFT, "lost+found"]
            .iter()
            .any(|ours| name == *ours)
        {
            foreign = Some(name);
        }
    }
    match foreign {
        Some(name) => Err(io::Error::other(format!(
            "it holds no coordinator's state, but other files, such as {name:?}; give a new or empty directory"
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_whose_locks_are_local_is_refused() {
        for (line, is_safe) in [
            ("ext4 /dev/sda rw", true),
            ("nfs4 n1:/x rw,vers=4.2,local_lock=none", true),
            ("lustre n1:/x rw,flock", true),
            ("fuse.ceph-fuse ceph-fuse rw", true),
            ("nfs n1:/x rw,vers=3", false),
            ("nfs4 n1:/x rw,vers=4.2,local_lock=flock", false),
            ("lustre n1:/x rw,localflock", false),
            ("fuse.gcsfuse bucket rw", false),
            ("fuse mountpoint-s3 rw", false),
        ] {
            let fields = Vec::from_iter(line.split(' ').map(str::to_owned));
            let [kind, source, options] = fields.try_into().unwrap();
            let verdict = check_mount(&Mount {
                kind,
                source,
                options,
            });
            assert_eq!(verdict.is_ok(), is_safe, "{line}");
        }
    }

    #[test]
    fn a_copy_of_the_descriptor_does_not_keep_the_directory() {
        let path = std::env::temp_dir().join(format!("directory-{}", rand::random::<u64>()));
        let directory = Directory::lock(&path, false).unwrap();
        let _as_in_a_forked_child = directory.lock.try_clone().unwrap();
        drop(directory);
        let again = Directory::lock(&path, false).map(drop);
        fs::remove_dir_all(path).unwrap();
        again.unwrap();
    }
}
