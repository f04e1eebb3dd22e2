//! A TCP proxy on loopback that cuts, delays, splits and swallows bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use socket2::SockRef;

#[derive(Default)]
pub struct Faults {
    /// Nothing passes, not even a close, until this is cleared.
    pub silent: AtomicBool,
    /// Cuts a connection in place of passing on the next reply that is not a handshake or a pulse.
    pub lose_next_reply: AtomicBool,
    /// One chunk in this many is cut at a random byte. Others are split and delayed.
    pub cut_one_in: AtomicU32,
    /// The longest chunk, in bytes, unless it is zero.
    pub longest_chunk: AtomicUsize,
    /// A pause after each chunk, in microseconds.
    pub slowness: AtomicU64,
    /// A pause before each chunk, in milliseconds. It is half of a round trip.
    pub latency: AtomicU64,
    /// How many bytes have been passed on, in both directions.
    pub bytes: AtomicU64,
    /// How many connections have been cut.
    pub cuts: AtomicU64,
    /// If it is set, every byte that arrives is added to it.
    pub recording: Mutex<Option<Vec<u8>>>,
    closed: AtomicBool,
    pairs: Mutex<Vec<Weak<Pair>>>,
    target: Mutex<Option<SocketAddr>>,
}

struct Pair {
    client: TcpStream,
    server: TcpStream,
    is_cut: AtomicBool,
    is_reset: AtomicBool,
}

impl Pair {
    /// Returns whether it was whole until now.
    fn cut(&self) -> bool {
        let was_whole = !self.is_cut.swap(true, SeqCst);
        let _ = (
            self.client.shutdown(Shutdown::Both),
            self.server.shutdown(Shutdown::Both),
        );
        was_whole
    }

    /// Wakes both pumps, which then close the sockets with a reset.
    fn reset(&self) {
        self.is_reset.store(true, SeqCst);
        for socket in [&self.client, &self.server] {
            let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Read);
        }
    }
}

pub struct Proxy {
    pub address: SocketAddr,
    pub faults: Arc<Faults>,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy {
            address: listener.local_addr().unwrap(),
            faults: Arc::default(),
        };
        proxy.retarget(target);
        let faults = proxy.faults.clone();
        thread::spawn(move || {
            for (seed, client) in (0..)
                .zip(listener.incoming().flatten())
                .take_while(|_| !faults.closed.load(SeqCst))
            {
                let Ok(server) = TcpStream::connect(faults.target.lock().unwrap()) else {
                    continue;
                };
                let _ = (client.set_nodelay(true), server.set_nodelay(true));
                let pair = Arc::new(Pair {
                    client,
                    server,
                    is_cut: false.into(),
                    is_reset: false.into(),
                });
                faults.pairs.lock().push(Arc::downgrade(&pair));
                for to_client in [false, true] {
                    let (pair, faults) = (pair.clone(), faults.clone());
                    thread::spawn(move || {
                        pump(&pair, to_client, &faults, 2 * seed + u64::from(to_client))
                    });
                }
            }
        });
        proxy
    }

    /// New connections go there.
    pub fn retarget(&self, target: SocketAddr) {
        *self.faults.target.lock() = Some(target);
    }

    pub fn silence(&self, silent: bool) {
        self.faults.silent.store(silent, SeqCst);
    }

    /// Falls silent, and closes only the server's side.
    pub fn half_close(&self) {
        self.silence(true);
        for pair in self.faults.pairs.lock().iter().filter_map(Weak::upgrade) {
            let _ = pair.server.shutdown(Shutdown::Write);
        }
    }

    pub fn cut_all(&self) {
        let pairs = std::mem::take(&mut *self.faults.pairs.lock());
        let cuts = pairs
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|pair| pair.cut())
            .count();
        self.faults.cuts.fetch_add(cuts as u64, SeqCst);
    }

    /// Resets every connection, as a firewall does. A cut looks like an orderly close.
    pub fn reset_all(&self) {
        let pairs = std::mem::take(&mut *self.faults.pairs.lock());
        for pair in pairs.iter().filter_map(Weak::upgrade) {
            pair.reset();
        }
    }

    pub fn cuts(&self) -> u64 {
        self.faults.cuts.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.faults.closed.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
        self.cut_all();
    }
}

fn pump(pair: &Pair, to_client: bool, faults: &Faults, seed: u64) {
    let (mut from, mut to) = if to_client {
        (&pair.server, &pair.client)
    } else {
        (&pair.client, &pair.server)
    };
    let (mut random, mut buffer) = (SmallRng::seed_from_u64(seed), vec![0; 64 << 10]);
    loop {
        let room = match faults.longest_chunk.load(SeqCst) {
            0 => buffer.len(),
            longest => longest,
        };
        let length = from.read(&mut buffer[..room]).unwrap_or(0);
        if pair.is_reset.load(SeqCst) {
            return;
        }
        thread::sleep(Duration::from_millis(faults.latency.load(SeqCst)));
        while faults.silent.load(SeqCst) && !faults.closed.load(SeqCst) {
            thread::sleep(Duration::from_millis(5));
        }
        if length == 0 {
            let _ = to.shutdown(Shutdown::Write);
            return;
        }
        let chunk = &buffer[..length];
        if let Some(recording) = &mut *faults.recording.lock() {
            recording.extend(chunk);
        }
        let is_outcome = to_client && chunk.get(8).is_some_and(|tag| *tag > 0x80);
        let (one_in, split) = (
            faults.cut_one_in.load(SeqCst),
            random.random_range(0..=length),
        );
        let (head, tail) = if one_in > 0 {
            chunk.split_at(split)
        } else {
            (&[][..], chunk)
        };
        let _ = to.write_all(head);
        if (is_outcome && faults.lose_next_reply.swap(false, SeqCst))
            || (one_in > 0 && random.random_ratio(1, one_in))
        {
            faults.cuts.fetch_add(pair.cut().into(), SeqCst);
            return;
        }
        if one_in > 0 && random.random_ratio(1, 16) {
            thread::sleep(Duration::from_micros(random.random_range(0..2000)));
        }
        if to.write_all(tail).is_err() {
            pair.cut();
            return;
        }
        faults.bytes.fetch_add(length as u64, SeqCst);
        thread::sleep(Duration::from_micros(faults.slowness.load(SeqCst)));
    }
}
