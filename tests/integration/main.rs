//! Tests over real sockets and real processes, through the public API and the binary.

mod support;

mod access;
mod any_error;
#[cfg(feature = "cli")]
mod attaching;
#[cfg(all(feature = "cli", feature = "state-dir"))]
mod bad_disks;
mod barriers;
#[cfg(feature = "cli")]
mod behind_relays;
mod bulk;
#[cfg(all(feature = "cli", feature = "state-dir"))]
mod cancels;
mod chaos;
mod collectives;
#[cfg(feature = "cli")]
mod command_line;
#[cfg(feature = "cli")]
mod defaults;
#[cfg(feature = "cli")]
mod evicting;
#[cfg(feature = "cli")]
mod examples;
mod failure;
mod first_contact;
mod generations;
mod hangs;
mod history;
mod hosts;
mod limits;
#[cfg(feature = "cli")]
mod lock_command;
mod locks;
#[cfg(feature = "cli")]
mod looking_in;
mod membership;
mod node_front;
#[cfg(feature = "cli")]
mod operating;
mod outliving;
#[cfg(feature = "cli")]
mod overlaps;
mod processes;
mod recovery;
mod reference;
mod relays;
#[cfg(all(feature = "cli", feature = "tls"))]
mod release_0_2_0;
mod replacing;
#[cfg(feature = "cli")]
mod restarts;
mod resume;
#[cfg(feature = "cli")]
mod run;
#[cfg(feature = "cli")]
mod run_torch;
#[cfg(all(feature = "cli", feature = "state-dir"))]
mod samples;
#[cfg(all(feature = "cli", feature = "state-dir"))]
mod samples_of_hosts;
#[cfg(feature = "cli")]
mod scripts;
mod sentinel;
#[cfg(feature = "cli")]
mod settings;
mod shared_reads;
#[cfg(feature = "cli")]
mod signalled;
mod slow_links;
#[cfg(all(feature = "cli", feature = "state-dir"))]
mod state_dir;
mod status_text;
#[cfg(feature = "cli")]
mod stopping;
mod store;
#[cfg(feature = "cli")]
mod supervising;
#[cfg(feature = "cli")]
mod system_limits;
mod tcpstore;
#[cfg(feature = "cli")]
mod terminal;
#[cfg(all(feature = "cli", feature = "tls"))]
mod tls;
#[cfg(feature = "cli")]
mod torchrun;
