// Preloaded into a coordinator, this makes its disk misbehave while a file is in the directory $FAULTS:
// "read", "write" and "sync" fail those calls, and "stall" holds up the last two.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_on(const char *fault) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    return access(path, F_OK) == 0;
}

static int fails(const char *fault) {
    while (is_on("stall")) usleep(5000);
    if (!is_on(fault)) return 0;
    errno = EIO;
    return 1;
}

ssize_t pread64(int file, void *bytes, size_t count, off64_t offset) {
    if (!is_on("read")) return syscall(SYS_pread64, file, bytes, count, offset);
    errno = EIO;
    return -1;
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    return fails("write") ? -1 : syscall(SYS_pwrite64, file, bytes, count, offset);
}

int fsync(int file) { return fails("sync") ? -1 : syscall(SYS_fsync, file); }

int fdatasync(int file) { return fsync(file); }
