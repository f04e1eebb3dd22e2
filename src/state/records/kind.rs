//! The kinds of record.

/// What a record is about. The numbers are stored, and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Job = 1,
    Counts = 2,
    Session = 3,
    Slot = 4,
    Outcome = 5,
    Generation = 6,
    Task = 7,
    Key = 8,
    Item = 9,
    Watcher = 10,
    WatchedChange = 11,
    OneShot = 12,
    MissedRounds = 13,
    Devices = 14,
    LiveSets = 15,
    Lock = 16,
    HistoryEntry = 17,
    /// Of format 1, where it held all that the kinds from 20 on do.
    AllHosts = 18,
    Preset = 19,
    HostedJob = 20,
    Host = 21,
    HostName = 22,
    HostSlots = 23,
    TaskProcess = 24,
    ReservedItem = 25,
    Account = 26,
    Holder = 27,
}

/// A higher one is from a later release.
pub const LAST_KIND: u8 = Kind::Holder as u8;
