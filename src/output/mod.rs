//! What a command writes beside its results: the console, the address file and the history file.

pub mod address_file;
pub mod console;
pub mod history_file;
