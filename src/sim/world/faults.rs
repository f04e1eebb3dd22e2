//! The faults of every run: what befalls processes and their connections, and what outsiders ask.

use rand::RngExt;

use super::{Event, World};
use crate::cluster::task::TaskId;
use crate::protocol::{Hello, Request};
use crate::sim::process::SPARE_SLOT;
use crate::sim::workload::{LOCKS, one_in, pick};
use crate::sim::{INCARNATION, hello};
use crate::state::{ClientId, Input};

impl World<'_> {
    fn tell_coordinator(&mut self, input: Input) {
        let at = self.after(1..300);
        self.schedule(at, Event::Outside(input.into()));
    }

    /// Only a holder that hears nothing for a whole lease can be overtaken, and few random faults do that.
    pub(super) fn cut_off_a_holder(&mut self) {
        let lock = pick(&mut self.random, &LOCKS);
        if let Some(holder) = self.trusting(lock).first()
            && one_in(&mut self.random, 4)
        {
            let until = self.after(1200..2600);
            let peer = self.peers.get_mut(holder).unwrap();
            peer.cut_off_until = peer.cut_off_until.max(until);
        }
    }

    pub(super) fn inject_fault(&mut self) {
        let ids = Vec::from_iter(self.processes.keys().copied());
        if ids.is_empty() {
            return;
        }
        let id = pick(&mut self.random, &ids);
        let slot = self.random.random_range(0..=SPARE_SLOT);
        let pause_ends = self.after(100..2600);
        let coin = self.random.random();
        let process = self.processes.get_mut(&id).unwrap();
        process.now = self.now;
        let rank = process.rank;
        match self.random.random_range(0..200) {
            0..6 => process.crash(coin),
            6..10 => {
                process.crash(coin);
                self.tell_coordinator(Input::ProcessExited {
                    rank: rank.unwrap_or(0),
                    since_generation: self.peers[&id].since_generation,
                    how: "was killed".into(),
                });
            }
            10..15 => process.paused_until = process.paused_until.max(pause_ends),
            15..18 => process.report_error(),
            18..21 => process.open_section(coin),
            21..23 => process.say_goodbye(),
            23..26 => process.finish(if coin {
                Request::Leave
            } else {
                Request::HandOver
            }),
            26..28 => process.finish(Request::Shutdown),
            28..30 => process.ignore_notices(),
            30..40 => process.give_notice(),
            40..75 => process.cancel(slot),
            75..85 => process.abandon(slot),
            85..110 => process.cut_control(coin),
            110..116 => self.start_soon(rank),
            116..119 => {
                for process in self.processes.values_mut() {
                    process.finish(Request::Shutdown);
                }
            }
            119..123 if self.coordinator_paused_until < self.now => {
                self.coordinator_paused_until = pause_ends;
            }
            123..128 => self.tell_coordinator(Input::Preempt),
            128..131 => self.tell_coordinator(Input::ProbeMembers),
            131 if coin => {
                let rank = self.random.random_range(0..self.config.layout.size());
                let reason = "stuck".into();
                self.tell_coordinator(Input::Evict { rank, reason });
            }
            131 => self.tell_coordinator(Input::Abort {
                message: "enough".into(),
            }),
            132 if coin && !self.has_stopped => {
                self.has_stopped = true;
                self.tell_coordinator(Input::Stop);
            }
            133..141 => {
                let (hello, reached_at) = (self.odd_hello(id), None);
                self.tell_coordinator(Input::Attach { hello, reached_at });
            }
            _ => process.cut_call(slot),
        }
        self.flush(id);
    }

    /// The hello of a call connection that is wrong in one way, or that only looks so.
    fn odd_hello(&mut self, id: ClientId) -> Hello {
        let rank = self.processes[&id].rank;
        let mut hello = hello(id, rank.map(|rank| self.config.layout.task(rank)));
        hello.slot = Some(0);
        match self.random.random_range(0..7) {
            0 => hello.run_id = "another".into(),
            1 => hello.run_id.clear(),
            2 => hello.task = Some(TaskId::new("worker", 9)),
            3 => hello.task = Some(TaskId::new("worker", 0)),
            4 => hello.slot = Some(SPARE_SLOT + 1),
            5 => hello.resume = Some((INCARNATION + 1, 1)),
            _ => hello.resume = Some((INCARNATION, u64::MAX)),
        }
        hello
    }
}
