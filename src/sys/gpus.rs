//! The GPUs that this process may open, whatever variables then hide.

use std::fs;
use std::path::Path;

use rustix::fs::{Access, access};

use super::processes::field;

/// A container's or a scheduler's device rules count too.
fn can_open(path: impl AsRef<Path>) -> bool {
    access(path.as_ref(), Access::READ_OK | Access::WRITE_OK).is_ok()
}

/// `None` if the host shows no such device at all. A container has only its own, under their numbers on the host.
pub fn nvidia() -> Option<usize> {
    let is_gpu = |file: &fs::DirEntry| {
        let name = file.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let files = Vec::from_iter(fs::read_dir("/dev").ok()?.flatten().filter(is_gpu));
    (!files.is_empty()).then(|| files.iter().filter(|file| can_open(file.path())).count())
}

/// `None` if the driver does not list them.
pub fn amd() -> Option<usize> {
    let is_usable = |node: &fs::DirEntry| {
        let properties = fs::read_to_string(node.path().join("properties")).unwrap_or_default();
        // The processors are nodes too.
        field(&properties, "simd_count ").is_some_and(|count| count != "0")
            && field(&properties, "drm_render_minor ")
                .is_some_and(|minor| can_open(format!("/dev/dri/renderD{minor}")))
    };
    let nodes = fs::read_dir("/sys/class/kfd/kfd/topology/nodes").ok()?;
    Some(nodes.flatten().filter(is_usable).count())
}
