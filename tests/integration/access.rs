//! Tokens, addresses, and ports that belong to something else.

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use coordination_service::Code::*;
use coordination_service::internal::with_resolver;
use coordination_service::{Agent, Store};

use crate::support::raw::{Raw, frame, hello};
use crate::support::*;

/// A server that treats every connection in one way, until the test program ends.
fn impostor(behave: impl Fn(&mut TcpStream) + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|mut stream| behave(&mut stream))
    });
    address
}

fn answering(bytes: Vec<u8>) -> SocketAddr {
    impostor(move |stream| {
        drop(
            stream
                .write_all(&bytes)
                .and_then(|()| io::copy(stream, &mut io::sink())),
        )
    })
}

#[test]
fn every_connection_needs_the_token() {
    let (guarded, open) = (
        serve(tasks(1).token("secret\r\n")),
        serve(tasks(1).no_auth(true)),
    );
    fails(
        Agent::builder(guarded.address(), 0).no_auth(true).connect(),
        Unauthenticated,
        &["needs a token"],
    );
    fails(
        Store::builder(guarded.address()).token("guess").connect(),
        Unauthenticated,
        &["not the coordinator's"],
    );
    fails(
        Store::builder(open.address()).token("secret").connect(),
        Unauthenticated,
        &["has none"],
    );
    fails(
        Store::builder(open.address()).token(" \n").connect(),
        InvalidArgument,
        &["empty"],
    );
    let builder = Agent::builder(guarded.address(), 0).token("  secret");
    assert!(!format!("{builder:?} {:?} {guarded:?}", tasks(1).token("secret")).contains("secret"));
    let agent = builder.connect().unwrap();
    // Knowing a client's incarnation opens no call connection.
    let mut thief = Raw::send(
        guarded.address(),
        &hello([2, 2], agent.incarnation(), Some(0), Some(1)),
    );
    assert_eq!(thief.receive()[0], 0x02);
    thief
        .0
        .write_all(&frame(&[[3].as_slice(), &[0; 32]].concat(), &[]))
        .unwrap();
    assert_eq!(thief.receive()[..2], [0x05, Unauthenticated as u8]);
    agent.shutdown().unwrap();
}

#[test]
fn the_token_is_never_sent_and_a_proof_cannot_be_played_back() {
    let (sender, heard) = crossbeam_channel::unbounded();
    let address = impostor(move |stream| {
        let mut raw = Raw(stream.try_clone().unwrap());
        let hello = raw.receive();
        stream
            .write_all(&frame(&[[2].as_slice(), &[9; 16]].concat(), &[]))
            .unwrap();
        let response = raw.receive();
        stream
            .write_all(&frame(&[&[4, 1], &response[1..], &[0; 54]].concat(), &[]))
            .unwrap();
        sender.send([hello, response].concat()).unwrap();
    });
    fails(
        Store::builder(address).token("secret").connect(),
        Unauthenticated,
        &["could not prove"],
    );
    assert!(!String::from_utf8_lossy(&heard.recv().unwrap()).contains("secret"));
}

#[test]
fn a_short_token_stays_on_loopback() {
    let short = || tasks(1).token("secret");
    let advice = &["beyond loopback", "has 6", "coordinator token"];
    fails(short().bind("0.0.0.0:0"), InvalidArgument, advice);
    fails(
        short().tls(false).bind("0.0.0.0:0"),
        InvalidArgument,
        advice,
    );
    let listener = TcpListener::bind("0.0.0.0:0").unwrap();
    fails(short().listen(listener), InvalidArgument, advice);
    fails(
        short().http("[::]:0").bind("127.0.0.1:0"),
        InvalidArgument,
        advice,
    );
}

#[test]
fn with_no_settings_a_coordinator_admits_only_its_own_user() {
    let coordinator = serve(tasks(1));
    let client = || Store::builder(coordinator.address());
    client().connect().unwrap();
    client().token(default_token()).connect().unwrap();
    let advice = &["not the coordinator's", "~/.coordinator-token"];
    fails(client().token(TOKEN).connect(), Unauthenticated, advice);
    fails(
        client().no_auth(true).connect(),
        Unauthenticated,
        &["needs a token"],
    );
}

#[test]
fn both_address_families_work() {
    fails(
        Agent::builder("[::1", 0).connect(),
        InvalidArgument,
        &["\"[::1\" is not an address"],
    );
    fails(
        Agent::builder("localhost:0", 0).connect(),
        InvalidArgument,
        &["port 0"],
    );
    let only_v4 = serve(tasks(1));
    let both = |_: &str, port| {
        Ok(vec![
            (Ipv6Addr::LOCALHOST, port).into(),
            ([127, 0, 0, 1], port).into(),
        ])
    };
    with_resolver(
        Agent::builder(format!("both:{}", only_v4.address().port()), 0),
        both,
    )
    .connect()
    .unwrap()
    .shutdown()
    .unwrap();

    let dual = tasks(1).bind("[::]:0").unwrap();
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    for host in ["127.0.0.1", " tcp://localhost", "[::1]"]
        .into_iter()
        .take(2 + usize::from(has_ipv6))
    {
        Store::builder(format!("{host}:{}", dual.address().port()))
            .connect()
            .unwrap()
            .increment("n", 1)
            .unwrap();
    }
    assert_eq!(dual.store().increment("n", 0), Ok(2 + i64::from(has_ipv6)));
}

#[test]
fn a_name_may_resolve_late_and_wrongly_at_first() {
    let (coordinator, began) = (serve(tasks(1)), Instant::now());
    let (dead, right, (sender, asked)) = (
        impostor(|_| ()),
        coordinator.address(),
        crossbeam_channel::unbounded(),
    );
    let resolve = move |name: &str, _| {
        if began.elapsed() < ms(2000) {
            return Err(io::Error::other("no such host"));
        }
        sender.send(name.to_owned()).unwrap();
        Ok(vec![if sender.len() == 1 { dead } else { right }])
    };
    with_resolver(Agent::builder("late", 0), resolve)
        .connect()
        .unwrap()
        .shutdown()
        .unwrap();
    assert_eq!(Vec::from_iter(asked.try_iter()), ["late", "late"]);
}

#[test]
fn an_attempt_that_the_deadline_cuts_short_does_not_hide_the_cause() {
    // Each resolver answers once, and then hangs.
    let connect = |first: io::Result<Vec<std::net::SocketAddr>>| {
        let (answers, unanswered) = crossbeam_channel::bounded(1);
        answers.send(first).unwrap();
        let resolve = move |_: &str, _| unanswered.recv().map_err(io::Error::other)?;
        with_resolver(Agent::builder("late", 0), resolve)
            .connect_timeout(ms(900))
            .connect()
    };
    let unknown = Err(io::Error::other("no such host"));
    fails(
        connect(unknown),
        DeadlineExceeded,
        &["late:7470", "cannot resolve", "no such host"],
    );
    let closing = impostor(|stream| _ = stream.read(&mut [0]));
    fails(
        connect(Ok(vec![closing])),
        DeadlineExceeded,
        &["no handshake", "closed"],
    );
}

#[test]
fn a_resolver_that_hangs_does_not_hang_connect() {
    let (_release, released) = crossbeam_channel::bounded::<()>(0);
    let builder = with_resolver(Agent::builder("stuck", 0), move |_, _| {
        released.recv().map(|()| vec![]).map_err(io::Error::other)
    });
    fails(
        builder.connect_timeout(ms(100)).connect(),
        DeadlineExceeded,
        &["resolver does not answer"],
    );
}

#[test]
fn a_port_that_is_something_elses_is_named_as_such() {
    let connect = |address, timeout| {
        Agent::builder(address, 0)
            .connect_timeout(timeout)
            .connect()
    };
    fails(
        connect(answering(vec![]), ms(300)),
        DeadlineExceeded,
        &["no handshake", "silent"],
    );
    fails(
        connect(impostor(|stream| _ = stream.read(&mut [0])), ms(500)),
        DeadlineExceeded,
        &["no handshake", "closed"],
    );
    fails(
        connect(answering(b"HTTP/1.1 400 Bad Request\r\n\r\n".into()), LONG),
        InvalidArgument,
        &["HTTP"],
    );
    fails(
        connect(answering(vec![0xff; 64]), LONG),
        InvalidArgument,
        &["no coordinator", "4294967295 bytes"],
    );
}
