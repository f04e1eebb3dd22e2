//! The listener for PyTorch's client, byte by byte. The Python package's tests use the client itself.

use std::io::{Read, Write};
use std::net::TcpStream;

use coordination_service::Store;
use coordination_service::tcpstore::Server;

use crate::relays::relay_to;
use crate::support::proxy::Proxy;
use crate::support::*;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

fn dial(server: &Server) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", server.port())).unwrap();
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream
}

fn read_byte(mut stream: &TcpStream) -> Option<u8> {
    let mut byte = [0];
    stream.read_exact(&mut byte).ok().map(|()| byte[0])
}

#[test]
fn writes_that_get_no_reply_are_drained() {
    let (hub, [agent]) = cluster();
    let server = Server::start(agent.store(), |error| panic!("{error}")).unwrap();
    let mut client = dial(&server);
    client.write_all(&[12]).unwrap();
    assert_eq!(read_byte(&client), Some(1));
    let sets = (0..200).flat_map(|key| [vec![1], string(&format!("/{key}")), string("v")].concat());
    client.write_all(&Vec::from_iter(sets)).unwrap();
    assert!(server.drain(LONG));
    assert_eq!(hub.store().count("keys").unwrap(), 200);
}

#[test]
fn a_wait_is_taken_back_by_a_cancel_or_a_close_and_a_bad_call_closes_only_its_connection() {
    let (hub, [agent]) = cluster();
    let server = Server::start(agent.store(), |_| ()).unwrap();
    let wait = [vec![6], 1u64.to_ne_bytes().to_vec(), string("/absent")].concat();
    let (mut cancelled, mut closed, mut bad) = (dial(&server), dial(&server), dial(&server));
    cancelled.write_all(&wait).unwrap();
    closed.write_all(&wait).unwrap();
    await_parked(&hub, 2);
    assert!(server.drain(LONG));
    bad.write_all(&[99]).unwrap();
    assert_eq!(read_byte(&bad), None);
    cancelled.write_all(&[12]).unwrap();
    assert_eq!(read_byte(&cancelled), Some(1));
    drop(closed);
    await_parked(&hub, 0);
}

#[test]
fn nccls_poll_stays_behind_its_relay_until_the_key_is_set() {
    let hub = serve(tasks(1));
    let link = Proxy::to(hub.address());
    let relay = relay_to(link.address);
    let server = Server::start(Store::connect(relay.address()).unwrap(), |error| {
        panic!("{error}")
    });
    let client = dial(&server.unwrap());
    let key = string("/exception_dump");
    let is_present = || {
        let check = [&[5][..], &1u64.to_ne_bytes(), &key].concat();
        (&client).write_all(&check).unwrap();
        read_byte(&client) == Some(0)
    };
    *link.faults.recording.lock() = Some(Vec::new());
    assert!((0..100).all(|_| !is_present()));
    let sent = link.faults.recording.lock().take().unwrap();
    // The first check, and the watch.
    assert_eq!(
        String::from_utf8_lossy(&sent)
            .matches("exception_dump")
            .count(),
        2
    );

    eventually("an idle connection's watch ends", || {
        hub.status().watchers == 0
    });
    assert!(!is_present());

    hub.store().set("keys/kexception_dump", "3").unwrap();
    eventually("another rank's write is seen", is_present);
    hub.store().delete("keys/kexception_dump").unwrap();
    assert!(!is_present());
    (&client)
        .write_all(&[vec![1], key.clone(), string("0")].concat())
        .unwrap();
    assert!(is_present());
}
