//! The mount that a path is on.

use std::fs;
use std::path::Path;

#[derive(Debug, PartialEq)]
pub struct Mount {
    /// Such as `ext4` or `fuse.s3fs`.
    pub kind: String,
    pub source: String,
    /// Those of the file system, with commas between.
    pub options: String,
}

/// Returns `None` if the kernel does not say.
pub fn mount_of(path: &Path) -> Option<Mount> {
    let table = fs::read("/proc/self/mountinfo").ok()?;
    find(&String::from_utf8_lossy(&table), &path.canonicalize().ok()?)
}

/// Of two mounts at one point, the later hides the earlier.
fn find(table: &str, path: &Path) -> Option<Mount> {
    let covering = table.lines().filter_map(|line| {
        let (place, system) = line.split_once(" - ")?;
        let point = place.split(' ').nth(4)?.replace("\\040", " ");
        path.starts_with(&point).then_some((point.len(), system))
    });
    let (_, system) = covering.max_by_key(|(depth, _)| *depth)?;
    let mut fields = system.split(' ').map(str::to_owned);
    Some(Mount {
        kind: fields.next()?,
        source: fields.next()?,
        options: fields.next()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deepest_and_latest_mount_counts() {
        let table = "1 0 8:1 / / rw - ext4 /dev/sda rw\n\
            2 1 0:1 / /my\\040data rw shared:1 - autofs map rw\n\
            3 2 0:2 / /my\\040data rw - nfs n1:/data rw,vers=3\n";
        let kind = |path: &str| find(table, path.as_ref()).unwrap().kind;
        assert_eq!(
            [kind("/my data/job"), kind("/my database")],
            ["nfs", "ext4"]
        );
    }
}
