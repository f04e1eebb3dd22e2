//! What the kernel says of this host and its processes. No other module reads `/proc` or `/sys`.

pub mod ancestors;
mod cgroup;
#[cfg(feature = "cli")]
pub mod descendants;
#[cfg(feature = "cli")]
pub mod descriptors;
#[cfg(feature = "cli")]
pub mod family;
#[cfg(feature = "cli")]
pub mod gpus;
pub mod memory;
pub mod mounts;
pub mod private;
pub mod processes;
#[cfg(feature = "cli")]
pub mod signals;
pub mod sockets;
pub mod threads;
#[cfg(feature = "cli")]
pub mod usage;

/// This host's name, from the kernel. It involves no look-up.
pub fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}
