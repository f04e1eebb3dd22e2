//! The library under a logger that blocks or panics. A process has one logger, so one test tries all.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use coordination_service::{Agent, Code, Coordinator};
use parking_lot::Mutex;

const LONG: Duration = Duration::from_secs(60);

/// The logger blocks while this is held.
static GATE: Mutex<()> = Mutex::new(());
static PANICS: AtomicBool = AtomicBool::new(false);
static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        drop(GATE.lock());
        assert!(!PANICS.load(SeqCst), "a bug in the logger");
        LINES.lock().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn was_logged(words: &str) -> bool {
    LINES.lock().iter().any(|line| line.contains(words))
}

fn serve() -> Coordinator {
    Coordinator::builder().tasks(1).bind("127.0.0.1:0").unwrap()
}

/// A job that logs on both sides, and needs a timeout to fire in between.
fn fail_a_job(coordinator: &Coordinator, reason: &str) {
    let agent = Agent::builder(coordinator.address(), 0).connect().unwrap();
    let timeout = agent.store().get("never", Duration::from_millis(1));
    assert_eq!(timeout.unwrap_err().code(), Code::DeadlineExceeded);
    coordinator.abort(reason);
    let cause = agent.errors().recv_timeout(LONG).unwrap();
    assert!(cause.message().contains(reason), "{cause}");
}

fn try_every_logger() {
    let coordinator = serve();
    fail_a_job(&coordinator, "healthy");
    assert!(was_logged(
        "worker:0: Aborted: the job was aborted: healthy"
    ));

    PANICS.store(true, SeqCst);
    fail_a_job(&coordinator, "panicking");
    PANICS.store(false, SeqCst);

    let gate = GATE.lock();
    // Each logs three lines, which is more in all than the queue holds.
    for number in 0..350 {
        fail_a_job(&coordinator, &format!("blocked {number}"));
    }
    drop(gate);
    while !was_logged("blocked 349") {
        thread::sleep(Duration::from_millis(2));
    }
    assert!(was_logged("log lines were dropped"));

    coordinator.stop();
    // The kernel lists a thread for a moment after it has been joined.
    while has_logging_thread() {
        thread::sleep(Duration::from_millis(2));
    }
}

fn has_logging_thread() -> bool {
    let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.any(|thread| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "coord-log\n")
    })
}

#[test]
fn a_logger_that_blocks_or_panics_harms_no_job() {
    log::set_logger(&Logger).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let (done, is_done) = crossbeam_channel::bounded(1);
    thread::spawn(move || {
        try_every_logger();
        done.send(())
    });
    is_done.recv_timeout(LONG).unwrap();
}

fn assert_no_direct_logging(path: &Path) {
    // The command installs a logger of its own, which never blocks.
    if ["cli", "launcher", "logging.rs"]
        .iter()
        .any(|it| path.ends_with(it))
    {
        return;
    }
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            assert_no_direct_logging(&entry.unwrap().path());
        }
        return;
    }
    let text = fs::read_to_string(path).unwrap();
    let place = path.display();
    assert!(!text.contains(" log::"), "{place} must use `logging`");
}

#[test]
fn the_library_logs_only_through_its_queue() {
    assert_no_direct_logging(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
}
