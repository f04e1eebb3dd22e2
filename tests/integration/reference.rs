//! The scenarios of XLA's distributed runtime, each through `Agent` and through `runtime::Client`.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use Code::*;
use coordination_service::runtime::{Client, Service};
use coordination_service::{Agent, Code, Device, Error, Result, Topology};
use crossbeam_channel::{Receiver, bounded};

use crate::support::proxy::Proxy;
use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Front {
    Agent,
    Runtime,
}

impl Front {
    fn pick<T>(self, for_agent: T, for_runtime: T) -> T {
        if self == Front::Agent {
            for_agent
        } else {
            for_runtime
        }
    }

    /// The server stops when the box is dropped.
    fn serve(self, count: usize, heartbeat_timeout: Duration) -> (Box<dyn Send>, SocketAddr) {
        if self == Front::Agent {
            let coordinator = serve(tasks(count).heartbeat_timeout(heartbeat_timeout));
            let address = coordinator.address();
            return (Box::new(coordinator), address);
        }
        let builder = Service::builder(count)
            .heartbeat_interval(heartbeat_timeout / 2)
            .max_missing_heartbeats(2);
        let service = builder.bind("127.0.0.1:0").unwrap();
        let address = service.address();
        (Box::new(service), address)
    }

    fn node_with(
        self,
        address: SocketAddr,
        rank: usize,
        options: Options,
    ) -> (Node, Receiver<Error>) {
        let (sender, errors) = bounded(4);
        let callback = move |error: &Error| sender.send(error.clone()).unwrap_or(());
        let node = if self == Front::Agent {
            let builder = Agent::builder(address, rank)
                .connect_timeout(options.connect)
                .request_timeout(options.request);
            Node::Agent(
                builder
                    .shutdown_on_drop(!options.vanishes)
                    .on_error(callback)
                    .build()
                    .unwrap(),
            )
        } else {
            let builder = Client::builder(address, rank)
                .init_timeout(options.connect)
                .rpc_timeout(options.request);
            let builder = builder.shutdown_on_destruction(!options.vanishes);
            Node::Runtime(
                builder
                    .missed_heartbeat_callback(move |error, _| callback(error))
                    .build()
                    .unwrap(),
            )
        };
        (node, errors)
    }

    fn connected(self, address: SocketAddr, rank: usize) -> Node {
        let (node, _) = self.node_with(address, rank, OPTIONS);
        node.connect().unwrap();
        node
    }
}

#[derive(Clone, Copy)]
struct Options {
    vanishes: bool,
    connect: Duration,
    request: Duration,
}

const OPTIONS: Options = Options {
    vanishes: false,
    connect: LONG,
    request: LONG,
};

enum Node {
    Agent(Agent),
    Runtime(Client),
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $value:ty { $a:ident => $agent:expr, $c:ident => $client:expr })+) => {
        impl Node {$(
            fn $name(&self, $($argument: $kind),*) -> Result<$value> {
                match self { Node::Agent($a) => $agent, Node::Runtime($c) => $client }
            }
        )+}
    };
}
calls! {
    connect() -> () { a => a.connect(), c => c.connect() }
    shutdown() -> () { a => a.shutdown(), c => c.shutdown() }
    barrier(id: &str, timeout: Duration) -> () { a => a.wait_at_barrier(id, timeout), c => c.wait_at_barrier(id, timeout) }
    set(key: &str, value: &str) -> () { a => a.store().insert(key, value), c => c.key_value_set(key, value) }
    get(key: &str) -> Vec<u8> { a => a.store().get(key, Duration::MAX), c => c.blocking_key_value_get(key, Duration::MAX) }
    devices(list: Vec<Device>) -> Topology { a => a.enumerate_devices(list, LONG), c => c.enumerate_devices(list) }
}

fn connect_and_shutdown_are_barriers(front: Front) {
    let (_server, address) = front.serve(3, LONG);
    let callers = [AtomicUsize::new(0), AtomicUsize::new(0)];
    parallel(3, |rank| {
        let (node, _) = front.node_with(address, rank, OPTIONS);
        for (count, call) in callers.iter().zip([Node::connect, Node::shutdown]) {
            eventually("it is this task's turn", || count.load(SeqCst) == rank);
            // Gives the earlier callers time to return, were they going to.
            thread::sleep(ms(20));
            count.fetch_add(1, SeqCst);
            call(&node).unwrap();
            assert_eq!(count.load(SeqCst), 3);
        }
    });
}

fn devices_and_keys_are_exchanged(front: Front) {
    for first in [0, 1] {
        let (_server, address) = front.serve(2, LONG);
        let topologies = parallel(2, |rank| {
            let node = front.connected(address, rank);
            if rank != first {
                let observer = coordination_service::Store::connect(address).unwrap();
                let status = || observer.status().unwrap().to_string();
                eventually("the other has arrived", || {
                    status().contains("the device exchange")
                });
            }
            let ordinals: &[u32] = if rank == 0 { &[0, 0, 707] } else { &[1] };
            let topology = node
                .devices(
                    ordinals
                        .iter()
                        .map(|ordinal| Device::new(*ordinal))
                        .collect(),
                )
                .unwrap();
            node.set(&format!("key{rank}"), &format!("value{rank}"))
                .unwrap();
            assert_eq!(
                node.get(&format!("key{}", 1 - rank)).unwrap(),
                format!("value{}", 1 - rank).as_bytes()
            );
            topology
        });
        assert_eq!(topologies[0], topologies[1]);
        let seen = topologies[0]
            .devices()
            .iter()
            .map(|found| (found.global_id, found.task.index(), found.device.ordinal));
        assert_eq!(
            Vec::from_iter(seen),
            [(0, 0, 0), (1, 0, 0), (2, 0, 707), (3, 1, 1)]
        );
    }
}

/// Task 0 vanishes: first by being dropped, and then behind a proxy that goes silent.
fn after_task_0_vanishes(front: Front, survivor: impl Fn(&Node, Receiver<Error>) -> Error + Sync) {
    for goes_silent in [false, true] {
        let (_server, address) = front.serve(3, ms(1000));
        let proxy = Proxy::to(address);
        parallel(3, |rank| {
            let options = Options {
                vanishes: rank == 0,
                ..OPTIONS
            };
            let (node, errors) = front.node_with(
                if rank == 0 { proxy.address } else { address },
                rank,
                options,
            );
            node.connect().unwrap();
            if rank > 0 {
                let words = if goes_silent {
                    "sent no heartbeat for 1s"
                } else {
                    "was dropped"
                };
                has(
                    &survivor(&node, errors).root_cause().unwrap().to_string(),
                    &["worker:0", words],
                );
            } else if goes_silent {
                proxy.silence(true);
                assert_eq!(errors.recv_timeout(LONG).unwrap().code(), Unavailable);
            }
        });
    }
}

fn shutdown_fails_when_a_task_vanishes(front: Front) {
    after_task_0_vanishes(front, |node, _| {
        let error = node.shutdown().unwrap_err();
        assert!(
            front
                .pick(&[Internal, FailedPrecondition][..], &[Aborted])
                .contains(&error.code()),
            "{error}"
        );
        error
    });
}

fn callbacks_fire_when_a_task_vanishes(front: Front) {
    after_task_0_vanishes(front, |_, errors| errors.recv_timeout(LONG).unwrap());
}

fn the_service_stops_under_its_tasks(front: Front) {
    let (server, address) = front.serve(3, LONG);
    let (server, connected) = (Mutex::new(Some(server)), Barrier::new(3));
    parallel(3, |rank| {
        let (node, errors) = front.node_with(address, rank, OPTIONS);
        node.connect().unwrap();
        connected.wait();
        drop(server.lock().unwrap().take());
        assert_eq!(errors.recv_timeout(LONG).unwrap().code(), Unavailable);
        fails(
            node.shutdown(),
            front.pick(FailedPrecondition, DeadlineExceeded),
            &["stopped"],
        );
    });
}

fn late_tasks_outlast_the_request_timeout(front: Front) {
    let (_server, address) = front.serve(3, LONG);
    parallel(3, |rank| {
        thread::sleep(ms(200) * rank as u32);
        let (node, _) = front.node_with(
            address,
            rank,
            Options {
                connect: ms(20_000),
                request: ms(200),
                ..OPTIONS
            },
        );
        node.connect().and_then(|()| node.shutdown()).unwrap();
    });
}

fn connect_times_out_without_everyone(front: Front) {
    let (_server, address) = front.serve(3, LONG);
    parallel(2, |rank| {
        let (node, _) = front.node_with(
            address,
            rank,
            Options {
                connect: ms(500),
                ..OPTIONS
            },
        );
        assert!(
            fails(node.connect(), DeadlineExceeded, &[])
                .missing()
                .iter()
                .any(|task| task.index() == 2)
        );
    });
}

fn two_barriers_pass(front: Front) {
    let (_server, address) = front.serve(2, LONG);
    parallel(2, |rank| {
        let node = front.connected(address, rank);
        node.barrier("one", LONG)
            .and_then(|()| node.barrier("two", LONG))
            .and_then(|()| node.shutdown())
            .unwrap();
    });
}

fn a_late_arrival_finds_the_barrier_timed_out(front: Front) {
    let (_server, address) = front.serve(2, LONG);
    let timed_out = Barrier::new(2);
    parallel(2, |rank| {
        let node = front.connected(address, rank);
        let early = (rank == 0).then(|| node.barrier("b", ms(50)));
        timed_out.wait();
        match early {
            Some(outcome) => fails(outcome, DeadlineExceeded, &["worker:1"]),
            None => fails(
                node.barrier("b", LONG),
                front.pick(DeadlineExceeded, FailedPrecondition),
                &["timed out"],
            ),
        };
    });
}

fn different_ids_both_time_out(front: Front) {
    let (_server, address) = front.serve(2, LONG);
    // Both stay until both have timed out, since a round does not wait for one that shuts down.
    let nodes = parallel(2, |rank| front.connected(address, rank));
    parallel(2, |rank| {
        fails(
            nodes[rank].barrier(&format!("b{rank}"), ms(100)),
            DeadlineExceeded,
            &["1/2"],
        )
    });
    parallel(2, |rank| nodes[rank].shutdown().unwrap());
}

fn an_id_cannot_be_used_twice(front: Front) {
    let (_server, address) = front.serve(2, LONG);
    parallel(2, |rank| {
        let node = front.connected(address, rank);
        node.barrier("b", LONG).unwrap();
        fails(
            node.barrier("b", LONG),
            FailedPrecondition,
            &["Group::barrier"],
        );
    });
}

macro_rules! through_both_fronts {
    ($($scenario:ident)+) => {
        mod agent { $(#[test] fn $scenario() { super::$scenario(super::Front::Agent) })+ }
        mod runtime { $(#[test] fn $scenario() { super::$scenario(super::Front::Runtime) })+ }
    };
}
through_both_fronts! {
    connect_and_shutdown_are_barriers
    devices_and_keys_are_exchanged
    shutdown_fails_when_a_task_vanishes
    callbacks_fire_when_a_task_vanishes
    the_service_stops_under_its_tasks
    late_tasks_outlast_the_request_timeout
    connect_times_out_without_everyone
    two_barriers_pass
    a_late_arrival_finds_the_barrier_timed_out
    different_ids_both_time_out
    an_id_cannot_be_used_twice
}
