//! Bytes on a socket, for what the library would never send.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::{LONG, default_token};

pub struct Raw(pub TcpStream);

pub fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

pub fn frame(fields: &[u8], payload: &[u8]) -> Vec<u8> {
    let lengths = [4 + fields.len() + payload.len(), fields.len()]
        .map(|length| (length as u32).to_be_bytes());
    [lengths.as_flattened(), fields, payload].concat()
}

/// The first hello of a client that is no task, or of the task `worker:index`.
pub fn hello(versions: [u16; 2], client: u64, index: Option<u32>, slot: Option<u32>) -> Vec<u8> {
    let task = index.map_or(vec![0], |index| {
        [&[1], &text("worker")[..], &index.to_be_bytes()].concat()
    });
    let slot = slot.map_or(vec![0], |slot| [&[1], &slot.to_be_bytes()[..]].concat());
    let versions = versions.map(u16::to_be_bytes);
    let attempt = 1u64.to_be_bytes();
    let parts = [
        b"\x01COORD",
        versions.as_flattened(),
        &[0; 16],
        &text(""),
        &client.to_be_bytes(),
        &task,
        &slot,
        &attempt,
        &[0],
    ];
    frame(&parts.concat(), &[])
}

/// A request to join that expects no particular cluster, and waits without limit.
pub fn join() -> Vec<u8> {
    [&[0x10], &text("h")[..], &[0; 4], &[0], &[0xff; 8]].concat()
}

impl Raw {
    pub fn send(address: SocketAddr, bytes: &[u8]) -> Raw {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        stream.write_all(bytes).unwrap();
        Raw(stream)
    }

    pub fn welcomed(
        address: SocketAddr,
        client: u64,
        index: Option<u32>,
        slot: Option<u32>,
    ) -> Raw {
        let (raw, answer) = Raw::proving(address, &hello([2, 2], client, index, slot));
        assert_eq!(answer[0], 0x04);
        raw
    }

    /// Sends a hello, and proves the default token if it is asked to. Returns the welcome or the refusal too.
    pub fn proving(address: SocketAddr, hello: &[u8]) -> (Raw, Vec<u8>) {
        let mut raw = Raw::send(address, hello);
        let mut answer = raw.receive();
        if let [0x02, nonce @ ..] = &answer[..] {
            let mac = Hmac::<Sha256>::new_from_slice(default_token().as_bytes()).unwrap();
            let proof = mac.chain_update([&[1], nonce, &hello[8..]].concat());
            let response = [&[0x03], &proof.finalize().into_bytes()[..]].concat();
            raw.0.write_all(&frame(&response, &[])).unwrap();
            answer = raw.receive();
        }
        (raw, answer)
    }

    /// The fields and the payload of the next frame.
    pub fn receive(&mut self) -> Vec<u8> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length).unwrap();
        let mut body = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut body).unwrap();
        body.split_off(4)
    }

    pub fn request(&mut self, sequence: u64, fields: &[u8], payload: &[u8]) -> Vec<u8> {
        self.0
            .write_all(&frame(&[&sequence.to_be_bytes(), fields].concat(), payload))
            .unwrap();
        self.receive()
    }

    /// All that arrives until the coordinator closes the connection, which it must.
    pub fn until_closed(mut self) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
