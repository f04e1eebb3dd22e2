//! One client's connection, whose calls are served in order.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

use super::keys::Keys;
use super::poll::{IDLE_SECONDS, Poll};
use super::wire::{self, Bytes, Call, STOP_WAITING, WAIT_CANCELLED, number, with_strings};
use crate::error::{Code, Error, Result};
use crate::transport::interrupt::interruptible;

pub struct Connection {
    stream: TcpStream,
    keys: Keys,
    /// It is set before a call is read, and cleared when no write is left to apply.
    is_busy: AtomicBool,
}

/// The keys of the last call, if that was a wait, and their values.
type Awaited = Option<(Vec<Bytes>, Vec<Bytes>)>;

impl Connection {
    pub fn new(stream: TcpStream, keys: Keys) -> io::Result<Connection> {
        stream.set_nodelay(true)?;
        let is_busy = AtomicBool::new(false);
        Ok(Connection {
            stream,
            keys,
            is_busy,
        })
    }

    /// Whether a call has been sent that may be a write, and is not applied yet.
    pub fn has_work(&self) -> bool {
        // In this order, since bytes leave the socket only once the flag is set.
        ioctl_fionread(&self.stream).is_ok_and(|unread| unread > 0) || self.is_busy.load(SeqCst)
    }

    pub fn serve(self: Arc<Self>, on_error: fn(&Error)) {
        if let Err(error) = self.serve_calls() {
            on_error(&error);
        }
        // A forked child may hold the socket too, so dropping it is not enough.
        let _ = self.stream.shutdown(Shutdown::Both);
        let _ = io::copy(&mut &self.stream, &mut io::sink());
        self.is_busy.store(false, SeqCst);
    }

    /// A client that goes is no error.
    fn serve_calls(self: &Arc<Self>) -> Result<()> {
        let mut source = BufReader::new(&self.stream);
        let (mut awaited, mut poll) = (None, Poll::default());
        let idle = Timespec {
            tv_sec: IDLE_SECONDS,
            tv_nsec: 0,
        };
        loop {
            if source.buffer().is_empty() {
                self.is_busy.store(false, SeqCst);
                if poll.is_watching() && !self.is_readable(Some(&idle)) {
                    poll = Poll::default();
                }
                self.is_readable(None);
                self.is_busy.store(true, SeqCst);
            }
            let call = match wire::read(&mut source) {
                Err(fault) if fault.kind() == io::ErrorKind::InvalidData => {
                    return Err(Error::new(Code::InvalidArgument, fault.to_string()));
                }
                Err(_) => return Ok(()),
                Ok(call) => call,
            };
            let reply = match poll.take(&self.keys, &call)? {
                Some(is_present) => {
                    awaited = None;
                    vec![u8::from(!is_present)]
                }
                None => self.answer(call, &mut awaited, !source.buffer().is_empty())?,
            };
            if (&self.stream).write_all(&reply).is_err() {
                return Ok(());
            }
        }
    }

    fn is_readable(&self, timeout: Option<&Timespec>) -> bool {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.stream, PollFlags::IN)], timeout)) != Ok(0)
    }

    /// `has_next` says that the client's next call has been read already.
    fn answer(
        self: &Arc<Self>,
        call: Call,
        awaited: &mut Awaited,
        has_next: bool,
    ) -> Result<Bytes> {
        let (keys, just_awaited) = (&self.keys, awaited.take());
        Ok(match call {
            Call::Validate => Vec::new(),
            Call::Ping(bytes) => bytes.to_vec(),
            Call::Set(key, value) => keys.set(&key, &value).map(|()| Vec::new())?,
            Call::SetMany(entries) => keys.set_many(entries).map(|()| Vec::new())?,
            Call::Append(key, value) => keys.append(&key, &value).map(|()| Vec::new())?,
            Call::Push(queue, item) => keys.push(&queue, &item).map(|()| Vec::new())?,
            Call::CompareSet {
                key,
                expected,
                desired,
            } => with_strings(Vec::new(), [keys.compare_set(&key, expected, desired)?]),
            Call::Add(key, amount) => number(keys.add(&key, amount)?.cast_unsigned()),
            Call::Get(wanted) => match just_awaited {
                // The client's get is a wait and then this, so the values are from within its call.
                Some((names, values)) if names == wanted => with_strings(Vec::new(), values),
                _ => with_strings(Vec::new(), keys.get(&wanted)?),
            },
            Call::Check(wanted) => vec![u8::from(!keys.check(&wanted)?)],
            Call::Count => number(keys.count()?),
            Call::Delete(key) => number(keys.delete(&key)?.into()),
            Call::ListKeys => {
                let all = keys.list()?;
                with_strings(number(all.len() as u64), all)
            }
            Call::QueueLength(queue) => number(keys.queue_len(&queue)?),
            // The client looks only at whether the length was 0.
            Call::Pop(queue) => {
                let item = keys.pop(&queue)?;
                with_strings(number(item.is_some().into()), item)
            }
            Call::Wait(wanted) => {
                let values = self.until_cancelled(has_next, || keys.wait(&wanted))?;
                *awaited = values.map(|values| (wanted, values));
                Vec::from_iter(awaited.is_some().then_some(STOP_WAITING))
            }
            Call::Barrier(key, size) => {
                let has_passed = keys.arrive(&key, size)?
                    || self
                        .until_cancelled(has_next, || keys.await_barrier(&key, size))?
                        .is_some();
                Vec::from_iter(has_passed.then_some(STOP_WAITING))
            }
            Call::Cancel => vec![WAIT_CANCELLED],
        })
    }

    /// Returns `None` if the client has sent more or has gone. It keeps its timeout itself, and then sends a cancel.
    fn until_cancelled<T>(
        self: &Arc<Self>,
        has_next: bool,
        wait: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        if has_next {
            return Ok(None);
        }
        let this = self.clone();
        let is_cancelled = move || this.is_readable(Some(&Timespec::default()));
        self.is_busy.store(false, SeqCst);
        match interruptible(is_cancelled.clone(), wait) {
            Err(error) if error.code() == Code::Cancelled && is_cancelled() => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
