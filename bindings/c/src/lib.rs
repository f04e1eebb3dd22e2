//! The C and C++ library.
//!
//! The comments on exported items become the header, and `cbindgen.toml` holds its opening. That gives
//! the rules for pointers, on which every `unsafe` here relies.

#![allow(non_camel_case_types, reason = "the types have their C names")]

// The header follows this order, which the blank lines keep from being sorted.
mod error;

mod values;

mod options;

mod agent;

mod group;

mod store;

mod lock;

mod item;

mod watch;

mod cancel;

mod logger;

mod arguments;
mod boundary;
#[path = "../../fork.rs"]
mod fork;
mod listener;
mod process;
