//! A reset of the control connection is a death only if a declared sentinel is closed beside it.

use std::io::Write;
use std::thread;

use coordination_service::Code::*;
use coordination_service::{Agent, Coordinator, Limits, Store};
use socket2::SockRef;

use crate::support::proxy::Proxy;
use crate::support::raw::{self, Raw, frame, hello};
use crate::support::*;

const WELCOME: u8 = 0x04;
const SENTINEL: u8 = 0x19;
const DONE: u8 = 0x82;
const JOINED: u8 = 0x87;

struct RawTask {
    coordinator: Served,
    control: Raw,
    call: Raw,
}

impl RawTask {
    fn join() -> RawTask {
        let coordinator = serve(tasks(1).reconnect_grace(ms(10)).heartbeat_timeout(ms(1500)));
        let control = Raw::welcomed(coordinator.address(), 7, Some(0), None);
        let mut call = Raw::welcomed(coordinator.address(), 7, Some(0), Some(0));
        assert_eq!(call.request(1, &raw::join(), &[])[0], JOINED);
        RawTask {
            coordinator,
            control,
            call,
        }
    }

    /// A connection that may become a sentinel: the spare slot, and attempt 0.
    fn candidate(&self) -> Raw {
        let mut hello = hello([2, 2], 7, Some(0), Some(256));
        let attempts_last_byte = hello.len() - 2;
        hello[attempts_last_byte] = 0;
        let (candidate, answer) = Raw::proving(self.coordinator.address(), &hello);
        assert_eq!(answer[0], WELCOME);
        candidate
    }

    fn sentinel(&self) -> Raw {
        let mut sentinel = self.candidate();
        assert_eq!(sentinel.request(1, &[SENTINEL], &[]), [DONE]);
        sentinel
    }

    /// Closes the call connection, resets the control connection, and expects this cause.
    fn end(self, words: &str) {
        drop(self.call);
        reset(self.control);
        fails(self.coordinator.wait(), Unavailable, &[words]);
    }
}

fn reset(connection: Raw) {
    SockRef::from(&connection.0)
        .set_linger(Some(ms(0)))
        .unwrap();
}

#[test]
fn a_sentinel_that_closes_beside_a_reset_starts_the_grace() {
    let task = RawTask::join();
    drop(task.sentinel());
    task.end("closed its connection");
}

#[test]
fn the_close_of_any_other_connection_says_nothing() {
    let task = RawTask::join();
    drop(task.candidate());
    task.end("no heartbeat");
}

#[test]
fn a_sentinel_that_is_reset_says_nothing() {
    let task = RawTask::join();
    reset(task.sentinel());
    task.end("no heartbeat");
}

#[test]
fn a_sentinel_that_was_closed_long_before_says_nothing() {
    let mut task = RawTask::join();
    drop(task.sentinel());
    for _ in 0..4 {
        task.control.0.write_all(&frame(&[0; 23], &[])).unwrap();
        task.control.receive();
        thread::sleep(ms(150));
    }
    task.end("no heartbeat");
}

fn connections(coordinator: &Coordinator) -> usize {
    coordinator.store().status().unwrap().connections
}

/// Sends many heartbeats, with one call in flight at a time, until the agent has a sentinel.
fn open_sentinel(coordinator: &Coordinator, agent: &Agent, connections_with_it: usize) {
    eventually("it has a sentinel", || {
        let get = agent.store().start_get("never", LONG).unwrap();
        thread::sleep(ms(2));
        get.cancel();
        get.wait().unwrap_err();
        connections(coordinator) == connections_with_it
    });
}

#[test]
fn a_busy_agent_outlives_a_firewalls_reset_and_opens_another_sentinel() {
    outlive_a_firewalls_reset(false);
}

#[cfg(feature = "tls")]
#[test]
fn a_busy_agent_outlives_a_firewalls_reset_and_opens_another_sentinel_with_tls() {
    outlive_a_firewalls_reset(true);
}

fn outlive_a_firewalls_reset(tls: bool) {
    let coordinator = serve(
        tasks(1)
            .token(TOKEN)
            .tls(tls)
            .heartbeat_timeout(ms(4000))
            .reconnect_grace(ms(50)),
    );
    let proxy = Proxy::to(coordinator.address());
    let agent = Agent::builder(proxy.address, 0)
        .token(TOKEN)
        .tls(tls)
        .connect()
        .unwrap();
    let with_sentinel = connections(&coordinator) + 1;
    open_sentinel(&coordinator, &agent, with_sentinel);
    proxy.silence(true);
    proxy.reset_all();
    thread::sleep(ms(600));
    proxy.silence(false);
    open_sentinel(&coordinator, &agent, with_sentinel);
    agent.shutdown().and_then(|()| coordinator.wait()).unwrap();
}

#[test]
fn a_sentinel_takes_no_slot_and_gives_its_place_to_whoever_needs_one() {
    // Six places are shared, which is room for the coordinator's own store and two more.
    let limits = Limits::default().connections(12).calls_in_flight(1);
    let coordinator = serve(tasks(1).limits(limits));
    let agent = Agent::builder(coordinator.address(), 0).connect().unwrap();
    open_sentinel(&coordinator, &agent, connections(&coordinator) + 1);
    let stores = [(); 2].map(|()| Store::connect(coordinator.address()).unwrap());
    for store in &stores {
        store.set("k", "v").unwrap();
    }
    assert_eq!(connections(&coordinator), 8);
    agent.store().set("k", "v").unwrap();
    agent.shutdown().unwrap();
}
