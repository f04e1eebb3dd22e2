//! What the sockets make of a process that is paused, or is killed with bytes unread.

use std::io::Write;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs, io, thread};

use coordination_service::Code::*;
use coordination_service::{Agent, Coordinator, Result, Store};
use rustix::process::Signal;

use crate::support::process::*;
use crate::support::proxy::Proxy;
use crate::support::raw::{Raw, frame, hello, text};
use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(2);
const WAITING: u8 = 0x80;

fn play(role: &str, address: &str) -> Result<()> {
    if role == "set" {
        let store = Store::builder(address).request_timeout(TIMEOUT).connect()?;
        println!("ready");
        io::stdin().read_line(&mut String::new())?;
        println!("calling");
        return store.set("k", "v");
    }
    if role == "connect" {
        println!("calling");
        let builder = Agent::builder(address, 0).connect_timeout(TIMEOUT);
        return builder.connect()?.shutdown();
    }
    let agent = Agent::builder(address, 0).connect()?;
    let store = agent.store();
    if role == "watch" {
        for count in 0..60_000 {
            let _watch = store.watch("k")?;
            thread::sleep(ms(1));
            if count == 100 {
                println!("ready");
            }
        }
    }
    // Enough cancels to show that this task keeps its control connection busy, and for its sentinel to open.
    for _ in 0..100 {
        let get = store.start_get("never", LONG)?;
        thread::sleep(ms(2));
        get.cancel();
        get.wait().unwrap_err();
    }
    let _gets = [(); 4].map(|()| store.start_get("k", LONG));
    println!("ready");
    thread::sleep(LONG);
    Ok(())
}

#[test]
#[ignore = "not a test, but the body of the processes that other tests start"]
fn player() {
    if let (Ok(role), Ok(address)) = (env::var("ROLE"), env::var("ADDRESS")) {
        play(&role, &address).unwrap();
    }
}

fn start(role: &str, address: SocketAddr) -> Running {
    let arguments = ["--ignored", "--exact", "signalled::player", "--nocapture"];
    let mut player = command(env::current_exe().unwrap(), &arguments);
    player.env("ROLE", role).env("ADDRESS", address.to_string());
    player.stdin(Stdio::piped());
    Running::start(player)
}

/// Returns once every thread has stopped.
fn stop(process: &Running) {
    process.signal(Signal::STOP);
    eventually("it has stopped", || {
        let threads = fs::read_dir(format!("/proc/{}/task", process.child.id())).unwrap();
        threads.flatten().all(|thread| {
            let stat = fs::read_to_string(thread.path().join("stat"));
            stat.is_ok_and(|stat| stat.contains(") T"))
        })
    });
}

/// Pauses a process that has just begun a wait, for longer than the wait may take.
fn pause(process: &Running) {
    thread::sleep(ms(100));
    stop(process);
    thread::sleep(TIMEOUT + ms(200));
    process.signal(Signal::CONT);
    thread::sleep(ms(100));
}

#[test]
fn a_pause_does_not_count_against_the_connect_timeout() {
    let coordinator = serve(tasks(1));
    let proxy = Proxy::to(coordinator.address());
    proxy.silence(true);
    let mut task = start("connect", proxy.address);
    task.expect("calling");
    pause(&task);
    // It needs time for another attempt.
    proxy.cut_all();
    proxy.silence(false);
    task.finish(0);
}

#[test]
fn a_pause_does_not_count_against_the_request_timeout() {
    let coordinator = serve(tasks(1));
    let proxy = Proxy::to(coordinator.address());
    let mut client = start("set", proxy.address);
    client.expect("ready");
    proxy.silence(true);
    drop(client.child.stdin.take());
    client.expect("calling");
    pause(&client);
    proxy.cut_all();
    proxy.silence(false);
    client.finish(0);
}

#[test]
fn a_pause_does_not_count_against_a_handshake_or_a_half_read_frame() {
    let (server, address) =
        server("--tasks 1 --no-auth --handshake-timeout 2s --heartbeat-timeout 2s");
    let set = [&1u64.to_be_bytes()[..], &[0x20, 0], &text("k")].concat();
    let mut halves = [
        (Raw::send(address, &[]), hello([2, 2], 8, None, None), 0x04),
        (
            Raw::welcomed(address, 7, None, None),
            frame(&[0; 23], &[]),
            0x00,
        ),
        (
            Raw::welcomed(address, 7, None, Some(0)),
            frame(&set, b"v"),
            0x82,
        ),
    ];
    for (connection, bytes, _) in &mut halves {
        connection.0.write_all(&bytes[..10]).unwrap();
    }
    pause(&server);
    // A second read must have time left too.
    for (connection, bytes, _) in &mut halves {
        connection.0.write_all(&bytes[10..12]).unwrap();
    }
    thread::sleep(ms(50));
    for (connection, bytes, answer) in &mut halves {
        connection.0.write_all(&bytes[12..]).unwrap();
        let mut tags = std::iter::repeat_with(|| connection.receive()[0]);
        assert_eq!(tags.find(|tag| *tag != WAITING), Some(*answer));
    }
}

#[test]
fn a_connect_outlives_a_coordinator_that_is_killed() {
    let (server, address) = server("--tasks 2 --reconnect-grace 100ms");
    let agent = Agent::builder(address, 0).connect_timeout(LONG);
    let connecting = thread::spawn(|| agent.connect());
    let store = Store::connect(address).unwrap();
    eventually("it waits", || store.status().unwrap().parked_calls == 1);
    drop(server);
    thread::sleep(ms(600));
    let _replacement = tasks(1).bind(address).unwrap();
    connecting.join().unwrap().unwrap().shutdown().unwrap();
}

fn patient_coordinator() -> Served {
    let builder = tasks(1).heartbeat_timeout(LONG / 3);
    serve(builder.reconnect_grace(ms(100)))
}

/// Kills a stopped task whose control connection holds a notice, so that its kernel resets that.
fn kill_with_a_notice_unread(coordinator: &Coordinator, task: &Running) {
    coordinator.preempt();
    task.signal(Signal::KILL);
    fails(coordinator.wait(), Unavailable, &["closed its connection"]);
}

#[test]
fn a_kill_with_control_bytes_unread_fails_a_quiet_task_after_the_heartbeat_timeout() {
    let coordinator = serve(tasks(1).heartbeat_timeout(TIMEOUT).reconnect_grace(ms(100)));
    let mut task = start_actor(coordinator.address(), 0, "work");
    task.expect("joined");
    stop(&task);
    coordinator.preempt();
    task.signal(Signal::KILL);
    fails(coordinator.wait(), Unavailable, &["no heartbeat"]);
}

#[test]
fn a_kill_with_every_reply_unread_starts_the_grace_of_a_task_that_cancels_often() {
    let coordinator = patient_coordinator();
    let mut task = start("cancel", coordinator.address());
    task.expect("ready");
    await_parked(&coordinator, 4);
    stop(&task);
    coordinator.store().set("k", "v").unwrap();
    kill_with_a_notice_unread(&coordinator, &task);
}

#[test]
fn a_kill_starts_the_grace_of_a_task_that_drops_a_watch_every_millisecond() {
    for _ in 0..10 {
        let coordinator = patient_coordinator();
        let mut task = start("watch", coordinator.address());
        task.expect("ready");
        stop(&task);
        kill_with_a_notice_unread(&coordinator, &task);
    }
}
