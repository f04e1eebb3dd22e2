//! Reading the kernel's files about processes.

use std::fs;

/// The pid of every process that this one can see.
pub fn all() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// One of a process's files, unless the process has gone.
pub fn read(pid: u32, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn own_status() -> String {
    fs::read_to_string("/proc/self/status").unwrap_or_default()
}

/// The first word after a label of `/proc/PID/status`.
pub fn field<'a>(status: &'a str, label: &str) -> Option<&'a str> {
    let rest = status.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()
}

/// What the kernel says of a process in short.
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub struct Stat {
    pub name: String,
    /// False for one that only waits to be reaped.
    pub is_alive: bool,
    pub parent: u32,
    pub session: u32,
}

pub fn stat(pid: u32) -> Option<Stat> {
    // It reads `PID (NAME) STATE PARENT GROUP SESSION ...`, where the name may hold anything.
    let stat = read(pid, "stat")?;
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields = Vec::from_iter(fields.split(' '));
    // A process whose first thread has ended shows as a zombie while its others run.
    let has_threads = *fields.get(17)? != "1" && fields[17] != "0";
    Some(Stat {
        name: name.to_owned(),
        is_alive: !matches!(fields[0], "Z" | "X") || has_threads,
        parent: fields[1].parse().ok()?,
        session: fields[3].parse().ok()?,
    })
}
