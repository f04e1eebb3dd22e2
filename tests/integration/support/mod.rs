//! What the tests share.

#[cfg(all(feature = "cli", feature = "tls"))]
pub mod authority;
#[cfg(feature = "cli")]
pub mod job;
#[cfg(feature = "cli")]
pub mod process;
pub mod proxy;
pub mod raw;
mod served;

use std::fmt::Debug;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use coordination_service::{
    Agent, AgentBuilder, Code, Coordinator, CoordinatorBuilder, Error, Result, viewer_key,
};
use serde_json::Value;

pub use self::served::*;

/// For whatever should succeed.
pub const LONG: Duration = Duration::from_secs(60);

/// Long enough for TLS.
pub const TOKEN: &str = "5f0c9e1a7b3d48e2a6c4d08b91f7e3a5";

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn tasks(count: usize) -> CoordinatorBuilder {
    Coordinator::builder().tasks(count)
}

/// Runs `body` for each rank on a thread of its own.
pub fn parallel<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count)
            .map(|rank| scope.spawn(move || body(rank)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

pub fn join(count: usize, builder: impl Fn(usize) -> AgentBuilder + Sync) -> Vec<Agent> {
    parallel(count, |rank| {
        builder(rank).connect_timeout(LONG).connect().unwrap()
    })
}

/// A coordinator with the tasks `0..N` connected.
pub fn cluster_with<const N: usize>(
    configure: impl FnOnce(CoordinatorBuilder) -> CoordinatorBuilder,
) -> (Served, [Agent; N]) {
    let coordinator = serve(configure(tasks(N)));
    let agents = join(N, |rank| Agent::builder(coordinator.address(), rank));
    (coordinator, agents.try_into().unwrap())
}

pub fn cluster<const N: usize>() -> (Served, [Agent; N]) {
    cluster_with(|builder| builder)
}

/// Checks an error's code and some words of its text, and returns it.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, code: Code, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.code(), code, "{error}");
    has(&error.to_string(), words);
    error
}

#[track_caller]
pub fn has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in: {text}");
    }
}

/// Waits for something that no channel announces.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < LONG, "it never came to pass that {what}");
        thread::sleep(ms(2));
    }
}

pub fn status(coordinator: &Coordinator) -> Value {
    serde_json::from_str(&coordinator.store().status().unwrap().to_json()).unwrap()
}

#[track_caller]
pub fn await_parked(coordinator: &Coordinator, count: usize) {
    eventually(&format!("{count} calls are parked"), || {
        status(coordinator)["parked_calls"] == count
    });
}

pub fn root_cause(agent: &Agent) -> Error {
    agent.errors().recv_timeout(LONG).unwrap()
}

/// What a coordinator and a client use if they are given no token.
pub fn default_token() -> String {
    coordination_service::internal::default_token().unwrap()
}

/// The header that opens the pages of a coordinator with this token.
pub fn as_viewer(token: &str) -> String {
    format!("Authorization: Bearer {}\r\n", viewer_key(token).unwrap())
}

/// The whole response, head and body. Without `headers` it gives the default token's viewer key.
pub fn http(address: SocketAddr, request: &str, headers: &str) -> String {
    let headers = match headers {
        "" => as_viewer(&default_token()),
        given => given.to_owned(),
    };
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream
        .write_all(format!("{request} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n").as_bytes())
        .unwrap();
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}
