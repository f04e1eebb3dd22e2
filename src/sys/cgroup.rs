//! The control groups whose limits bind this process.

use std::fs;
use std::path::{Path, PathBuf};

/// The directories of this process's group for `controller`, and of every group above it.
pub fn directories(controller: &str) -> Vec<PathBuf> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    find(
        &read("/proc/self/cgroup"),
        &read("/proc/self/mountinfo"),
        controller,
    )
}

/// The number that a kernel's file holds. A limit of `max` gives `None`.
pub fn number_in(path: impl AsRef<Path>) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// A host may have both versions, and only the one that holds the controller has its files.
fn find(memberships: &str, mounts: &str, controller: &str) -> Vec<PathBuf> {
    let lists = |names: &str| names.split(',').any(|name| name == controller);
    let mut directories = Vec::new();
    for membership in memberships.lines() {
        let [_, controllers, group] = Vec::from_iter(membership.splitn(3, ':'))[..] else {
            continue;
        };
        for mount in mounts.lines() {
            let [_, _, _, root, point, .., kind, _, options] = Vec::from_iter(mount.split(' '))[..]
            else {
                continue;
            };
            let is_its_hierarchy = match kind {
                "cgroup" => lists(controllers) && lists(options),
                "cgroup2" => controllers.is_empty(),
                _ => false,
            };
            // A container may have only its own part of the tree mounted.
            if is_its_hierarchy && let Ok(below) = Path::new(group).strip_prefix(root) {
                directories.extend(below.ancestors().map(|path| Path::new(point).join(path)));
            }
        }
    }
    directories
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_found_in_both_versions_and_in_containers() {
        let v2 = "30 23 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        let v1 = "37 36 0:33 / /cg/cpu rw - cgroup cgroup rw,cpu\n\
                  40 36 0:36 /docker/ab /cg/memory rw - cgroup cgroup rw,memory";
        let cases: [(&str, &str, &[&str]); 4] = [
            ("0::/job/step", v2, &["/cg/job/step", "/cg/job", "/cg"]),
            ("0::/", v2, &["/cg"]),
            (
                "4:memory:/docker/ab/x\n1:cpu:/y",
                v1,
                &["/cg/memory/x", "/cg/memory"],
            ),
            ("4:memory:/elsewhere", v1, &[]),
        ];
        for (memberships, mounts, expected) in cases {
            let expected = Vec::from_iter(expected.iter().map(PathBuf::from));
            assert_eq!(find(memberships, mounts, "memory"), expected);
        }
    }
}
