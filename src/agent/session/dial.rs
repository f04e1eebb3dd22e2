//! One attempt to open a connection and shake hands.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::cluster::task::TaskId;
use crate::error::{Code, Error, error};
use crate::protocol::token::{Prover, Token};
use crate::protocol::{
    FrameReader, Handshake, Hello, SessionParams, VERSION, check_versions, encode, small_frame,
};
use crate::settings::Pass;
use crate::transport::address::Address;
use crate::transport::deadline::Deadline;
use crate::transport::fork::random;
use crate::transport::interrupt::wait_for_io;
use crate::transport::stream::Stream;
use crate::transport::tls::{ClientTls, is_loopback};

/// The most that the coordinator's side of a handshake may take.
const HANDSHAKE_BYTES: usize = 16 << 10;

pub type Resolver = Arc<dyn Fn(&Address) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

/// Whom to call, and as whom.
pub struct Target {
    pub address: Address,
    pub resolver: Resolver,
    /// A file with another address at which the coordinator may be.
    pub address_file: Option<PathBuf>,
    pub pass: Pass,
    /// `None` for a client that is no task.
    pub task: Option<TaskId>,
}

impl Target {
    pub fn hello(
        &self,
        client: u64,
        slot: Option<u32>,
        attempt: u64,
        resume: Option<(u64, u64)>,
    ) -> Hello {
        Hello {
            nonce: random(),
            run_id: self.pass.run_id.clone(),
            client,
            task: self.task.clone(),
            slot,
            attempt,
            resume,
        }
    }
}

/// A connection past its handshake.
pub struct Connection {
    pub stream: Arc<Stream>,
    pub frames: Box<FrameReader>,
}

pub enum DialError {
    /// Nothing listens there.
    Refused,
    /// This process has no descriptor to spare.
    NoSocket(io::Error),
    /// A peer that accepts the connection, and does not answer.
    Silent,
    /// The network, or a peer that hangs up. The text names the stage.
    Stalled(String),
    /// A peer that speaks something else.
    Foreign(String),
    /// The coordinator said no, or could not prove itself.
    Rejected(Error),
    /// There can be no TLS until a setting or a file is changed. That says nothing of a session.
    Untrusted(String),
}

impl std::fmt::Display for DialError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            DialError::Refused => f.write_str("the connection was refused"),
            DialError::NoSocket(cause) => write!(f, "cannot open a socket: {cause}"),
            DialError::Silent => {
                f.write_str("no handshake: it accepted the connection and stayed silent")
            }
            DialError::Stalled(stage) | DialError::Foreign(stage) => f.write_str(stage),
            DialError::Untrusted(fault) => write!(f, "{}", crate::text::Printable(fault)),
            DialError::Rejected(error) => write!(f, "{}", crate::text::Printable(error.message())),
        }
    }
}

/// Each round trip has a timeout of its own, so a slow link is not taken for a dead one.
pub struct Patience<'a> {
    pub connect: Duration,
    /// For each of the coordinator's answers.
    pub answer: Duration,
    /// For the whole attempt.
    pub deadline: Deadline,
    /// Runs before the wait for each answer.
    pub on_progress: &'a dyn Fn(),
}

impl Patience<'_> {
    /// Begins a round trip, and returns when it must end.
    fn next_answer(&self) -> Deadline {
        (self.on_progress)();
        self.deadline.min(Deadline::after(self.answer))
    }
}

/// `track` gets the stream before anything can block, so that another thread can shut it down.
pub fn dial(
    peer: SocketAddr,
    hello: &Hello,
    target: &Target,
    patience: &Patience<'_>,
    track: impl FnOnce(&Arc<Stream>),
) -> Result<(Connection, SessionParams), DialError> {
    let pass = &target.pass;
    if let Err(obstacle) = &pass.network
        && !is_loopback(peer.ip())
    {
        return Err(DialError::Untrusted(obstacle.message().to_owned()));
    }
    let stream = Arc::new(Stream::unconnected(peer).map_err(DialError::NoSocket)?);
    track(&stream);
    match connect(&stream, peer, patience) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            return Err(DialError::Refused);
        }
        Err(error) => return Err(DialError::Stalled(format!("cannot connect: {error}"))),
    }
    let mut connection = Connection {
        stream,
        frames: Box::default(),
    };
    if let Some(tls) = &pass.tls
        && pass.tls_scope.covers(peer.ip())
    {
        start_tls(&mut connection, tls, patience)?;
    }
    let binding = connection.stream.binding();
    let token = pass.token.as_ref().map(|token| token.bound_to(binding));
    let params = shake_hands(&mut connection, hello, token.as_ref(), patience)?;
    Ok((connection, params))
}

fn start_tls(
    connection: &mut Connection,
    tls: &ClientTls,
    patience: &Patience<'_>,
) -> Result<(), DialError> {
    let deadline = patience.next_answer();
    if tls
        .connect(&connection.stream, deadline)
        .map_err(no_answer)?
    {
        return Ok(());
    }
    // Anyone could have sent this plain answer, so it only chooses the words of the failure.
    match read_answer(connection, deadline)? {
        Handshake::Refusal(busy)
            if matches!(busy.code(), Code::Unavailable | Code::DeadlineExceeded) =>
        {
            Err(DialError::Stalled(DialError::Rejected(busy).to_string()))
        }
        _ => Err(DialError::Untrusted(
            "this client uses TLS, and the coordinator does not; give --no-tls or COORDINATOR_TLS=0 to both ends or to neither".into(),
        )),
    }
}

fn connect(stream: &Stream, peer: SocketAddr, patience: &Patience<'_>) -> io::Result<()> {
    let timeout = patience.connect.min(patience.deadline.time_left());
    let deadline = Deadline::after(timeout.max(Duration::from_millis(1)));
    stream.start_connect(peer)?;
    wait_for_io(deadline, |until| stream.finish_connect(until))?;
    // Dialling an unused port in the ephemeral range can connect a socket to itself.
    if stream.local_addr().is_ok_and(|own| own == peer) {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(())
}

fn shake_hands(
    connection: &mut Connection,
    hello: &Hello,
    token: Option<&Token>,
    patience: &Patience<'_>,
) -> Result<SessionParams, DialError> {
    let mut answer = exchange(connection, &small_frame(hello), patience)?;
    let mut challenge = None;
    if let Handshake::Challenge { nonce } = answer {
        let Some(token) = token else {
            return Err(unauthenticated(
                "the coordinator needs a token, and this client has --no-auth or COORDINATOR_NO_AUTH=1",
            ));
        };
        challenge = Some(nonce);
        let proof = token.prove(Prover::Client, &nonce, &encode(hello));
        let response = small_frame(&Handshake::Response { proof });
        answer = exchange(connection, &response, patience)?;
    }
    let (proof, params) = match answer {
        Handshake::Welcome { proof, params } => (proof, params),
        Handshake::Refusal(error) => return Err(DialError::Rejected(error)),
        _ => return Err(DialError::Foreign("its handshake is out of order".into())),
    };
    if let Some(token) = token {
        let (Some(nonce), Some(proof)) = (challenge, proof) else {
            return Err(unauthenticated(
                "this client has a token, but the coordinator has none; if that is meant, give the client --no-auth or COORDINATOR_NO_AUTH=1",
            ));
        };
        if !token.verify(Prover::Coordinator, &nonce, &encode(hello), &proof) {
            return Err(unauthenticated("the coordinator could not prove the token"));
        }
    }
    check_versions((VERSION, VERSION), (params.version, params.version))
        .map_err(DialError::Rejected)?;
    Ok(params)
}

fn unauthenticated(fault: &str) -> DialError {
    DialError::Rejected(error!(Unauthenticated, "{fault}"))
}

/// Sends one frame of the handshake, and reads the answer.
fn exchange(
    connection: &mut Connection,
    frame: &[u8],
    patience: &Patience<'_>,
) -> Result<Handshake, DialError> {
    let deadline = patience.next_answer();
    // A refusal may be waiting even if this fails, so the read decides.
    let _ = connection.stream.writer().send_now(frame);
    read_answer(connection, deadline)
}

fn read_answer(connection: &mut Connection, deadline: Deadline) -> Result<Handshake, DialError> {
    let Connection { stream, frames } = connection;
    let answer = frames.message(&mut DeadlineReader { stream, deadline }, HANDSHAKE_BYTES);
    answer.map_err(|error| match error.kind() {
        ErrorKind::InvalidData if frames.unread().starts_with(b"HTTP") => {
            DialError::Foreign("it answers in HTTP, so it is no coordinator's main port".into())
        }
        ErrorKind::InvalidData => {
            DialError::Foreign(format!("it is no coordinator, for it sent {error}"))
        }
        _ => no_answer(error),
    })
}

fn no_answer(error: io::Error) -> DialError {
    match error.kind() {
        ErrorKind::TimedOut => DialError::Silent,
        ErrorKind::PermissionDenied => {
            DialError::Untrusted(format!("no TLS with the coordinator: {error}"))
        }
        _ => DialError::Stalled("no handshake: it closed the connection".into()),
    }
}

/// Reads that all end by one deadline, or at an interrupt.
struct DeadlineReader<'a> {
    stream: &'a Stream,
    deadline: Deadline,
}

impl Read for DeadlineReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait_for_io(self.deadline, |until| {
            self.stream.reader_until(until).read(buffer)
        })
    }
}

/// Pauses that grow, with jitter so that many tasks do not retry in step.
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Backoff {
        Backoff {
            next: Duration::from_millis(1),
            longest: longest.max(Duration::from_millis(1)),
        }
    }

    pub fn pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + random::<f64>() / 2.0);
        self.next = (self.next * 3 / 2).min(self.longest);
        pause
    }
}
