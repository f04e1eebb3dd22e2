//! The thread of a lane, at the link's upper end.

use std::io::{self, BufReader, ErrorKind, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::gather::Gatherer;
use super::places::KeptLists;
use super::{Lane, Link, LinkId, time_to_finish};
use crate::budget::Budget;
use crate::error::{Result, error};
use crate::front::backend::Backend;
use crate::front::connection::Connection;
use crate::front::intake::{Received, receive};
use crate::limits::{FIELD_BYTES, heartbeat_interval, link_timeout};
use crate::protocol::link::{Caller, MESSAGE_BYTES, MOST_CLIENTS, OwnRequest, Up};
use crate::protocol::{FrameReader, SessionParams, decode};
use crate::text::clip;

const READ_AHEAD: usize = 4 << 10;
const HOST_BYTES: usize = 255;

/// Makes a connection the main lane of a new link, or the bulk lane of one that is there.
pub fn open(
    backend: &impl Backend,
    connection: &Connection,
    id: LinkId,
    is_main: bool,
) -> Result<(Arc<Link>, Arc<Lane>)> {
    let lane = Lane::new(connection.stream.clone());
    backend.with_registry(|registry| match registry.link(id) {
        None if is_main => {
            let host = connection.peer.ip().to_canonical().to_string();
            let link = Arc::new(Link::new(id, lane.clone(), host));
            registry.add_link(link.clone());
            Ok((link, lane))
        }
        Some(link) if !is_main && link.bulk.set(lane.clone()).is_ok() => Ok((link.clone(), lane)),
        _ => Err(error!(
            Unavailable,
            "this lane belongs to no link that lacks it"
        )),
    })
}

/// Serves a lane until it ends, and then ends its link.
pub fn serve(
    backend: &impl Backend,
    connection: &Connection,
    frames: &mut FrameReader,
    (link, lane): (Arc<Link>, Arc<Lane>),
    params: &SessionParams,
) -> io::Result<()> {
    let timeout = link_timeout(params.heartbeat_timeout);
    let gatherer = Gatherer::new(backend, &link);
    let source = LaneReader {
        gatherer: &gatherer,
        link: &link,
        lane: &lane,
        pong_interval: heartbeat_interval(params.heartbeat_timeout) / 2,
        last_pong: Instant::now(),
    };
    let mut source = BufReader::with_capacity(READ_AHEAD, source);
    let ended = (connection.stream.set_read_timeout(timeout))
        .and_then(|()| read_messages(backend, &link, &gatherer, frames, &mut source, params));
    if connection.is_retired() {
        // Its clients have yet to hear why this end is stopping.
        link.drain(Instant::now() + time_to_finish(params));
    }
    let silence = match &ended {
        Err(error) if error.kind() == ErrorKind::TimedOut => timeout,
        _ => Duration::ZERO,
    };
    backend.close_link(&link, silence);
    link.cut();
    ended
}

fn read_messages<B: Backend>(
    backend: &B,
    link: &Arc<Link>,
    gatherer: &Gatherer<'_, B>,
    frames: &mut FrameReader,
    source: &mut impl Read,
    params: &SessionParams,
) -> io::Result<()> {
    let mut lists = KeptLists::default();
    loop {
        match frames.message(source, MESSAGE_BYTES)? {
            Up::Ping => {}
            Up::Name { host } => *link.host.lock() = clip(host, HOST_BYTES),
            Up::Heartbeats { senders, .. } if senders.len() > MOST_CLIENTS => {
                return Err(invalid("a message has too many heartbeats"));
            }
            Up::Requests { callers, .. } if callers.is_empty() => {
                match decode::<(u64, OwnRequest)>(&frames.fields(source, FIELD_BYTES)?) {
                    Ok((_, OwnRequest::ReachedAt { ip })) => *link.reached_at.lock() = Some(ip),
                    Ok((_, OwnRequest::KeepLists)) => {
                        gatherer.pass_on();
                        lists = KeptLists::default();
                        link.post_forget_lists();
                    }
                    // A later release has added it.
                    Err(_) => {}
                }
            }
            Up::Requests { callers, refusal } => {
                let mut received = receive(backend.front(), params, frames, source)?;
                if let Some(refusal) = refusal {
                    received.payload = Err(refusal);
                }
                check_callers(&callers, &received)?;
                gatherer.add(callers, received);
            }
            Up::Reads { callers, place } => {
                let received = receive(backend.front(), params, frames, source)?;
                let received =
                    with_kept_list(&mut lists, place, received, &backend.front().budget)?;
                if received.request.is_err() {
                    // There may be room for the list when it is sent again.
                    link.post_forget_lists();
                }
                check_callers(&callers, &received)?;
                gatherer.add(callers, received);
            }
            message => {
                gatherer.pass_on();
                backend.relayed(link, message);
            }
        }
    }
}

fn invalid(fault: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, fault.to_owned())
}

/// Keeps a read's list in a place, or gives it the one that is there.
fn with_kept_list(
    lists: &mut KeptLists,
    place: u8,
    mut read: Received,
    budget: &Arc<Budget>,
) -> io::Result<Received> {
    let sent = match &read.request {
        Ok((_, request)) => Ok(request
            .keys()
            .ok_or_else(|| invalid("a read has no list"))?
            .clone()),
        Err(refusal) => Err(refusal.clone()),
    };
    let kept = lists.resolve(place, sent, budget);
    let kept = kept.ok_or_else(|| invalid("a read names a list that is not kept"))?;
    read.request = read.request.and_then(|(sequence, mut request)| {
        if let Some(keys) = request.keys_mut() {
            *keys = kept?;
        }
        Ok((sequence, request))
    });
    Ok(read)
}

fn check_callers(callers: &[Caller], received: &Received) -> io::Result<()> {
    let most = if received.is_bare() { MOST_CLIENTS } else { 1 };
    match callers.len() <= most {
        true => Ok(()),
        false => Err(invalid("a request has too many callers")),
    }
}

/// Sends what has been posted before each read, so that the answers to one read go out together.
struct LaneReader<'a, B> {
    gatherer: &'a Gatherer<'a, B>,
    link: &'a Link,
    lane: &'a Arc<Lane>,
    pong_interval: Duration,
    last_pong: Instant,
}

impl<B: Backend> Read for LaneReader<'_, B> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.gatherer.pass_on();
        self.link.flush();
        let count = self.lane.stream().reader().read(buffer)?;
        // Any bytes count as a ping, since a real one may be stuck behind a large value.
        if self.last_pong.elapsed() >= self.pong_interval {
            self.link.post_pong(self.lane);
            self.last_pong = Instant::now();
        }
        Ok(count)
    }
}
