//! What comes to the coordinator by a link. Each message is one input to the rules.

use std::sync::Arc;
use std::time::Duration;

use super::admission::{Admitted, Route};
use super::effects::Effects;
use super::shared::{Core, Shared};
use crate::budget::Payload;
use crate::error::Result;
use crate::front::handshake::is_routine;
use crate::front::link::Link;
use crate::protocol::link::{Caller, Control, Down, Up};
use crate::protocol::{Heartbeat, Hello, Request};
use crate::state::{ClientId, Input, Response};

pub fn take_message(shared: &Shared, link: &Arc<Link>, message: Up) {
    let mut core = shared.lock_for_client(|| link.keep_alive());
    if !core.registry.has_link(link) {
        return;
    }
    let mut effects = Effects::default();
    match message {
        Up::Attach { hello } => attach(shared, &mut core, link, hello, &mut effects),
        Up::Heartbeats {
            senders, heartbeat, ..
        } => hear(shared, &mut core, link, senders, heartbeat, &mut effects),
        Up::Ended {
            control: Control { client, attempt },
            was_closed,
        } => {
            dismiss_if_stranger(&core, link, client);
            let input = match was_closed {
                true => Input::ControlClosed { client, attempt },
                false => Input::ControlBroken { client, attempt },
            };
            let output = shared.step(&mut core, input);
            shared.address(&mut core, output, &mut effects);
        }
        Up::Lost {
            host,
            silence,
            controls,
        } => {
            for control in &controls {
                dismiss_if_stranger(&core, link, control.client);
            }
            let output = shared.step(
                &mut core,
                Input::RelayLost {
                    host,
                    silence,
                    controls,
                },
            );
            shared.address(&mut core, output, &mut effects);
        }
        Up::Name { .. } | Up::Ping | Up::Requests { .. } | Up::Reads { .. } => {}
    }
    shared.release(core, effects);
}

fn hear(
    shared: &Shared,
    core: &mut Core,
    link: &Link,
    mut senders: Vec<Control>,
    heartbeat: Heartbeat,
    effects: &mut Effects,
) {
    senders.retain(|sender| !dismiss_if_stranger(core, link, sender.client));
    let is_goodbye = heartbeat.goodbye.is_some();
    let clients = Vec::from_iter(senders.iter().map(|sender| sender.client));
    let output = shared.step(core, Input::Heartbeats { senders, heartbeat });
    let Some(Response::Heartbeats(responses)) = shared.address(core, output, effects) else {
        unreachable!("the rules answer every heartbeat");
    };
    let mut clients = clients.into_iter();
    // Posted before the effects, so that a goodbye is answered before its client is dismissed.
    for same in responses.chunk_by(PartialEq::eq) {
        link.post(&Down::Responses {
            clients: clients.by_ref().take(same.len()).collect(),
            response: core.without_unsaved_news(same[0].clone(), is_goodbye),
        });
    }
}

/// Dismisses a client that does not come by this link, and returns whether it did.
///
/// The relay may still know it, since a dismissal can overtake a welcome that waits for the disk.
fn dismiss_if_stranger(core: &Core, link: &Link, client: ClientId) -> bool {
    let is_stranger = !core.relayed.has(link.id, client);
    if is_stranger {
        link.post(&Down::Dismiss { client });
    }
    is_stranger
}

fn attach(shared: &Shared, core: &mut Core, link: &Arc<Link>, hello: Hello, effects: &mut Effects) {
    let connection = hello.connection();
    let must_commit = shared.must_commit_first(&hello) && core.commits.refusal.is_none();
    match shared.admit(
        core,
        &hello,
        Route::Link(link.id),
        link.reached_at(),
        effects,
    ) {
        Ok(Admitted { rank, params, .. }) => {
            let welcome = Down::Welcome {
                connection,
                rank,
                params,
            };
            if must_commit {
                let mut held = Effects::default();
                held.for_link(link).push(welcome);
                shared.welcome_after_commit(core, &hello, held);
            } else {
                // Under the lock, so that it is before any notice.
                link.post(&welcome);
            }
        }
        Err(error) => {
            if !is_routine(&error) {
                let (host, refusal) = (link.host(), error.clone());
                let recorded = shared.step(core, Input::Refused { host, refusal });
                shared.address(core, recorded, effects);
            }
            link.post(&Down::Refusal { connection, error });
        }
    }
}

pub fn take_requests(
    shared: &Shared,
    link: &Arc<Link>,
    mut callers: Vec<Caller>,
    request: Request,
    payload: Result<Payload>,
) {
    if let Some(answer) = shared.answer_without_rules(&request) {
        return link.post_reply(callers, &answer);
    }
    let keep_alive = || link.keep_bulk_alive();
    let timeout = shared.config.heartbeat_timeout;
    let turn = (request.is_bulk()).then(|| shared.bulk_gate.enter(timeout, keep_alive));
    let mut core = shared.lock_for_client(|| link.keep_alive());
    let mut effects = Effects::default();
    callers.retain(|caller| expect_reply(&mut core, link, *caller, &request));
    let ask_all = || match payload {
        Ok(payload) if payload.bytes.is_empty() => {
            let output = shared.step(&mut core, Input::Requests { callers, request });
            shared.address(&mut core, output, &mut effects);
        }
        // Only a lone caller has a payload, or has had one refused.
        payload => {
            if let Some(&caller) = callers.first() {
                let output = shared.ask(&mut core, caller, request, payload);
                shared.address(&mut core, output, &mut effects);
            }
        }
    };
    match turn {
        Some(turn) => {
            let link = link.clone();
            turn.run(move || link.keep_bulk_alive(), ask_all);
        }
        None => ask_all(),
    }
    shared.release(core, effects);
}

/// Has a caller's reply go to this link. Returns false if its request is not to be applied.
fn expect_reply(core: &mut Core, link: &Arc<Link>, caller: Caller, request: &Request) -> bool {
    // A request that was given up can arrive after its slot's next, which took the other lane.
    let is_overtaken = core.routes.awaited(caller.into()) > Some(caller.sequence);
    if is_overtaken || dismiss_if_stranger(core, link, caller.client) {
        return false;
    }
    if let Some(refusal) = core.refusal_by_disk(caller, request) {
        link.post_reply(vec![caller], &refusal);
        return false;
    }
    core.routes.insert(caller, link.clone());
    true
}

pub fn close_link(shared: &Shared, link: &Arc<Link>, silence: Duration) {
    let mut core = shared.core.lock();
    if !core.registry.remove_link(link) || core.stopped {
        return;
    }
    let clients = core.relayed.remove_peer(link.id).into_iter();
    let controls = clients.filter_map(|(_, control)| control).collect();
    let host = link.host();
    let output = shared.step(
        &mut core,
        Input::RelayLost {
            host,
            silence,
            controls,
        },
    );
    shared.carry_out(core, output);
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::{Agent, Coordinator, Relay, Store};

    fn relayed_task(heartbeat_timeout: Duration) -> (Coordinator, Relay, Agent) {
        let builder = Coordinator::builder().tasks(1);
        let builder = builder.heartbeat_timeout(heartbeat_timeout);
        let coordinator = builder.bind("127.0.0.1:0").unwrap();
        let builder = Relay::builder(Store::builder(coordinator.address()));
        let relay = builder.bind("127.0.0.1:0").unwrap();
        let agent = Agent::builder(relay.address(), 0).connect().unwrap();
        (coordinator, relay, agent)
    }

    #[test]
    fn a_wedged_coordinator_falls_silent_though_a_bulk_request_waits_its_turn() {
        let timeout = Duration::from_millis(400);
        let (coordinator, _relay, agent) = relayed_task(timeout);
        let shared = &coordinator.shared;
        let _wedged = (shared.bulk_gate.enter(timeout, || ()), shared.core.lock());
        let outcome = agent.store().delete("key");
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains("was silent for"), "{message}");
    }

    #[test]
    fn a_large_value_may_queue_for_as_long_as_the_coordinator_is_busy() {
        let timeout = Duration::from_secs(1);
        let (coordinator, relay, agent) = relayed_task(timeout);
        // A busy coordinator opens no connection, so each call has one ready.
        let stores = [(); 2].map(|()| Store::connect(relay.address()).unwrap());
        stores.iter().for_each(|it| it.set("key", "").unwrap());
        let value = vec![0; 32 << 20];
        let held = coordinator.shared.core.lock();
        thread::scope(|scope| {
            let calls = (stores.each_ref()).map(|it| scope.spawn(|| it.set("key", &value)));
            thread::sleep(timeout * 5 / 2);
            drop(held);
            assert_eq!(calls.map(|call| call.join().unwrap()), [Ok(()), Ok(())]);
        });
        assert_eq!(agent.shutdown(), Ok(()));
    }
}
