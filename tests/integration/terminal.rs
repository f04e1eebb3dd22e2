//! What a person sees of the tasks: progress bars, prompts and colours.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use rustix::pty::{self, OpenptFlags};

use crate::support::job::*;
use crate::support::process::*;
use crate::support::*;

/// A command whose output is seen byte by byte.
struct Screen {
    run: Running,
    seen: Arc<Mutex<String>>,
}

impl Screen {
    fn of(mut command: Command, mut reader: impl Read + Send + 'static, writer: File) -> Screen {
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        let run = Running::reading(command.spawn().unwrap(), io::empty());
        let seen = Arc::<Mutex<String>>::default();
        let shared = seen.clone();
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut bytes) {
                *shared.lock() += &String::from_utf8_lossy(&bytes[..count]);
            }
        });
        Screen { run, seen }
    }

    fn piped(command: Command) -> Screen {
        let (reader, writer) = io::pipe().unwrap();
        Screen::of(command, reader, std::os::fd::OwnedFd::from(writer).into())
    }

    #[track_caller]
    fn expect(&self, words: &str) {
        eventually(&format!("{words:?} is shown"), || {
            self.seen.lock().contains(words)
        });
    }
}

/// The end that a person has, and the end that a program has.
fn new_terminal() -> (File, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&keyboard).unwrap();
    let terminal = File::from(pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap());
    (keyboard, terminal)
}

#[test]
fn a_bar_is_shown_and_logged_as_it_goes_and_mixes_with_no_other_rank() {
    let job = Job::of(
        r#"await() { until [ -e $1 ]; do sleep 0.01; done; }
        if [ $COORDINATOR_RANK = 0 ]; then printf '\rstep 1'; await 1; printf '\rstep 2'; await 3; printf ' done\n'
        else await 2; echo other; fi"#,
    );
    let screen = Screen::piped(job.host("a", "-n 2 --log-dir logs"));
    screen.expect("\r[worker:0] step 1");
    assert_eq!(job.read("logs/generation-1/worker-0.log"), "\rstep 1");
    for (file, shown) in [
        ("1", "step 1\r[worker:0] step 2"),
        ("2", "step 2\n[worker:1] other\n"),
        ("3", "other\n[worker:0] step 2 done\n"),
    ] {
        job.scratch.file(file, "");
        screen.expect(shown);
    }
    screen.run.finish(0);
    assert_eq!(
        job.read("logs/generation-1/worker-0.log"),
        "\rstep 1\rstep 2 done\n"
    );
}

#[test]
fn a_prompt_is_shown_and_answered_through_a_pipe() {
    let job = Job::of("printf '(Pdb) '; read answer; echo got $answer");
    let mut run = job.host("a", "-n 1 --torch");
    run.stdin(Stdio::piped());
    let mut screen = Screen::piped(run);
    screen.expect("[worker:0] (Pdb) ");
    writeln!(screen.run.child.stdin.take().unwrap(), "next").unwrap();
    screen.expect("(Pdb) got next\n");
}

#[test]
fn on_a_terminal_a_task_can_read_it_and_keeps_its_colours_but_its_log_has_none() {
    let (mut keyboard, terminal) = new_terminal();
    let scratch = Scratch::new();
    let script = r#"[ -t 1 ] && [ -t 2 ] && printf '\033[1;31mred\033[0m\n'; read answer </dev/stdin; echo got $answer"#;
    let words = [
        "--ctty",
        BINARY,
        "run",
        "--torch",
        "-n1",
        "--log-dir",
        &scratch.path(""),
        "--",
        "sh",
        "-c",
        script,
    ];
    let mut run = command("setsid", &words);
    run.stdin(terminal.try_clone().unwrap());
    let screen = Screen::of(run, keyboard.try_clone().unwrap(), terminal);
    screen.expect("[worker:0] \x1b[1;31mred\x1b[0m\r\n");
    writeln!(keyboard, "next").unwrap();
    screen.expect("got next");
    screen.run.finish(0);
    let log = std::fs::read_to_string(scratch.path("generation-1/worker-0.log"));
    assert_eq!(log.unwrap(), "red\ngot next\n");
}

#[test]
fn a_tasks_two_streams_stay_in_order_on_one_console() {
    let job = Job::of("for i in $(seq 200); do echo out $i; echo err $i >&2; done");
    let screen = Screen::piped(job.host("a", "-n 1 --torch"));
    let pair = |i| format!("[worker:0] out {i}\n[worker:0] err {i}\n");
    screen.expect(&String::from_iter((1..=200).map(pair)));
}

#[test]
fn a_slow_terminal_gets_the_end_of_the_output() {
    struct Slow(File);
    impl Read for Slow {
        fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
            thread::sleep(std::time::Duration::from_millis(20));
            self.0.read(&mut bytes[..1000])
        }
    }
    let (job, (keyboard, terminal)) = (Job::of("seq 6000"), new_terminal());
    let screen = Screen::of(job.host("a", "-n 1"), Slow(keyboard), terminal);
    screen.expect("[worker:0] 6000\r\n");
}

#[test]
fn a_task_may_draw_on_the_terminal_and_follows_its_size() {
    let (keyboard, terminal) = new_terminal();
    let script = r#"printf '\n\rbar 1\033[A'; until [ "$(stty size <&2)" = "30 100" ]; do printf '\n\rbar 2\033[A'; sleep 0.05; done"#;
    let mut run = coordinator("torchrun --no-python sh -c");
    run.arg(script);
    let screen = Screen::of(run, keyboard.try_clone().unwrap(), terminal);
    screen.expect("\r\n\rbar 1\x1b[A\r\n\rbar 2\x1b[A");
    let mut size = rustix::termios::tcgetwinsize(&keyboard).unwrap();
    (size.ws_row, size.ws_col) = (30, 100);
    rustix::termios::tcsetwinsize(&keyboard, size).unwrap();
    screen.run.finish(0);
}
