//! Each kind of wait is interrupted over real sockets, and what it leaves behind is checked.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::{ConnectOptions, HostPlan, Hosted};
use crate::protocol::{FrameReader, Handshake, Hello, Reply, SessionParams, small_frame};
use crate::transport::interrupt::Interrupt;
use crate::{Agent, AgentState, Code, Coordinator, Result, Store, TaskState};

/// No wait here reaches it, unless an interrupt is missed.
const LONG: Duration = Duration::from_secs(30);
const SHORT_GRACE: Duration = Duration::from_millis(40);

/// Runs a wait with a hook that interrupts it on its third run, and returns the error's message.
fn interrupted<T>(grace: Duration, wait: impl FnOnce() -> Result<T>) -> String {
    let runs = AtomicUsize::new(0);
    let waiting_thread = thread::current().id();
    let hook = move || {
        assert_eq!(thread::current().id(), waiting_thread);
        runs.fetch_add(1, SeqCst) == 2
    };
    let began = Instant::now();
    let outcome = Interrupt::new(Some(Box::new(hook)), grace).scope(wait);
    // The handshake's and the search's own timeouts must not pass for an interrupt.
    assert!(began.elapsed() < Duration::from_secs(3));
    let error = outcome.err().expect("the wait was not interrupted");
    assert_eq!(error.code(), Code::Cancelled, "{error}");
    error.message().to_owned()
}

fn coordinator(tasks: usize) -> Coordinator {
    Coordinator::builder()
        .tasks(tasks)
        .bind("127.0.0.1:0")
        .unwrap()
}

fn agent(address: SocketAddr, rank: usize) -> Agent {
    Agent::builder(address, rank)
        .connect_timeout(LONG)
        .build()
        .unwrap()
}

fn on_both(agents: &[Agent; 2], call: impl Fn(&Agent) -> Result<()> + Sync) {
    thread::scope(|scope| {
        scope.spawn(|| call(&agents[0]).unwrap());
        call(&agents[1]).unwrap();
    });
}

fn running_pair() -> (Coordinator, [Agent; 2]) {
    let coordinator = coordinator(2);
    let agents = [0, 1].map(|rank| agent(coordinator.address(), rank));
    on_both(&agents, Agent::connect);
    (coordinator, agents)
}

fn welcome(version: u16) -> Vec<u8> {
    let params = SessionParams {
        recovery_timeout: Duration::ZERO,
        is_relay: false,
        version,
        incarnation: 1,
        session_id: 1,
        heartbeat_timeout: LONG,
        reconnect_grace: Duration::ZERO,
        value_bytes: 1 << 30,
        key_bytes: 1 << 10,
        calls_in_flight: 1,
    };
    small_frame(&Handshake::Welcome {
        proof: None,
        params,
    })
}

#[test]
fn a_welcome_of_another_version_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        let _: Hello = FrameReader::default().message(&mut socket, 4096).unwrap();
        socket.write_all(&welcome(3)).unwrap();
        socket
    });
    let refusal = Store::builder(address)
        .no_auth(true)
        .connect()
        .unwrap_err()
        .to_string();
    for words in [
        "speaks version 2",
        "coordinator version 3",
        "install the same",
    ] {
        assert!(refusal.contains(words), "{refusal}");
    }
    server.join().unwrap();
}

#[test]
fn still_waiting_does_not_outlast_the_request_timeout() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = Store::builder(listener.local_addr().unwrap()).no_auth(true);
    let server = thread::spawn(move || {
        let [_control, mut call] = [(); 2].map(|()| welcome_next(&listener));
        let began = Instant::now();
        while began.elapsed() < LONG && call.write_all(&small_frame(&Reply::Waiting)).is_ok() {
            thread::sleep(Duration::from_millis(20));
        }
        began.elapsed() < LONG
    });
    let store = store.request_timeout(Duration::from_secs(1));
    let store = store.connect().unwrap();
    assert_eq!(
        store.delete("k").unwrap_err().code(),
        Code::DeadlineExceeded
    );
    assert!(server.join().unwrap(), "the call went on waiting");
}

fn welcome_next(listener: &TcpListener) -> TcpStream {
    let (mut socket, _) = listener.accept().unwrap();
    let _: Hello = FrameReader::default().message(&mut socket, 4096).unwrap();
    socket
        .write_all(&welcome(crate::protocol::VERSION))
        .unwrap();
    socket
}

/// Welcomes a control and a call connection, and then neither reads nor writes until `body` ends.
fn with_frozen_coordinator(body: impl FnOnce(&Store)) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = thread::spawn(move || [(); 2].map(|()| welcome_next(&listener)));
    body(&Store::builder(address).no_auth(true).connect().unwrap());
    drop(server);
}

#[test]
fn an_interrupted_pop_takes_no_item() {
    let coordinator = coordinator(1);
    let store = coordinator.store();
    store.queue_len("q").unwrap();
    interrupted(LONG, || store.pop("q", LONG));
    store.push("q", "item").unwrap();
    assert_eq!(store.try_pop("q").unwrap().unwrap(), b"item");
}

#[test]
fn a_pop_that_races_an_interrupt_loses_no_item() {
    let coordinator = coordinator(1);
    let store = coordinator.store();
    for round in 0..100 {
        let interrupt = Interrupt::new(None, LONG);
        let popped = thread::scope(|scope| {
            let pop = scope.spawn(|| interrupt.scope(|| store.pop("q", LONG)));
            thread::sleep(Duration::from_micros(round * 5));
            scope.spawn(|| interrupt.raise());
            store.push("q", "item").unwrap();
            pop.join().unwrap()
        });
        let left = store.try_pop("q").unwrap();
        assert_ne!(popped.is_ok(), left.is_some(), "{popped:?}");
    }
}

#[test]
fn a_raised_interrupt_sends_nothing_and_ends_with_its_scope() {
    let coordinator = coordinator(1);
    let store = coordinator.store();
    store.set("k", "old").unwrap();
    let interrupt = Interrupt::without_hook();
    interrupt.raise();
    let error = interrupt.scope(|| store.set("k", "new")).unwrap_err();
    assert_eq!(error.code(), Code::Cancelled);
    assert_eq!(store.get("k", LONG).unwrap(), b"old");
}

#[test]
fn a_hook_that_declines_leaves_a_wait_to_its_outcome() {
    let coordinator = coordinator(1);
    let store = coordinator.store();
    let has_run = Arc::new(AtomicBool::new(false));
    let flag = has_run.clone();
    let hook = move || {
        flag.store(true, SeqCst);
        false
    };
    let interrupt = Interrupt::new(Some(Box::new(hook)), SHORT_GRACE);
    let outcome = interrupt.scope(|| store.get("k", Duration::from_millis(200)));
    assert_eq!(outcome.unwrap_err().code(), Code::DeadlineExceeded);
    assert!(has_run.load(SeqCst));
}

#[test]
fn an_interrupted_barrier_takes_its_arrival_back() {
    let (_coordinator, agents) = running_pair();
    interrupted(LONG, || agents[0].wait_at_barrier("once", LONG));
    on_both(&agents, |agent| agent.wait_at_barrier("once", LONG));
    interrupted(LONG, || agents[0].world().barrier("again", LONG));
    on_both(&agents, |agent| agent.world().barrier("again", LONG));
    on_both(&agents, Agent::shutdown);
}

#[test]
fn a_call_to_a_frozen_coordinator_is_abandoned_after_the_grace() {
    with_frozen_coordinator(|store| {
        let message = interrupted(SHORT_GRACE, || store.pop("q", LONG));
        assert!(message.contains("may or may not"), "{message}");
    });
}

#[test]
fn a_blocked_write_is_interrupted() {
    let value = vec![0; 64 << 20];
    with_frozen_coordinator(|store| {
        interrupted(SHORT_GRACE, || store.set("k", &value));
    });
}

#[test]
fn a_connect_that_is_interrupted_while_it_waits_for_others_can_be_tried_again() {
    let coordinator = coordinator(2);
    let agents = [0, 1].map(|rank| agent(coordinator.address(), rank));
    interrupted(LONG, || agents[0].connect());
    assert_eq!(agents[0].state(), AgentState::Disconnected);
    let tasks = agents[1].task_states().unwrap();
    assert_eq!(tasks[0].state, TaskState::Disconnected);
    on_both(&agents, Agent::connect);
    on_both(&agents, Agent::shutdown);
}

#[test]
fn a_connect_that_is_interrupted_in_its_search_can_be_tried_again() {
    // Bound, so that the port stays ours.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let agent = agent(address, 0);

    // The connection is refused, then accepted and not answered, and then stuck behind that one.
    interrupted(LONG, || agent.connect());
    socket.listen(0).unwrap();
    interrupted(LONG, || agent.connect());
    assert!(
        TcpStream::connect_timeout(&address, SHORT_GRACE).is_err()
            || cfg!(not(target_os = "linux"))
    );
    interrupted(LONG, || agent.connect());

    let _coordinator = Coordinator::builder()
        .tasks(1)
        .listen(socket.into())
        .unwrap();
    agent.connect().unwrap();
    agent.shutdown().unwrap();
}

#[test]
fn a_stuck_look_up_and_the_wait_for_another_threads_search_are_interrupted() {
    let (began, look_up_began) = mpsc::channel();
    let (_release, released) = crossbeam_channel::bounded::<()>(0);
    let mut builder = Agent::builder("coordinator.invalid", 0).connect_timeout(LONG);
    builder.options.resolver = Arc::new(move |_| {
        let _ = began.send(());
        let _ = released.recv();
        Ok(Vec::new())
    });
    let agent = builder.build().unwrap();
    let handle = Interrupt::without_hook();
    thread::scope(|scope| {
        let searching = scope.spawn(|| handle.scope(|| agent.connect()));
        look_up_began.recv().unwrap();
        interrupted(LONG, || agent.store().set("k", "v"));
        let raised = Instant::now();
        handle.raise();
        assert_eq!(
            searching.join().unwrap().unwrap_err().code(),
            Code::Cancelled
        );
        assert!(raised.elapsed() < LONG / 2);
    });
}

#[test]
fn an_interrupted_shutdown_still_ends_the_agent() {
    let (_coordinator, agents) = running_pair();
    interrupted(SHORT_GRACE, || agents[0].shutdown());
    assert_eq!(agents[0].state(), AgentState::ShutDown);
}

impl HostPlan for Coordinator {
    fn start(self: Box<Self>, _: &ConnectOptions) -> Result<Hosted> {
        let address = self.address();
        Ok(Hosted {
            pass: self.own_pass(),
            host: self,
            address,
            obstacle: None,
        })
    }
}

#[test]
fn a_host_that_waits_for_the_others_is_interrupted() {
    let coordinator = coordinator(2);
    let other = agent(coordinator.address(), 1);
    let mut builder = Agent::builder(coordinator.address(), 0);
    builder.host_plan = Some(Box::new(coordinator));
    let agents = [builder.build().unwrap(), other];
    on_both(&agents, Agent::connect);
    interrupted(LONG, || agents[0].leave());
    assert_eq!(agents[0].state(), AgentState::ShutDown);
    let cause = agents[1].errors().recv_timeout(LONG).unwrap();
    assert_eq!(cause.code(), Code::Unavailable);
}

#[test]
fn an_interrupted_sync_point_is_reached_later() {
    let (_coordinator, agents) = running_pair();
    // The other task's proposal cannot leave, so the step is not settled.
    let session = agents[1].member.running().unwrap().session.clone();
    let held = session.hold_heartbeats();
    agents[0].notify_preemption().unwrap();
    interrupted(LONG, || agents[0].reached_sync_point(0));
    drop(held);
    assert!(agents[0].reached_sync_point(0).unwrap());
    assert!(agents[1].reached_sync_point(0).unwrap());
    on_both(&agents, Agent::shutdown);
}

#[test]
fn interrupting_the_wait_for_a_pending_call_leaves_the_call_running() {
    let coordinator = coordinator(1);
    let store = coordinator.store();
    let pending = store.start_pop("q", LONG).unwrap();
    interrupted(LONG, || pending.wait());
    store.push("q", "item").unwrap();
    assert_eq!(pending.wait().unwrap(), b"item");
}

#[test]
#[cfg(feature = "state-dir")]
fn a_lock_that_is_granted_just_before_an_outage_is_not_lost() {
    let path = std::env::temp_dir().join(format!("state-{}", rand::random::<u64>()));
    let timeout = Duration::from_secs(1);
    let builder = || {
        let builder = Coordinator::builder().tasks(1).heartbeat_timeout(timeout);
        builder.state_dir(&path).fsync(false)
    };
    let first = builder().bind("127.0.0.1:0").unwrap();
    let address = first.address();
    let agent = Agent::builder(address, 0).connect().unwrap();
    let session = agent.member.running().unwrap().session.clone();
    thread::scope(|scope| {
        // The heartbeat that would give it a lease cannot leave.
        let held = session.hold_heartbeats();
        let lock = scope.spawn(|| agent.store().lock("lock", LONG).map(drop));
        while first.store().lock("lock", Duration::ZERO).is_ok() {
            thread::sleep(Duration::from_millis(1));
        }
        drop(first);
        drop(held);
        thread::sleep(timeout * 3 / 2);
        let _second = builder().bind(address).unwrap();
        assert_eq!(lock.join().unwrap(), Ok(()));
    });
    std::fs::remove_dir_all(path).unwrap();
}
