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

/// The kernel's short name for a process, and its parent's pid.
pub fn name_and_parent(pid: u32) -> Option<(String, u32)> {
    // It reads `PID (NAME) STATE PARENT ...`, where the name may hold anything.
    let stat = read(pid, "stat")?;
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
    Some((name.to_owned(), fields.split(' ').nth(1)?.parse().ok()?))
}
