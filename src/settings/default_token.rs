//! The token that both ends use when they are given none.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::{Result, error};
use crate::protocol::token::{Token, generate_token};
use crate::sys::private;
use crate::text::read_line_file;

const FILE_NAME: &str = ".coordinator-token";

/// Reads this user's token, which it makes at first need.
pub fn default_token() -> Result<Token> {
    let path = path()?;
    if fs::metadata(&path).is_ok_and(|found| !private::is_private(&found)) {
        return Err(error!(
            InvalidArgument,
            "the token file {} is another user's, or others can use it; remove it to get a new one, or name a file \
             in COORDINATOR_TOKEN_FILE",
            path.display()
        ));
    }
    Token::new(&read_line_file(&path, "token")?)
}

/// Without a home to write in, the processes of one host can still share a token.
fn path() -> Result<PathBuf> {
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    if let Some(path) = home.and_then(|home| ensure_in(&home).ok()) {
        return Ok(path);
    }
    let made = private::make_directory().and_then(|directory| ensure_in(&directory));
    made.map_err(|cause| {
        error!(
            InvalidArgument,
            "cannot keep a token in ~/{FILE_NAME}, nor in {}: {cause}; give one in COORDINATOR_TOKEN_FILE or \
             COORDINATOR_TOKEN",
            private::directory().display()
        )
    })
}

fn ensure_in(directory: &Path) -> io::Result<PathBuf> {
    let path = directory.join(FILE_NAME);
    if path.try_exists()? {
        return Ok(path);
    }
    // A link gives the name only to a whole file, and only to the first of many, also on NFS.
    let draft = directory.join(format!("{FILE_NAME}.{}", &generate_token()[..12]));
    let mut file = private::create_file(&draft)?;
    let linked = writeln!(file, "{}", generate_token())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, &path));
    let _ = fs::remove_file(&draft);
    match linked {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(path),
    }
}
