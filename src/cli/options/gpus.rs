//! `-n gpu`: how many GPUs this host's tasks can use, counted as PyTorch counts them.

use std::env;

use crate::sys::gpus;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// Where the devices cannot be counted, as under WSL, the variables are believed.
pub fn count() -> Result<usize, String> {
    let variable = |name| Some((name, env::var(name).ok()?));
    let (devices, lists) = match gpus::nvidia() {
        Some(devices) => (Some(devices), vec![variable(CUDA)]),
        // ROCm applies its own list first, and HIP's numbers count within that.
        None => (
            gpus::amd(),
            vec![
                variable(ROCR),
                variable(HIP).or(variable(CUDA).filter(|_| variable(ROCR).is_none())),
            ],
        ),
    };
    let mut count = devices;
    for (name, list) in lists.into_iter().flatten() {
        count = Some(listed(&list, count.unwrap_or(usize::MAX)));
        if count == Some(0) {
            return Err(format!("{name} leaves this host no GPU"));
        }
    }
    count.filter(|count| *count > 0).ok_or(format!(
        "no GPU was found: no /dev/nvidia0 or ROCm device can be opened, and none of {CUDA}, {HIP} and {ROCR} names one"
    ))
}

/// The list ends at the first entry that names no device, such as -1. One that names a device twice is void.
fn listed(list: &str, devices: usize) -> usize {
    let mut seen = Vec::new();
    for entry in list.split(',').map(str::trim) {
        // A process can use only one slice of a GPU.
        if entry.starts_with("MIG-") {
            return seen.len().max(1);
        }
        if seen.contains(&entry) {
            return 0;
        }
        if !entry.starts_with("GPU-") && !entry.parse().is_ok_and(|number: usize| number < devices)
        {
            break;
        }
        seen.push(entry);
    }
    seen.len().min(devices)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_counts_up_to_its_first_entry_that_is_no_device() {
        for (list, count) in [
            ("0,1,2,3,4,5", 4),
            ("3, 1", 2),
            ("1,7,2", 1),
            ("0,0", 0),
            ("0,-1,1", 1),
            ("", 0),
            ("GPU-a,GPU-b", 2),
            ("MIG-a,MIG-b", 1),
        ] {
            assert_eq!(listed(list, 4), count, "{list}");
        }
    }
}
