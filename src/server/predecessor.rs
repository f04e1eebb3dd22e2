//! Whether a coordinator's clients may hold locks from another that they found in the same place.
//!
//! Beyond loopback, that one may have been on any host. On this host it has left a mark: an empty file while it ran,
//! and after a stop the date until which its locks may be trusted. Without one, as under another `TMPDIR`, the
//! kernel still remembers its connections.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::protocol::fingerprint;
use crate::sys::{private, sockets};
use crate::transport::address::Address;

/// That of the runs which commands find with no address. Several may run at once, so it holds only dates.
const RUNS: &str = "runs";
/// For how long the kernel may remember a coordinator's connections. Any that it has later are another's.
const KERNELS_MEMORY: Duration = Duration::from_secs(120);

/// Where clients look for a coordinator: at a fixed port, in an address file, or among the user's runs.
#[derive(Default)]
pub struct Place {
    pub may_have_predecessor: bool,
    marks: Vec<String>,
    is_run: bool,
}

impl Place {
    /// Call it before listening, since a new coordinator's own clients would count.
    pub fn look_at(address: &Address, address_file: Option<&Path>, is_run: bool) -> Place {
        let mut place = Place {
            may_have_predecessor: is_run && may_be_trusted(RUNS) == Some(true),
            marks: Vec::new(),
            is_run,
        };
        if address.port != 0 {
            let mark = mark_of_port(address.port);
            place.may_have_predecessor |= !address.is_loopback()
                || may_be_trusted(&mark).unwrap_or_else(|| sockets::has_had_clients(address.port));
            place.marks.push(mark);
        }
        if let Some(file) = address_file.and_then(|file| path::absolute(file).ok()) {
            let mark = format!(
                "file-{:x}",
                fingerprint([file.as_os_str().as_encoded_bytes()])
            );
            place.may_have_predecessor |= file.exists() || may_be_trusted(&mark) == Some(true);
            place.marks.push(mark);
        }
        place
    }

    /// `port` is the one that it has got.
    pub fn take(&self, port: u16) {
        // If the system chose the port, an earlier coordinator's mark there would pass for this one's.
        if !self.marks.contains(&mark_of_port(port))
            && may_be_trusted(&mark_of_port(port)) == Some(false)
        {
            let _ = fs::remove_file(path_of(&mark_of_port(port)));
        }
        self.marks.iter().for_each(|mark| write(mark, ""));
    }

    pub fn leave(&self, trust_left: Duration) {
        for mark in &self.marks {
            // There is no end to the names of files, so theirs must not pile up.
            if trust_left.is_zero() && mark.starts_with("file-") {
                let _ = fs::remove_file(path_of(mark));
            } else {
                write_date(mark, trust_left);
            }
        }
        if self.is_run && !trust_left.is_zero() {
            mark_end_of_run(trust_left);
        }
    }
}

/// Says that a run's coordinator has gone, whose locks may be trusted for so much longer.
pub fn mark_end_of_run(trust_left: Duration) {
    write_date(RUNS, trust_left);
}

fn mark_of_port(port: u16) -> String {
    format!("port-{port}")
}

fn path_of(mark: &str) -> PathBuf {
    private::directory().join("served").join(mark)
}

fn date() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Whether the locks of the coordinator that left this mark may be, or `None` if there is no recent mark.
fn may_be_trusted(mark: &str) -> Option<bool> {
    private::check_directory(&private::directory()).ok()?;
    let Ok(end) = fs::read_to_string(path_of(mark)).ok()?.parse::<u128>() else {
        return Some(true);
    };
    let now = date();
    (end > now.saturating_sub(KERNELS_MEMORY).as_millis()).then_some(end > now.as_millis())
}

fn write_date(mark: &str, from_now: Duration) {
    write(
        mark,
        &date().saturating_add(from_now).as_millis().to_string(),
    );
}

/// A host with nowhere to write has only the kernel's signs.
fn write(mark: &str, text: &str) {
    let directory = private::make_directory().and_then(|it| fs::create_dir_all(it.join("served")));
    let _ = directory.and_then(|()| fs::write(path_of(mark), text));
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_earlier_coordinators_mark_does_not_hide_a_later_ones_clients() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let look = |port| Place::look_at(&Address::new("127.0.0.1", port), None, false);

        look(port).leave(Duration::ZERO);
        assert!(!look(port).may_have_predecessor);
        look(0).take(port);
        assert!(look(port).may_have_predecessor);

        let long_ago = date() - 2 * KERNELS_MEMORY;
        write(&mark_of_port(port), &long_ago.as_millis().to_string());
        assert!(look(port).may_have_predecessor);
    }
}
