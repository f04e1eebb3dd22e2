//! The state directory: its lock, and the database that holds the saved state.

#[cfg(feature = "state-dir")]
mod database;
mod directory;
#[cfg(feature = "state-dir")]
mod rows;

#[cfg(feature = "state-dir")]
pub use self::database::Database;
pub use self::directory::Directory;
#[cfg(not(feature = "state-dir"))]
pub use self::none::Database;

/// Without the feature, no value of it can exist.
#[cfg(not(feature = "state-dir"))]
mod none {
    use super::Directory;
    use crate::error::Result;
    use crate::state::records::{Kind, Record, Source, Writes};

    pub enum Database {}

    impl Source for Database {
        fn last_kind(&self) -> Result<u8> {
            match *self {}
        }

        fn read(&self, _: Kind, _: &mut dyn FnMut(Record<'_>) -> Result<()>) -> Result<()> {
            match *self {}
        }
    }

    impl Database {
        pub fn open(_: &Directory) -> Result<Option<Database>> {
            unreachable!("the builder refuses a state directory")
        }

        pub fn create(_: &Directory, _: &Writes) -> Result<Database> {
            unreachable!("the builder refuses a state directory")
        }

        pub fn accept(&mut self, _: &Directory, _: bool) -> Result<()> {
            match *self {}
        }

        pub fn commit(&mut self, _: &Writes, _: bool) -> Result<()> {
            match *self {}
        }

        pub fn trim(&self) {}

        pub fn shrink(&self) {}
    }
}
