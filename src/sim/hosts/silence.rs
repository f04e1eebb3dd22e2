//! A host that is cut off between answering the roll call and the start.

use std::net::Ipv4Addr;

use super::{TURN, coordinator};
use crate::budget::Payload;
use crate::protocol::hosts::{Offer, Policy, Report};
use crate::protocol::{Heartbeat, Request};
use crate::sim::{HEARTBEAT_TIMEOUT, hello, ms};
use crate::state::{CallId, ClientId, Input, State, Time};

fn ask(state: &mut State, client: ClientId, sequence: u64, request: Request) {
    let input = Input::Request {
        call: CallId { client, slot: 0 },
        sequence,
        request,
        payload: Ok(Payload::new(Vec::new(), state.budget())),
    };
    state.apply(Time::ZERO, input);
}

/// The number of hosts in the first generation, if the second of two is silent until `back_at`.
fn hosts_chosen(back_at: Time) -> usize {
    let mut state = coordinator(Policy {
        settle: HEARTBEAT_TIMEOUT - ms(200),
        ..Policy::new(1, 3)
    });
    for client in 0..2 {
        let (hello, reached_at) = (hello(client, None), None);
        state.apply(Time::ZERO, Input::Attach { hello, reached_at });
        let (offer, ip) = (
            Offer::new(format!("n{client}"), 1),
            Ipv4Addr::LOCALHOST.into(),
        );
        ask(&mut state, client, 1, Request::Enlist { offer, ip });
        let report = Report::Ready {
            roll_call: 1,
            port: 1,
        };
        ask(&mut state, client, 2, Request::HostReport { report });
    }
    let mut now = Time::ZERO;
    while state.hosts().unwrap().generation() == 0 {
        assert!(now < 2 * HEARTBEAT_TIMEOUT, "no generation starts");
        now += TURN;
        state.apply(now, Input::Tick);
        for client in 0..if now < back_at { 1 } else { 2 } {
            let heartbeat = Heartbeat::default();
            state.apply(
                now,
                Input::Heartbeat {
                    client,
                    attempt: 0,
                    heartbeat,
                },
            );
        }
    }
    let statuses = state.hosts().unwrap().statuses();
    statuses.iter().filter(|it| !it.ranks.is_empty()).count()
}

#[test]
fn a_generation_waits_until_a_silent_host_is_back_or_is_lost() {
    assert_eq!(hosts_chosen(Time::MAX), 1);
    assert_eq!(hosts_chosen(HEARTBEAT_TIMEOUT - ms(100)), 2);
}
