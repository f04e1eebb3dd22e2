//! `coordinator run` as a Unix supervisor, whatever it inherits and whoever reads its output.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use coordination_service::{Agent, Result};
use rustix::process::{Signal, getuid};
use rustix::pty::{self, OpenptFlags};

use crate::support::process::*;
use crate::support::*;

/// `run`, started by way of `wrapper`. In `script`, `task STEPS` becomes the scripted task below.
fn wrapped(wrapper: &str, options: &str, script: &str) -> Command {
    let mut run = command("env", &Vec::from_iter(wrapper.split_whitespace()));
    let task =
        "task() { STEPS=\"$*\" exec \"$0\" --ignored --exact supervising::task --nocapture -q; }";
    run.args([BINARY, "run"])
        .args(options.split_whitespace())
        .args(["--", "bash", "-c"])
        .arg(format!("{task}; rank=${{COORDINATOR_TASK#*:}}; {script}"))
        .arg(env::current_exe().unwrap())
        .process_group(0);
    run
}

fn run(options: &str, script: &str) -> Command {
    wrapped("", options, script)
}

fn act(steps: &str) -> Result<()> {
    let agent = Agent::connect_from_env()?;
    println!("joined, pid {}", std::process::id());
    for step in steps.split_whitespace() {
        match step.split_once('=').unwrap_or((step, "")) {
            ("barrier", millis) => agent.world().barrier("b", ms(millis.parse().unwrap()))?,
            ("set", key) => agent.store().set(key, "")?,
            ("touch", path) => fs::write(path, "")?,
            ("await", path) => eventually("the file is there", || fs::exists(path).unwrap()),
            ("overrun", _) => {
                let _section = agent.section("load", ms(50));
                println!("loading");
                thread::sleep(LONG);
            }
            ("hand-over", _) => agent.hand_over()?,
            ("leave", _) => agent.leave()?,
            ("shutdown", _) => agent.shutdown()?,
            ("say", word) => println!("{word}"),
            ("sleep", millis) => thread::sleep(ms(millis.parse().unwrap())),
            ("notice", _) => {
                let mut step = 0;
                while !agent.reached_sync_point(step)? {
                    step += 1;
                    thread::sleep(ms(10));
                }
            }
            ("crash", _) => std::process::exit(9),
            unknown => panic!("{unknown:?}"),
        }
    }
    Ok(())
}

#[test]
#[ignore = "not a test, but the body of the processes that other tests start"]
fn task() {
    let Ok(steps) = env::var("STEPS") else { return };
    if let Err(error) = act(&steps) {
        println!("gave up: {error}");
        std::process::exit(1);
    }
    std::process::exit(0);
}

fn last_line(log: &str) -> &str {
    log.lines().last().unwrap()
}

fn is_stopped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T"))
}

fn await_file(path: &str) {
    eventually(&format!("{path} is there"), || fs::exists(path).unwrap());
}

/// Starts a command on a stream that is full already, and which the returned end does not read.
fn start_unread(mut command: Command) -> (Running, UnixStream) {
    let (reader, mut writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(b"\n").is_ok() {}
    writer.set_nonblocking(false).unwrap();
    let stream = std::os::fd::OwnedFd::from(writer);
    command.stdout(stream.try_clone().unwrap()).stderr(stream);
    let running = Running::reading(command.spawn().unwrap(), io::empty());
    (running, reader)
}

fn finish_unread(running: Running, code: i32) {
    eventually("it has ended", || has_ended(running.child.id()));
    running.finish(code);
}

#[test]
fn with_its_output_unread_run_still_restarts_and_takes_sigint() {
    let scratch = Scratch::new();
    let [once, twice] = ["once", "twice"].map(|name| scratch.path(name));
    let script = format!("echo hello; mkdir {once} && exit 3; touch {twice}; yes");
    let (run, _reader) = start_unread(run("-n 1 --max-restarts 1", &script));
    await_file(&twice);
    run.signal(Signal::INT);
    finish_unread(run, 1);
}

#[test]
fn with_its_output_unread_serve_still_times_out_and_takes_sigterm() {
    let scratch = Scratch::new();
    let file = scratch.path("address");
    let serve = format!("serve -n 1 --bind 127.0.0.1:0 --address-file {file}");
    let (serve, _reader) = start_unread(coordinator(&serve));
    await_file(&file);
    output(coordinator(&format!("abort no --address-file {file}")), 0);
    let get = format!("get k --timeout 10ms --address-file {file}");
    output(coordinator(&get), 3);
    serve.signal(Signal::TERM);
    finish_unread(serve, 0);
}

#[test]
fn a_slow_reader_gets_all_the_output_even_of_a_stream_that_does_not_block() {
    let scratch = Scratch::new();
    let done = scratch.path("done");
    let (mut reader, writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    let child = run("-n 1", &format!("seq 1 12000; touch {done}"))
        .stdout(std::os::fd::OwnedFd::from(writer))
        .stderr(Stdio::null())
        .spawn();
    let run = Running::reading(child.unwrap(), io::empty());
    await_file(&done);
    thread::sleep(Duration::from_secs(3));
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text.lines().count(), 12000);
    run.finish(0);
}

#[test]
fn daemons_that_hold_the_output_open_are_not_waited_for() {
    // Each daemon ends at its first write after `run` has gone. Waiting 2 s for each would time out.
    let daemon = "while sleep 1; do printf . >&2 || exit; done";
    let script = format!("set -m; ({daemon}) & printf unfinished");
    let mut run = run("-n 40", &script);
    run.stderr(Stdio::null()).stdout(Stdio::piped());
    let mut child = run.spawn().unwrap();
    let stdout = child.stdout.take().unwrap();
    let log = Running::reading(child, stdout).finish(0);
    assert_eq!(log.matches("] unfinished\n").count(), 40);
}

#[test]
fn under_nohup_a_hang_up_harms_neither_run_nor_its_tasks() {
    let script = "trap 'echo asked; exit 0' USR1; kill -HUP $$; echo ready; sleep 60 & wait";
    let mut run = Running::start(wrapped("nohup", "-n 1", script));
    run.expect("ready");
    run.signal(Signal::HUP);
    run.signal(Signal::USR1);
    run.expect("asked");
    run.finish(0);
}

#[test]
fn blocked_signals_and_an_ignored_sigchld_change_nothing() {
    let wrapper = "--block-signal --ignore-signal=CHLD,INT,TERM";
    let log = output(wrapped(wrapper, "-n 1", "exit 7"), 1);
    has(last_line(&log), &["worker:0 exited with code 7"]);

    let script = "exec grep SigBlk /proc/self/status";
    has(
        &output(wrapped(wrapper, "-n 1", script), 0),
        &["SigBlk:\t0000000000000000"],
    );

    let mut run = Running::start(wrapped(wrapper, "-n 1", "echo ready; sleep 600"));
    run.expect("ready");
    run.signal(Signal::INT);
    has(last_line(&run.finish(1)), &["interrupted"]);
}

#[test]
fn the_keyboard_does_not_end_a_scripts_background_job() {
    let scratch = Scratch::new();
    let go = scratch.path("go");
    let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
    let mut terminal = fs::File::from(terminal.unwrap());
    pty::unlockpt(&terminal).unwrap();
    let name = pty::ptsname(&terminal, Vec::new()).unwrap();
    let script = format!("echo ready; until [ -e {go} ]; do sleep 0.1; done; sleep 0.3");
    let mut run = command("env", &["--ignore-signal=INT,QUIT", "setsid", "--ctty"]);
    run.args([BINARY, "run", "-n", "1", "--", "sh", "-c", &script])
        .stdin(fs::File::open(name.to_str().unwrap()).unwrap());
    let mut run = Running::start(run);
    run.expect("ready");
    terminal.write_all(b"\x03").unwrap();
    // The terminal echoes the key when it has sent the signal.
    terminal.read_exact(&mut [0; 2]).unwrap();
    scratch.file("go", "");
    run.finish(0);
}

#[test]
fn sigquit_reaches_the_tasks() {
    let script = "trap 'echo stacks; exit 1' QUIT; echo ready; sleep 600 & wait";
    let mut run = Running::start(run("-n 1", script));
    run.expect("ready");
    run.signal(Signal::QUIT);
    has(&run.finish(1), &["stacks", "interrupted"]);
}

#[test]
fn ctrl_z_stops_the_whole_job_and_counts_against_no_deadline() {
    let scratch = Scratch::new();
    let script = format!("task await={} shutdown", scratch.path("go"));
    let options = "-n 2 --heartbeat-timeout 2s --preempt-grace 3s";
    let mut run = Running::start(run(options, &script));
    let mut pids = vec![run.child.id()];
    pids.extend([(); 2].map(|()| number_after(&run.expect("joined"), "pid ")));
    run.signal(Signal::TERM);
    run.expect("SIGTERM");
    run.signal(Signal::TSTP);
    eventually("all have stopped", || pids.iter().copied().all(is_stopped));
    thread::sleep(ms(3200));
    run.signal(Signal::CONT);
    eventually("all go on", || !pids.iter().copied().any(is_stopped));
    thread::sleep(ms(200));
    scratch.file("go", "");
    run.finish(75);
}

#[test]
fn run_works_with_its_standard_descriptors_closed() {
    let script = "exec \"$0\" run -n 2 -- sh -c 'echo out; echo err >&2' <&- >&- 2>&-";
    output(command("sh", &["-c", script, BINARY]), 0);
}

#[test]
fn as_the_first_process_of_a_container_it_reaps_orphans_and_takes_signals() {
    let wrapper = "unshare --map-root-user --pid --kill-child --mount-proc";
    let probe = command("sh", &["-c", &format!("{wrapper} true")]).status();
    if !probe.unwrap().success() {
        return skip("this system allows no user namespaces");
    }
    let script = "trap 'echo continued' CONT; orphan=$(sleep 0.1 >/dev/null & echo $!); \
        while [ -e /proc/$orphan ]; do sleep 0.05; done; echo reaped by $PPID; \
        kill -TSTP 1; sleep 0.1; trap - CONT; kill -QUIT 1; sleep 600";
    let log = output(
        wrapped(wrapper, "-n 1", &format!("ulimit -c 0; {script}")),
        1,
    );
    has(&log, &["reaped by 1", "interrupted"]);
    assert!(!log.contains("continued"), "{log}");
}

#[test]
fn a_task_that_exits_0_before_joining_is_blamed_at_once() {
    for options in ["-n 3", "-n 3 --recoverable worker"] {
        let log = output(run(options, "[ $rank = 1 ] || task shutdown"), 1);
        let cause = "worker:1 exited with code 0 before joining";
        has(last_line(&log), &[cause]);
    }
}

#[test]
fn the_last_lines_name_the_section_the_restarts_and_the_lost_tasks() {
    let script = "[ $rank = 1 ] && task overrun; task barrier=5500 shutdown";
    let log = output(run("-n 2 --recoverable worker --max-restarts 1", script), 1);
    has(
        last_line(&log),
        &[
            "the job failed: DeadlineExceeded: worker:1",
            "the section \"load\"",
            "lost worker:0, worker:1",
            "used up its 1 restart",
        ],
    );
    has(&log, &["the last output of worker:1:", ":   loading"]);
}

#[test]
fn a_job_that_finishes_without_some_tasks_names_them() {
    let script = "[ $rank = 0 ] && task shutdown; task crash";
    let log = output(run("-n 3 --recoverable worker", script), 0);
    has(last_line(&log), &["finished without worker:1, worker:2"]);
}

#[test]
fn when_the_last_working_tasks_are_lost_they_are_restarted_or_named() {
    let scratch = Scratch::new();
    let script = format!(
        "[ $rank = 0 ] && task leave touch={left}; mkdir {once}$rank && task await={left} crash; task shutdown",
        left = scratch.path("left"),
        once = scratch.path("once")
    );
    output(
        run("-n 3 --recoverable worker --max-restarts 2", &script),
        0,
    );

    let left = scratch.path("left-again");
    let script = format!("[ $rank = 0 ] && task leave touch={left}; task await={left} crash");
    let log = output(run("-n 3 --recoverable worker", &script), 1);
    has(last_line(&log), &["lost worker:1, worker:2"]);
}

#[test]
fn a_task_that_hands_over_is_replaced_without_using_a_restart() {
    let scratch = Scratch::new();
    let first = |name| {
        format!(
            "[ $rank = 0 ] && mkdir {} && task hand-over",
            scratch.path(name)
        )
    };
    for tasks in ["1", "2"] {
        let script = format!("{}; task barrier=60000 shutdown", first(tasks));
        let log = output(run(&format!("-n {tasks} --recoverable worker"), &script), 0);
        assert_eq!(log.matches("[worker:0] joined").count(), 2, "{log}");
    }

    let log = output(
        run(
            "-n 1 --recoverable worker",
            &format!("{}; true", first("3")),
        ),
        1,
    );
    has(last_line(&log), &["exited with code 0 before joining"]);
}

#[test]
fn a_task_that_is_no_agent_gets_sigterm_at_once_and_the_whole_grace() {
    let script = "trap 'echo saved; exit 0' TERM; echo ready; sleep 600 & wait";
    let mut alone = Running::start(run("-n 1 --preempt-grace 5m", script));
    alone.expect("ready");
    alone.signal(Signal::TERM);
    has(&alone.finish(75), &["saved"]);

    // The first dies of the signal, and the second saves for longer than a failure would allow.
    let script =
        "[ $rank = 1 ] && trap 'sleep 4.5; echo saved; exit 0' TERM; echo ready; sleep 600 & wait";
    let mut run = Running::start(run("-n 2 --preempt-grace 5m --preempt-status 75", script));
    run.expect("ready");
    run.expect("ready");
    run.signal(Signal::TERM);
    has(&run.finish(75), &["saved", "the job was preempted"]);
}

/// Sends SIGTERM when that many tasks have said "ready", and returns all the output.
fn preempted(options: &str, script: &str, ready: usize, code: i32) -> String {
    let mut run = Running::start(run(options, script));
    for _ in 0..ready {
        run.expect("] ready");
    }
    run.signal(Signal::TERM);
    run.finish(code)
}

/// Shell that waits for SIGTERM, and then does `action`.
fn on_sigterm(action: &str) -> String {
    format!("trap '{action}' TERM; (echo ready; exec sleep 600) & wait")
}

#[test]
fn a_program_that_a_shell_wraps_has_the_grace_to_save_and_no_more() {
    let script = |action| format!("({}); echo after", on_sigterm(action));
    let options = "-n 1 --preempt-status 75 --preempt-grace";
    let saves = script("sleep 1; echo saved; exit 0");
    has(
        &preempted(&format!("{options} 5m"), &saves, 1, 75),
        &["] saved"],
    );

    let log = preempted(&format!("{options} 1s"), &script("sleep 600"), 1, 1);
    has(last_line(&log), &["within --preempt-grace"]);
}

#[test]
fn a_task_whose_agent_has_ended_gets_sigterm_within_the_grace() {
    let options = "--preempt-grace 5m --preempt-status 75";
    let script = format!(
        "(task shutdown) && {{ {}; }}",
        on_sigterm("echo saved; exit 0")
    );
    has(
        &preempted(&format!("-n 1 {options}"), &script, 1, 75),
        &["] saved"],
    );

    // Its death does not keep the other from checkpointing.
    let script = "[ $rank = 0 ] && task leave say=ready sleep=600000; \
        task say=ready notice sleep=2000 set=k say=saved shutdown";
    has(
        &preempted(&format!("-n 2 {options}"), script, 2, 75),
        &["] saved"],
    );
}

#[test]
fn an_agent_that_has_shut_down_and_is_about_to_exit_is_left_to() {
    preempted("-n 2", "task say=ready notice shutdown sleep=1500", 2, 75);
    preempted("-n 1", "task shutdown say=ready sleep=200", 1, 75);
}

#[test]
fn a_task_that_dies_of_sigterm_does_not_hide_a_failed_save() {
    let script = |action| {
        format!(
            "[ $rank = 0 ] && echo ready && exec sleep 600; {}",
            on_sigterm(action)
        )
    };
    let options = "-n 2 --max-restarts 1 --preempt-status 75 --preempt-grace";
    let log = preempted(&format!("{options} 5m"), &script("sleep 1; exit 9"), 2, 1);
    has(last_line(&log), &["worker:1 exited with code 9"]);

    let log = preempted(&format!("{options} 1s"), &script("sleep 600"), 2, 1);
    has(last_line(&log), &["within --preempt-grace"]);
}

#[test]
fn sigterm_that_alone_prevents_a_restart_is_a_preemption() {
    // The daemon holds the output open, and sends the signal once its task has been reaped.
    let script =
        "set -m; (while [ -e /proc/$$ ]; do sleep 0.01; done; kill $PPID; sleep 1) & exit 3";
    for (options, code) in [("--preempt-status 9", 9), ("", 75)] {
        let log = output(
            run(&format!("-n 1 --max-restarts 3 {options}"), script),
            code,
        );
        has(&log, &["SIGTERM came", "worker:0 exited with code 3"]);
    }
    output(run("-n 1 --preempt-status 75", script), 1);
}

#[test]
fn a_loss_stands_until_the_replacement_has_joined() {
    let scratch = Scratch::new();
    let [once, replaced] = ["once", "replaced"].map(|name| scratch.path(name));
    let script = format!(
        "[ $rank = 0 ] && task shutdown; [ $rank = 2 ] && task await={replaced} sleep=500 crash; \
         mkdir {once} && task crash; touch {replaced}; sleep 2; task shutdown"
    );
    let log = output(
        run("-n 3 --recoverable worker --max-restarts 2", &script),
        0,
    );
    has(last_line(&log), &["finished without worker:1, worker:2"]);
    assert!(!log.contains("after the job had finished"), "{log}");
}

#[test]
fn a_program_that_fails_after_its_shutdown_fails_a_recoverable_job_too() {
    let run = run(
        "-n 2 --recoverable worker",
        "(task shutdown); exit $((rank * 3))",
    );
    has(
        last_line(&output(run, 1)),
        &["worker:1 (host ", ") exited with code 3"],
    );
}

#[test]
fn a_preempted_job_can_have_an_exit_status_of_its_own() {
    let scratch = Scratch::new();
    let train = |steps: &str| {
        let mut run = coordinator("run -n 2 --max-restarts 1 --preempt-status 75 --");
        run.arg(example("train")).args([&scratch.path(""), steps]);
        run
    };
    output(train("1"), 0);

    let mut run = Running::start(train("1000000"));
    run.expect("starts at step");
    run.signal(Signal::TERM);
    has(&run.finish(75), &["checkpointed at step"]);

    // Here only the tasks know of the notice.
    let mut run = train("1000000");
    run.env("TRAIN_PREEMPT_STATUS", "75");
    let mut run = Running::start(run);
    let pid = number_after(&run.expect("starts at step"), "pid ");
    signal(pid, Signal::TERM);
    let log = run.finish(75);
    assert!(!log.contains("restart"), "{log}");
}

#[test]
fn too_few_descriptors_stop_run_before_any_task_and_the_advised_number_is_enough() {
    let limited = |limit: u32| {
        wrapped(
            &format!("prlimit --nofile={limit}"),
            "-n 30",
            "task shutdown",
        )
    };
    // The second is enough for their pipes, but not for their connections.
    for limit in [60, 120] {
        let log = output(limited(limit), 1);
        assert!(!log.contains("[worker:"), "{log}");
        output(limited(number_after(&log, "raise `ulimit -n` to")), 0);
    }
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised() {
    output(wrapped("prlimit --nofile=64:", "-n 30", "true"), 0);
}

#[test]
fn too_few_threads_stop_run_before_any_task_and_the_advised_number_is_enough() {
    // The limit does not bind root, and a user namespace has a count of its own.
    let mut user = "unshare --map-user=1".to_owned();
    if getuid().is_root() {
        user = format!(
            "setpriv --ruid={} --inh-caps=-all --bounding-set=-all",
            unused_user()
        );
    }
    let probe = command("sh", &["-c", &format!("{user} true")]).status();
    if !probe.unwrap().success() {
        return skip("this system allows no user namespaces");
    }
    let limited = |limit: u32| {
        let wrapper = format!("{user} prlimit --nproc={limit}");
        wrapped(&wrapper, "-n 30", "echo started")
    };
    for limit in [1, 3, 60, 130] {
        let log = output(limited(limit), 1);
        assert!(!log.contains("[worker:"), "{log}");
        let advised = number_after(last_line(&log), "raise `ulimit -u` to");
        // Without root, the count includes the threads of other tests, which come and go.
        if getuid().is_root() {
            output(limited(advised), 0);
        }
    }
}
