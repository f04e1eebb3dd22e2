//! In a run with a state directory: the commits, the crashes of the coordinator, and its return.

use std::collections::BTreeMap;

use rand::RngExt;

use super::{Event, Route, World};
use crate::sim::checker::Checkpoint;
use crate::sim::workload::one_in;
use crate::sim::{HEARTBEAT_TIMEOUT, ms};
use crate::state::{CallId, Time};

/// How things stood when a commit began.
pub struct Memo {
    pub checkpoint: Checkpoint,
    pub routes: BTreeMap<CallId, Route>,
}

impl World<'_> {
    /// Wakes the committer, unless it is busy or has nothing to do.
    pub(super) fn ask_for_commit(&mut self) {
        let (Some(disk), state) = (&self.disk, self.checker.state()) else {
            return;
        };
        let at = match (disk.is_awaited(state), state.has_writes_due_soon()) {
            _ if disk.is_committing() => return,
            (true, _) => self.after(0..3),
            (false, true) => self.after(0..250),
            (false, false) => return,
        };
        self.next_commit = self.next_commit.min(at);
    }

    /// Lands the commit that is on its way, or else begins one.
    pub(super) fn commit(&mut self) {
        let disk = self.disk.as_mut().unwrap();
        if disk.is_committing() {
            self.next_commit = Time::MAX;
            for effects in disk.land() {
                self.perform(effects);
            }
            return self.ask_for_commit();
        }
        let memo = Memo {
            checkpoint: self.checker.checkpoint(),
            routes: self.routes.clone(),
        };
        disk.begin_commit(self.checker.state_mut(), memo);
        let is_slow = self.has_faults() && one_in(&mut self.random, 80);
        self.next_commit = self.after(if is_slow { 200..2000 } else { 1..70 });
    }

    /// It is called between any two steps.
    pub(super) fn crash_now_and_then(&mut self) {
        let may_crash = self.has_faults() && !self.is_down && !self.has_stopped;
        let Some(disk) = &mut self.disk else { return };
        if !may_crash || !one_in(&mut self.random, self.calm as u32) {
            return;
        }
        let is_behind = disk.is_behind(self.checker.state());
        self.coverage
            .note_if(is_behind, "a crash that loses changes");
        self.coverage
            .note_if(!is_behind, "a crash that loses nothing");
        disk.crash();
        self.is_down = true;
        self.next_commit = Time::MAX;
        // What it has just sent may or may not get out.
        if self.random.random() {
            let is_direct = |client| self.peers[&client].relay.is_none();
            self.events.retain(
                |_, event| !matches!(event, Event::ToClient((client, _), _) if is_direct(*client)),
            );
        }
        self.lose_all_links();
        let is_long = one_in(&mut self.random, 8);
        self.coverage
            .note_if(is_long, "an outage longer than every timeout");
        let mut back_at = self.after(1..150);
        if is_long {
            back_at += HEARTBEAT_TIMEOUT + ms(500);
        }
        self.schedule(back_at, Event::Restart);
    }

    pub(super) fn restart(&mut self) {
        let disk = self.disk.as_ref().unwrap();
        self.checker
            .recover(self.now, disk, &disk.memo().checkpoint);
        self.routes = disk.memo().routes.clone();
        for (call, route) in &mut self.routes {
            let still_waits = self.checker.is_waiting(*call);
            self.coverage
                .note_if(still_waits, "a wait that outlasts a crash");
            self.coverage.note_if(
                route.is_waiting && !still_waits,
                "a wait that must be sent again",
            );
            route.is_waiting = still_waits;
            route.has_outlasted_crash = true;
        }
        self.is_down = false;
        for (id, peer) in &mut self.peers {
            let process = self.processes.get(id);
            peer.lost_attempts = process.map_or(u64::MAX, |process| process.attempts());
        }
        let mut direct = Vec::from_iter(self.processes.keys().copied());
        direct.retain(|id| self.peers[id].relay.is_none());
        for id in direct {
            let at = self.after(1..200);
            self.schedule(at, Event::Reconnect(id));
        }
        self.ask_for_commit();
    }
}
