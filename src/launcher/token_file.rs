//! A run's private copy of its token, whose path its tasks get, so that printing their environment leaks nothing.

use std::fs;
use std::io::{self, Write};
use std::path::{self, PathBuf};

use crate::protocol::token::generate_token;
use crate::sys::private;

/// The file is removed when this is dropped.
pub struct TokenFile {
    token: String,
    /// `None` on a host with nowhere to write.
    pub path: Option<PathBuf>,
}

impl TokenFile {
    pub fn new(token: &str) -> TokenFile {
        let name = format!("coordinator-{}.token", &generate_token()[..12]);
        let mut file = TokenFile {
            token: token.to_owned(),
            path: path::absolute(private::temp_dir().join(name)).ok(),
        };
        if file.write_if_missing().is_err() {
            file.remove();
        }
        file
    }

    /// What gives a new process the token. An empty value unsets a variable that it would inherit.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        // A cleaner of old temporary files may have come by, in a job of many days.
        let (token, path) = match &self.path {
            Some(path) if self.write_if_missing().is_ok() => ("", path.display().to_string()),
            _ => (&*self.token, String::new()),
        };
        vec![
            ("COORDINATOR_TOKEN", token.to_owned()),
            ("COORDINATOR_TOKEN_FILE", path),
        ]
    }

    fn write_if_missing(&self) -> io::Result<()> {
        let path = self.path.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let is_whole = |found: fs::Metadata| private::is_private(&found) && found.len() > 0;
        if fs::symlink_metadata(path).is_ok_and(is_whole) {
            return Ok(());
        }
        writeln!(private::create_file(path)?, "{}", self.token)
    }

    fn remove(&mut self) {
        if let Some(path) = self.path.take() {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for TokenFile {
    fn drop(&mut self) {
        self.remove();
    }
}
