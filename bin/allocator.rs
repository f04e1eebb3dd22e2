//! The command's setting for malloc. The Python package includes this file too.

/// Keeps glibc to one arena, unless `MALLOC_ARENA_MAX` is set. Call it before a second thread starts.
///
/// Each arena takes 64 MiB of addresses, and keeps what it has freed from the others. Threads come and go with
/// each generation, so with many arenas a command's memory creeps up for hours.
pub fn keep_to_one_arena() {
    #[cfg(target_env = "gnu")]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: it takes two numbers, and only sets a limit.
        #[allow(unsafe_code)]
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
}
