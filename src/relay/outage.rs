//! What a relay tells its clients about waiting: for the relay, and for a coordinator that it cannot reach.

use crate::error::{Code, Error, Reason, Result, error};
use crate::protocol::{Hello, SessionParams};

/// Makes the coordinator's parameters those of a client that must outlast a restart of this relay.
pub fn with_patience(mut params: SessionParams, hello: &Hello) -> SessionParams {
    let timeout = params.heartbeat_timeout;
    params.is_relay = true;
    if hello.task.is_some() || hello.is_for_link() {
        // Its last response may be half a timeout older than the relay's end.
        let patience = timeout.saturating_add(timeout / 2);
        params.recovery_timeout = params.recovery_timeout.max(patience);
    } else {
        // On the wire, a recovery timeout tells a host to keep its tasks for a coordinator that may come back.
        params.reconnect_grace = params.reconnect_grace.max(timeout);
    }
    params
}

/// What is known while there is no link upstream.
#[derive(Default)]
pub struct Outage {
    /// Those of the latest link. `None` until there has been one.
    pub params: Option<SessionParams>,
    /// An attempt to open a link has failed since the last link ended.
    pub has_begun: bool,
    /// How far the latest attempt got.
    pub finding: String,
    /// Set if that was a refusal which no other attempt would escape.
    pub refusal: Option<Error>,
    /// Why the coordinator has been given up on: `Unavailable` if it has surely gone, and
    /// `DeadlineExceeded` if it is only silent.
    pub verdict: Option<Error>,
}

impl Outage {
    pub fn first_refusal(&self) -> Option<&Error> {
        self.refusal.as_ref().filter(|_| self.params.is_none())
    }

    /// Whether a hello can be answered without waiting for a link.
    ///
    /// A client stops its sections and timeouts when an attempt to resume fails. So it must fail here as
    /// soon as it would at the coordinator, and so must the link of a relay that has such clients.
    pub fn has_answer_for(&self, hello: &Hello) -> bool {
        match hello.resume.is_some() || hello.is_for_link() {
            true => self.has_begun,
            false => self.refusal.is_some(),
        }
    }

    /// Refuses a hello. Only a control connection that is to hear the verdict is welcomed.
    pub fn answer(&self, hello: &Hello, upstream: &str) -> Result<SessionParams> {
        match (&self.verdict, &self.params, hello.resume) {
            (Some(verdict), ..) if hello.is_for_link() => {
                return Err(verdict.clone().with_reason(Reason::Fatal));
            }
            // Any client but a task can tell silence by itself, and may try again after it.
            (Some(verdict), Some(params), Some((incarnation, session_id)))
                if hello.slot.is_none()
                    && incarnation == params.incarnation
                    && (hello.task.is_some() || verdict.code() == Code::Unavailable) =>
            {
                let params = SessionParams {
                    session_id,
                    ..params.clone()
                };
                return Ok(with_patience(params, hello));
            }
            _ => {}
        }
        let finding = &self.finding;
        let words = format!("its relay cannot reach the coordinator at {upstream}: {finding}");
        match &self.refusal {
            Some(refusal) if hello.resume.is_none() => Err(Error::new(refusal.code(), words)),
            _ => Err(error!(Unavailable, "{words}")),
        }
    }

    /// What ends the session of a client that was welcomed only to hear it.
    pub fn last_word(&self) -> Option<Error> {
        Some(self.verdict.clone()?.with_code(Code::Unavailable))
    }
}
