//! The coordinator as the backend of its connection threads. What comes by a link goes on to `relayed`.

use std::sync::Arc;
use std::time::Duration;

use super::admission::{Admitted, Route};
use super::effects::Effects;
use super::relayed;
use super::shared::Shared;
use crate::budget::Payload;
use crate::error::{Error, Result};
use crate::front::backend::{Backend, Front};
use crate::front::calls::send_keep_alive;
use crate::front::connection::{Connection, Sentinel};
use crate::front::link::Link;
use crate::front::registry::Registry;
use crate::protocol::link::{Caller, ConnectionId, Control, Up};
use crate::protocol::{
    Heartbeat, HeartbeatResponse, Hello, Reply, Request, SessionParams, small_frame,
};
use crate::state::{Answer, CallId, Input};

impl Backend for Shared {
    fn front(&self) -> &Front {
        &self.front
    }

    fn with_registry<T>(&self, work: impl FnOnce(&mut Registry) -> T) -> T {
        work(&mut self.core.lock().registry)
    }

    fn is_stopped(&self) -> bool {
        self.core.lock().stopped
    }

    fn note_refusal(&self, host: String, refusal: &Error) {
        let refusal = refusal.clone();
        self.apply(Input::Refused { host, refusal });
    }

    fn attach(&self, connection: &Arc<Connection>, hello: &Hello) -> Result<SessionParams> {
        let reached_at = connection.reached_by_task(hello);
        let mut core = self.core.lock();
        if hello.is_for_link() {
            core.check_running()?;
            self.config.check_run(hello)?;
            core.registry.check_room(hello, None)?;
            core.registry.take_over(hello, connection);
            return Ok(self.config.session_params(0));
        }
        let mut effects = Effects::default();
        let route = Route::Direct(connection);
        let admitted = self.admit(&mut core, hello, route, reached_at, &mut effects);
        self.release(core, effects);
        let Admitted {
            params, replaced, ..
        } = admitted?;
        if self.must_commit_first(hello) && !self.await_saved_session(hello) {
            connection.cut();
        }
        if let Some(older) = replaced {
            older.cut();
        }
        Ok(params)
    }

    fn heartbeat(
        &self,
        connection: &Arc<Connection>,
        control: Control,
        heartbeat: Heartbeat,
    ) -> Option<Arc<Sentinel>> {
        // An empty response undoes nothing that an earlier one said.
        let keep_alive = || connection.post(&small_frame(&HeartbeatResponse::default()));
        let mut core = self.lock_for_client(keep_alive);
        let sentinel = core.registry.sentinel(control.client);
        let mut effects = Effects::default();
        let response = self.hear(&mut core, control, heartbeat, &mut effects);
        self.release(core, effects);
        connection.post(&small_frame(&response));
        sentinel
    }

    fn request(
        &self,
        connection: &Arc<Connection>,
        caller: Caller,
        request: Request,
        payload: Result<Payload>,
    ) -> Option<Answer> {
        if let Some(answer) = self.answer_without_rules(&request) {
            return Some(answer);
        }
        // If this fails, so will the reply, and the client resends.
        let keep_alive = || drop(send_keep_alive(&connection.stream));
        let timeout = self.config.heartbeat_timeout;
        let turn = (request.is_bulk()).then(|| self.bulk_gate.enter(timeout, keep_alive));
        let mut core = self.lock_for_client(keep_alive);

        if !(core.registry).is_current((caller.client, Some(caller.slot)), connection) {
            // Whoever took it out of the registry is about to retire it.
            return None;
        }
        if let Some(refusal) = core.refusal_by_disk(caller, &request) {
            return Some(refusal);
        }
        let ask = || self.ask(&mut core, caller, request, payload);
        let mut output = match turn {
            Some(turn) => {
                let connection = connection.clone();
                turn.run(move || connection.post(&small_frame(&Reply::Waiting)), ask)
            }
            None => ask(),
        };
        let mut answer = None;
        if !core.is_ahead_of_disk() {
            answer = output.take_reply(caller.into());
        }
        if answer.is_none() {
            core.routes.insert(caller, connection.mailbox.clone());
        }
        self.carry_out(core, output);
        answer
    }

    fn control_broken(&self, _: &Arc<Connection>, Control { client, attempt }: Control) {
        self.apply(Input::ControlBroken { client, attempt });
    }

    fn detach(&self, connection: &Arc<Connection>, id: ConnectionId, was_closed: bool) {
        let ConnectionId {
            client,
            slot,
            attempt,
        } = id;
        let mut core = self.core.lock();
        core.registry.detach((client, slot), connection);
        if let Some(slot) = slot {
            core.routes
                .remove(CallId { client, slot }, &*connection.mailbox);
        } else if was_closed {
            let output = self.step(&mut core, Input::ControlClosed { client, attempt });
            self.carry_out(core, output);
        }
    }

    fn relayed(&self, link: &Arc<Link>, message: Up) {
        relayed::take_message(self, link, message);
    }

    fn relayed_requests(
        &self,
        link: &Arc<Link>,
        callers: Vec<Caller>,
        request: Request,
        payload: Result<Payload>,
    ) {
        relayed::take_requests(self, link, callers, request, payload);
    }

    fn close_link(&self, link: &Arc<Link>, silence: Duration) {
        relayed::close_link(self, link, silence);
    }
}
