//! What the library sets up once in a process that has no Rust `main`.

/// Called before each connection is made.
pub fn prepare() {
    crate::logger::install();
    crate::fork::close_sockets_in_children();
}
