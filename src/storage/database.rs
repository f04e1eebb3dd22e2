//! The saved state as one table of SQLite's. docs/dev/state-format.md is the specification.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::directory::{DATABASE, DRAFT, Directory, LOG, TALLY, private_file};
use super::rows::{self, Writer, damaged};
use crate::error::{Error, Result, error};
use crate::state::records::{Kind, Record, Source, Writes};

/// "CORD", in the header of the file.
const APPLICATION_ID: i32 = 0x434f_5244;
const FORMAT: i32 = 2;
/// The kind of the one record that is not the state's. It counts the commits.
const COMMITS: u8 = 0;
const PAGE_BYTES: u64 = 4096;
/// So many free pages are kept for later writes, and so many are given back in one step.
const SLACK_PAGES: u64 = 1024;
/// A step whose log fits into the directory's reserve.
const SMALL_STEP_PAGES: u64 = 64;
/// What the reserve is to a full disk, this is to `ulimit -f`.
const HEADROOM_BYTES: u64 = 256 << 10;

const SCHEMA: &str = "CREATE TABLE records (
    kind INTEGER NOT NULL, key BLOB NOT NULL, checksum INTEGER NOT NULL, fields BLOB NOT NULL,
    payload BLOB NOT NULL, UNIQUE (kind, key))";

pub struct Database {
    connection: Connection,
    /// It must close last, since closing any descriptor of a file drops SQLite's lock on it.
    file: File,
    commits: u64,
    /// Has that number too, written after each commit. SQLite takes a damaged log for one that a
    /// crash cut short, so only this shows that commits are gone.
    tally: Option<File>,
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Error {
        match cause.sqlite_error_code() {
            Some(ErrorCode::DiskFull | ErrorCode::TooBig) => error!(ResourceExhausted, "{cause}"),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => damaged(cause),
            Some(_) => error!(Unavailable, "{cause}"),
        }
    }
}

fn connect(path: &Path) -> Result<Connection> {
    // A relative path could begin with `file:`, and be taken for a URI.
    let connection = Connection::open_with_flags(
        std::path::absolute(path)?,
        // One thread has the connection at a time, and its mutex would cost a quarter of a restart.
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    // The log's index is then in this process's memory, and not in a mapped file that hosts cannot share.
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    Ok(connection)
}

fn pages(connection: &Connection, which: &str) -> Result<u64> {
    let mut statement = connection.prepare_cached(which)?;
    Ok(statement.query_row([], |row| row.get::<_, u32>(0))?.into())
}

/// Takes now the space that a commit's pages will need when they move from the log to the file.
/// Otherwise a full disk could leave a log that can be neither emptied nor added to.
fn make_room(file: &File, bytes: u64, headroom: u64) -> Result<()> {
    let length = file.metadata()?.len();
    if bytes <= length {
        return Ok(());
    }
    let limit = getrlimit(Resource::Fsize).current;
    if limit.is_some_and(|limit| bytes + headroom > limit) {
        return Err(error!(
            ResourceExhausted,
            "{DATABASE} has reached the limit on a file's size (ulimit -f)"
        ));
    }
    match fallocate(file, FallocateFlags::empty(), length, bytes - length) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(cause) => {
            // It may have taken a part.
            let _ = file.set_len(length);
            Err(error!(ResourceExhausted, "{cause}"))
        }
    }
}

impl Source for Database {
    fn last_kind(&self) -> Result<u8> {
        let query = "SELECT max(kind) FROM records";
        Ok(self.connection.query_row(query, [], |row| row.get(0))?)
    }

    fn read(&self, kind: Kind, visit: &mut dyn FnMut(Record<'_>) -> Result<()>) -> Result<()> {
        rows::read(&self.connection, kind as u8, visit)
    }
}

impl Database {
    fn at(path: &Path) -> Result<Database> {
        let file = File::options().write(true).open(path)?;
        Ok(Database {
            connection: connect(path)?,
            file,
            commits: 0,
            tally: None,
        })
    }

    /// Returns `None` for a new directory. Nothing is written until [`Database::accept`].
    pub fn open(directory: &Directory) -> Result<Option<Database>> {
        let path = directory.path().join(DATABASE);
        let has_log = directory.path().join(LOG).try_exists()?;
        let tally = match fs::read(directory.path().join(TALLY)) {
            Ok(bytes) => bytes.try_into().map_or(0, u64::from_be_bytes),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => 0,
            Err(cause) => return Err(cause.into()),
        };
        match path.metadata() {
            Ok(file) if file.len() < PAGE_BYTES => {
                return Err(damaged(format_args!(
                    "{DATABASE} has only {} bytes",
                    file.len()
                )));
            }
            Ok(_) => {}
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => return Err(cause.into()),
            Err(_) if has_log || tally > 0 => {
                return Err(damaged(format_args!("{DATABASE} is missing")));
            }
            Err(_) => return Ok(None),
        }
        let mut database = Database::at(&path)?;
        let connection = &database.connection;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log)?;
        let number = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        if number("application_id")? != APPLICATION_ID {
            return Err(error!(
                InvalidArgument,
                "its {DATABASE} is not a coordinator's"
            ));
        }
        let format = number("user_version")?;
        if format > FORMAT {
            return Err(error!(
                FailedPrecondition,
                "it has the format {format}, from a later release; this one reads only up to format {FORMAT}"
            ));
        }
        if format < 1 {
            return Err(damaged(format_args!("there is no format {format}")));
        }
        if connection.is_readonly("main")? {
            return Err(damaged("its header forbids writing"));
        }
        let verdict: String =
            connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            return Err(damaged(verdict));
        }
        database.check_index()?;
        database.commits = database.count_commits()?;
        if database.commits < tally {
            let lost = tally - database.commits;
            return Err(damaged(format_args!(
                "its last {lost} commits are missing from {LOG}"
            )));
        }
        Ok(Some(database))
    }

    fn count_commits(&self) -> Result<u64> {
        let mut count = None;
        rows::read(&self.connection, COMMITS, &mut |record| {
            count = record.fields.try_into().ok().map(u64::from_be_bytes);
            Ok(())
        })?;
        count.ok_or_else(|| damaged("it does not count its commits"))
    }

    /// The quick check does not compare the index with the table, and the full one looks up each row.
    fn check_index(&self) -> Result<()> {
        let hasher = RandomState::new();
        let digest = |source: &str| -> Result<u64> {
            let query = format!("SELECT rowid, kind, key FROM records {source}");
            let mut statement = self.connection.prepare(&query).map_err(damaged)?;
            let (mut rows, mut digest) = (statement.query([])?, 0);
            while let Some(row) = rows.next()? {
                let key = row.get_ref(2)?.as_blob().map_err(damaged)?;
                digest ^= hasher.hash_one((row.get::<_, i64>(0)?, row.get::<_, u8>(1)?, key));
            }
            Ok(digest)
        };
        if digest("NOT INDEXED")?
            != digest("INDEXED BY sqlite_autoindex_records_1 ORDER BY kind, key")?
        {
            return Err(damaged("its index does not match its records"));
        }
        Ok(())
    }

    /// It gets its name only once it is whole, so a crash leaves the directory new.
    pub fn create(directory: &Directory, writes: &Writes) -> Result<Database> {
        let draft = directory.path().join(DRAFT);
        private_file(&draft)?.set_len(0)?;
        let mut database = Database::at(&draft)?;
        database.connection.execute_batch(&format!(
            "PRAGMA journal_mode = MEMORY; PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;
             PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}; {SCHEMA}"
        ))?;
        database.commit(writes, true)?;
        let commits = database.commits;
        drop(database);
        let path = directory.path().join(DATABASE);
        fs::rename(&draft, &path)?;
        File::open(directory.path())?.sync_all()?;
        Ok(Database {
            commits,
            ..Database::at(&path)?
        })
    }

    /// Makes it ready for commits. Without `fsync`, those survive a kill but not a loss of power.
    pub fn accept(&mut self, directory: &Directory, fsync: bool) -> Result<()> {
        let synchronous = if fsync { "FULL" } else { "NORMAL" };
        self.connection
            .set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        self.connection.execute_batch(&format!(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = {synchronous};
             PRAGMA journal_size_limit = 8388608; PRAGMA temp_store = MEMORY"
        ))?;
        // Each format holds the one before, so the records can follow with the next commit.
        let format: i32 =
            (self.connection).pragma_query_value(None, "user_version", |row| row.get(0))?;
        if format < FORMAT {
            self.connection
                .pragma_update(None, "user_version", FORMAT)?;
        }
        self.tally = Some(private_file(&directory.path().join(TALLY))?);
        Ok(())
    }

    /// Makes all of the writes, or none. With `may_use_reserve`, the file may grow right up to its limit.
    pub fn commit(&mut self, writes: &Writes, may_use_reserve: bool) -> Result<()> {
        if writes.iter().next().is_none() {
            return Ok(());
        }
        let transaction = self.connection.transaction()?;
        let mut writer = Writer::new(&transaction)?;
        let count = (self.commits + 1).to_be_bytes();
        writer.put(COMMITS, &[], &count, &[])?;
        for write in writes.iter() {
            let kind = write.kind as u8;
            match write.fields {
                Some(fields) => writer.put(kind, write.key, fields, write.payload)?,
                None => writer.delete(kind, write.key)?,
            }
        }
        drop(writer);
        let bytes = pages(&transaction, "PRAGMA page_count")? * PAGE_BYTES;
        let headroom = if may_use_reserve { 0 } else { HEADROOM_BYTES };
        make_room(&self.file, bytes, headroom)?;
        transaction.commit()?;
        self.commits += 1;
        if let Some(tally) = &self.tally {
            // One that lags behind does no harm.
            let _ = tally.write_all_at(&count, 0);
        }
        Ok(())
    }

    /// Gives some free pages back, if there are many. It is no part of a delete's own commit, because
    /// moving pages takes room in the log, which a full disk does not have.
    pub fn trim(&self) {
        if self.free_pages() > SLACK_PAGES {
            let _ = self.give_back(SLACK_PAGES);
        }
    }

    /// Gives back the log's space and some free pages, in steps that a full disk allows.
    pub fn shrink(&self) {
        let _ = self.empty_log();
        for _ in 0..SLACK_PAGES / SMALL_STEP_PAGES {
            if self.free_pages() == 0 || self.give_back(SMALL_STEP_PAGES).is_err() {
                break;
            }
        }
    }

    fn free_pages(&self) -> u64 {
        pages(&self.connection, "PRAGMA freelist_count").unwrap_or(0)
    }

    fn give_back(&self, pages: u64) -> Result<()> {
        // It yields a row for each page.
        let moved = self
            .connection
            .pragma(None, "incremental_vacuum", pages as i64, |_| Ok(()));
        self.empty_log()?;
        Ok(moved?)
    }

    fn empty_log(&self) -> Result<()> {
        Ok(self
            .connection
            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }
}
