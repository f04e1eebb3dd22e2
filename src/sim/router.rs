//! What a relay's router passes on, to whom, and how soon. The `world` shows that jobs survive it.

use std::time::Duration;

use super::{hello, ms};
use crate::budget::{Budget, Payload};
use crate::cluster::ranks::RankSet;
use crate::error::{Code, Error};
use crate::limits::BULKY_BYTES;
use crate::protocol::lease::LockReport;
use crate::protocol::link::{Caller, Control, Down, MOST_CLIENTS, Up};
use crate::protocol::sync_point::Proposal;
use crate::protocol::{Heartbeat, Hello, OpenSection, Operation, Request, RequestId, Scope, Span};
use crate::relay::batch::Upward;
use crate::relay::router::{Peer, Router};
use crate::state::{ClientId, Time};

const TIMEOUT: Duration = Duration::from_millis(2400);
const INTERVAL: Duration = Duration::from_millis(600);
const BELOW: Peer = Peer::Link(7);
const HOLD: Duration = Duration::from_millis(2);

/// A router whose clients are numbered from 0, as their ranks are.
struct Relay {
    router: Router,
    now: Time,
}

impl Relay {
    fn with(peers: &[Peer]) -> Relay {
        let now = ms(1000);
        let mut relay = Relay {
            router: Router::new(now, TIMEOUT),
            now,
        };
        for (client, peer) in (0..).zip(peers) {
            relay.welcome(*peer, hello(client, None));
        }
        relay.sent();
        relay
    }

    fn welcome(&mut self, peer: Peer, hello: Hello) -> Vec<(Peer, Down)> {
        let (connection, rank) = (hello.connection(), Some(hello.client as u32));
        self.take(peer, Up::Attach { hello });
        self.router.route(Down::Welcome {
            connection,
            rank,
            params: Default::default(),
        })
    }

    fn take(&mut self, peer: Peer, message: Up) -> Vec<ClientId> {
        self.router.take_message(self.now, peer, message)
    }

    fn ask(
        &mut self,
        clients: impl IntoIterator<Item = ClientId>,
        request: &Request,
        bytes: usize,
    ) -> Vec<ClientId> {
        let payload = Payload::new(vec![0; bytes], &Budget::new(u64::MAX));
        let callers = clients.into_iter().map(caller).collect();
        self.router
            .take_requests(self.now, Peer::Own, callers, request.clone(), Ok(payload))
    }

    /// What is due now, less the pings. Requests are shown by their callers.
    fn sent(&mut self) -> Vec<Up> {
        let message = |upward| match upward {
            Upward::Message(message) => message,
            Upward::Requests { callers, .. } => Up::Requests {
                callers,
                refusal: None,
            },
        };
        let all = self.router.take_due(self.now).into_iter().map(message);
        all.filter(|it| *it != Up::Ping).collect()
    }

    /// How long until anything but a ping goes up, and what does.
    fn next(&mut self) -> (Duration, Vec<Up>) {
        let began = self.now;
        loop {
            self.now = self.now.max(self.router.next_due());
            assert!(self.now < began + TIMEOUT, "nothing goes up");
            if let sent @ [_, ..] = &self.sent()[..] {
                return (self.now - began, sent.to_vec());
            }
        }
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        assert_eq!(self.sent(), []);
    }
}

fn control(client: ClientId) -> Control {
    Control { client, attempt: 0 }
}

fn caller(client: ClientId) -> Caller {
    Caller {
        client,
        slot: 0,
        sequence: 1,
    }
}

fn requests(clients: &[ClientId]) -> Up {
    Up::Requests {
        callers: clients.iter().copied().map(caller).collect(),
        refusal: None,
    }
}

fn heartbeats(clients: &[ClientId], may_wait: bool, heartbeat: &Heartbeat) -> Up {
    let senders = clients.iter().copied().map(control).collect();
    Up::Heartbeats {
        senders,
        may_wait,
        heartbeat: heartbeat.clone(),
    }
}

fn round(scope: Scope, members: &[u32]) -> Request {
    let members = RankSet::from_iter(members.iter().copied());
    Request::Round {
        scope,
        name: "step".into(),
        members,
        operation: Operation::Barrier,
        timeout: TIMEOUT,
    }
}

#[test]
fn a_close_and_a_reset_go_up_at_once_as_what_they_are() {
    for (peer, other) in [(Peer::Own, BELOW), (BELOW, Peer::Own)] {
        for was_closed in [true, false] {
            let mut relay = Relay::with(&[peer]);
            let ended = Up::Ended {
                control: control(0),
                was_closed,
            };
            assert!(relay.take(other, ended.clone()).is_empty());
            assert_eq!(relay.sent(), [], "another peer has ended the connection");
            relay.take(peer, ended.clone());
            assert_eq!(relay.sent(), [ended]);
        }
    }
}

#[test]
fn a_busy_coordinators_keep_alive_reaches_every_client() {
    let mut relay = Relay::with(&[Peer::Own, BELOW]);
    let empty = |client| Down::Responses {
        clients: vec![client],
        response: Default::default(),
    };
    assert_eq!(
        relay.router.route(Down::Busy),
        [(Peer::Own, empty(0)), (BELOW, empty(1))]
    );
    assert_eq!(relay.router.route(Down::Pong), []);
}

#[test]
fn an_idle_link_is_pinged_three_times_an_interval() {
    let mut relay = Relay::with(&[]);
    for _ in 0..3 {
        assert_eq!(relay.router.next_due(), relay.now + INTERVAL / 3);
        relay.now += INTERVAL / 3;
        assert!(matches!(
            relay.router.take_due(relay.now)[..],
            [Upward::Message(Up::Ping)]
        ));
    }
}

#[test]
fn only_a_heartbeat_that_is_on_time_and_has_no_news_waits_for_the_ping() {
    let plain = Heartbeat::default;
    let section = |age| Heartbeat {
        sections: vec![OpenSection {
            name: "s".into(),
            age,
            limit: ms(5),
        }],
        ..plain()
    };
    let on_time = INTERVAL * 7 / 8;
    for (gap, heartbeat, may_wait) in [
        (on_time, plain(), true),
        (on_time, section(ms(4)), true),
        (on_time - ms(1), plain(), false),
        (on_time, section(ms(5)), false),
        (
            on_time,
            Heartbeat {
                probe: 1,
                ..plain()
            },
            false,
        ),
        (
            on_time,
            Heartbeat {
                proposal: Some(Proposal { notice: 1, step: 0 }),
                ..plain()
            },
            false,
        ),
        (
            on_time,
            Heartbeat {
                cancels: vec![RequestId {
                    slot: 0,
                    sequence: 1,
                }],
                ..plain()
            },
            false,
        ),
        (
            on_time,
            Heartbeat {
                locks: Some(LockReport {
                    stamp: 1,
                    last_ticket: 1,
                    tickets: vec![],
                }),
                ..plain()
            },
            false,
        ),
        (
            on_time,
            Heartbeat {
                report: Some((Code::Internal, String::new())),
                ..plain()
            },
            false,
        ),
        (
            on_time,
            Heartbeat {
                goodbye: Some(String::new()),
                ..plain()
            },
            false,
        ),
    ] {
        let mut relay = Relay::with(&[Peer::Own]);
        relay.take(Peer::Own, heartbeats(&[0], false, &plain()));
        assert_eq!(relay.sent(), [heartbeats(&[0], false, &plain())]);
        relay.wait(gap);
        relay.take(Peer::Own, heartbeats(&[0], false, &heartbeat));
        let hold = if may_wait {
            INTERVAL / 3
        } else {
            Duration::ZERO
        };
        assert_eq!(
            relay.next(),
            (hold, vec![heartbeats(&[0], may_wait, &heartbeat)])
        );
    }
}

#[test]
fn a_rack_merges_only_equal_routine_heartbeats_and_ages_their_spans() {
    let mut relay = Relay::with(&[BELOW; 4]);
    let plain = Heartbeat::default();
    let with_span = |age| Heartbeat {
        spans: vec![Span {
            name: "s".into(),
            index: 0,
            weight: 1,
            age,
            length: ms(1),
        }],
        ..plain.clone()
    };
    relay.take(BELOW, heartbeats(&[0], true, &plain));
    relay.take(BELOW, heartbeats(&[1], true, &with_span(ms(1))));
    assert_eq!(relay.take(BELOW, heartbeats(&[2, 9], true, &plain)), [9]);
    let aged = with_span(ms(1) + INTERVAL / 3);
    assert_eq!(
        relay.next(),
        (
            INTERVAL / 3,
            vec![
                heartbeats(&[0, 2], false, &plain),
                heartbeats(&[1], false, &aged)
            ]
        )
    );

    relay.take(BELOW, heartbeats(&[0], true, &plain));
    relay.take(BELOW, heartbeats(&[3], false, &plain));
    assert_eq!(
        relay.sent(),
        [
            heartbeats(&[0], false, &plain),
            heartbeats(&[3], false, &plain)
        ]
    );
}

#[test]
fn no_message_carries_more_than_its_limit_of_clients() {
    let most = MOST_CLIENTS as ClientId;
    let mut relay = Relay::with(&[BELOW; MOST_CLIENTS + 1]);
    let (all, plain) = (Vec::from_iter(0..most), Heartbeat::default());
    for clients in [&all[..2], &all[2..], &[most]] {
        relay.take(BELOW, heartbeats(clients, true, &plain));
    }
    assert_eq!(
        relay.next().1,
        [
            heartbeats(&all, false, &plain),
            heartbeats(&[most], false, &plain)
        ]
    );

    let mut relay = Relay::with(&[Peer::Own; MOST_CLIENTS + 1]);
    for clients in [0..2, 2..most, most..most + 1] {
        relay.ask(clients, &Request::Shutdown, 0);
    }
    assert_eq!(relay.sent(), [requests(&all), requests(&[most])]);
}

#[test]
fn arrivals_wait_only_for_this_relays_members_and_only_for_a_moment() {
    for (members, own) in [
        (&[][..], &[0, 1, 2][..]),
        (&[0, 2], &[0, 2]),
        (&[1, 2, 7, 8], &[1, 2]),
    ] {
        let mut relay = Relay::with(&[Peer::Own; 3]);
        let barrier = round(Scope::Reusable, members);
        for client in own {
            assert_eq!(relay.sent(), []);
            relay.ask([*client], &barrier, 0);
        }
        assert_eq!(relay.sent(), [requests(own)]);
    }
    let mut relay = Relay::with(&[Peer::Own; 4]);
    relay.ask([0], &round(Scope::Reusable, &[]), BULKY_BYTES);
    assert_eq!(relay.next(), (HOLD, vec![requests(&[0])]));
    relay.ask([1], &round(Scope::Reusable, &[]), BULKY_BYTES + 1);
    assert_eq!(relay.sent(), [requests(&[1])]);
    relay.ask([2], &round(Scope::Live { live_set: 1 }, &[]), 0);
    assert_eq!(relay.sent(), [requests(&[2])]);
    relay.ask([3], &round(Scope::OneShot, &[]), 0);
    assert_eq!(relay.next(), (HOLD, vec![requests(&[3])]));
}

#[test]
fn a_get_follows_an_equal_one_that_is_on_its_way() {
    let mut relay = Relay::with(&[Peer::Own; 4]);
    let get = |key: &str| Request::TryGet { key: key.into() };
    assert_eq!(relay.ask([0, 9], &get("k"), 0), [9]);
    relay.ask([3], &get("other"), 0);
    assert_eq!(relay.sent(), [requests(&[0]), requests(&[3])]);
    relay.ask([1], &get("k"), 0);
    relay.ask([2], &get("k"), 0);
    let stale = Caller {
        sequence: 0,
        ..caller(0)
    };
    relay
        .router
        .route_replies(relay.now, vec![stale, caller(3)]);
    assert_eq!(relay.sent(), []);
    let routed = relay.router.route_replies(relay.now, vec![caller(0)]);
    assert_eq!(Vec::from_iter(routed), [(Peer::Own, vec![caller(0)])]);
    assert_eq!(relay.sent(), [requests(&[1, 2])]);
}

#[test]
fn a_client_that_moves_is_dismissed_where_it_was_and_a_lost_link_names_the_rest() {
    let mut relay = Relay::with(&[BELOW, BELOW, BELOW]);
    let routed = relay.welcome(Peer::Own, hello(0, None));
    assert_eq!(routed[0], (BELOW, Down::Dismiss { client: 0 }));
    relay.welcome(
        BELOW,
        Hello {
            slot: Some(0),
            attempt: 5,
            ..hello(1, None)
        },
    );
    relay.take(
        BELOW,
        Up::Attach {
            hello: hello(8, None),
        },
    );
    let (connection, error) = (hello(8, None).connection(), Error::new(Code::Aborted, "no"));
    let refusal = Down::Refusal { connection, error };
    assert_eq!(relay.router.route(refusal.clone()), [(BELOW, refusal)]);
    relay.sent();

    let lost = |clients: &[ClientId]| Up::Lost {
        host: "n".into(),
        silence: ms(3),
        controls: clients.iter().copied().map(control).collect(),
    };
    assert!(relay.take(BELOW, lost(&[0, 2])).is_empty());
    assert_eq!(relay.sent(), [lost(&[2])]);
    relay.router.close_link(relay.now, 7, "n".into(), ms(3));
    assert_eq!(relay.sent(), [lost(&[1, 2])]);
    assert!(!relay.router.is_empty());
    relay.router.route(Down::Dismiss { client: 0 });
    assert!(relay.router.is_empty());
}
