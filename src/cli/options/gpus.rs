//! `-n gpu`: how many GPUs this host's tasks can use.

use std::path::Path;
use std::{env, fs};

/// Schedulers give a job its share of a host's GPUs through these.
const VARIABLES: [&str; 3] = [
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
];

pub fn count() -> Result<usize, String> {
    for name in VARIABLES {
        if let Ok(list) = env::var(name) {
            return match listed(&list) {
                0 => Err(format!("{name} leaves this host no GPU")),
                count => Ok(count),
            };
        }
    }
    match device_files(Path::new("/dev")) {
        0 => Err(format!(
            "no GPU was found: there is no /dev/nvidia0 or the like, and none of {} is set",
            VARIABLES.join(", ")
        )),
        count => Ok(count),
    }
}

/// CUDA stops at the first entry that names no device, such as -1.
fn listed(list: &str) -> usize {
    let is_device = |entry: &&str| {
        entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    list.split(',').map(str::trim).take_while(is_device).count()
}

/// A container has the files of only its own GPUs, under their numbers on the host.
fn device_files(directory: &Path) -> usize {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    let is_gpu = |file: &fs::DirEntry| {
        let name = file.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    files.filter(is_gpu).count()
}
