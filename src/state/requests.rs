//! Telling a new request from a resend, and giving it to the part that it is for.

use std::net::IpAddr;

use foldhash::HashMap;

use super::State;
use super::answer::Answer;
use super::call::{CallId, Caller, Outcome, Step};
use super::hosts::takes_no_hosts;
use super::membership::Process;
use super::rounds::Arrival;
use super::sessions::{Admission, forgotten, withdrawn};
use crate::budget::Payload;
use crate::cluster::ranks::RankSet;
use crate::cluster::task::TaskStatus;
use crate::error::{Code, Result};
use crate::protocol::hosts::Offer;
use crate::protocol::{Reply, Request, link};
use crate::text::clip;

/// How much of a task's host name is kept.
const HOST_BYTES: usize = 255;

impl State {
    pub(super) fn requests(&mut self, callers: Vec<link::Caller>, request: &Request) {
        self.sessions
            .prefetch_for_requests(callers.iter().map(|it| it.client));
        // An earlier caller may have ended a slot's last call, whose reply would pass for the new one's.
        let mut replies_before_call = HashMap::default();
        for caller in callers {
            let call = CallId::from(caller);
            if !self.output.replies.is_empty() {
                replies_before_call.insert(call, self.output.replies.len());
            }
            let payload = Payload::new(Vec::new(), &self.budget);
            self.request(call, caller.sequence, request.clone(), Ok(payload));
            self.route();
        }
        let mut places = 0..;
        self.output
            .replies
            .retain(|(call, _)| places.next() >= replies_before_call.get(call).copied());
    }

    /// Runs a request unless it is a resend, and keeps its outcome or notes that it waits.
    pub(super) fn request(
        &mut self,
        call: CallId,
        sequence: u64,
        request: Request,
        payload: Result<Payload>,
    ) {
        let only_reads = request.only_reads();
        let is_join = matches!(request, Request::Join { .. });
        let mut saved = None;
        let outcome = match self.sessions.admit(call, sequence, only_reads) {
            Admission::KeepWaiting => return,
            Admission::Reply(answer) => return self.output.replies.push((call, answer)),
            Admission::Run {
                abandoned,
                is_cancelled,
            } => {
                self.counters.calls += 1;
                if let Some(wait) = abandoned {
                    self.withdraw(call, wait);
                }
                if is_cancelled {
                    Err(withdrawn())
                } else {
                    saved = self.to_saved_wait(&request, &payload);
                    self.caller(call)
                        .and_then(|caller| self.dispatch(&caller, request, payload))
                }
            }
        };
        let answer = match outcome {
            Ok(Step::Wait(wait)) => return self.begin_wait(call, wait, saved),
            Ok(Step::Done(answer)) => answer,
            Err(error) => {
                if is_join || error.code() == Code::ResourceExhausted {
                    self.record_refused_request(call.client, &error);
                }
                error.into()
            }
        };
        if !only_reads {
            self.sessions.keep(call, answer.clone());
        }
        self.output.replies.push((call, answer));
    }

    /// Gives a new request to the part that it is for.
    pub(super) fn dispatch(
        &mut self,
        caller: &Caller,
        request: Request,
        payload: Result<Payload>,
    ) -> Outcome {
        let call = caller.call;
        if request != Request::NextChanges {
            self.store.unwatch(call);
        }
        let now = self.now;
        match request {
            Request::Join {
                host,
                pid,
                stated,
                timeout,
            } => {
                if let (Some(hosts), Some(rank)) = (&mut self.hosts, caller.rank) {
                    hosts.admit(rank, &host)?;
                }
                let host = clip(host, HOST_BYTES).into();
                let process = Process {
                    client: call.client,
                    host,
                    pid,
                };
                self.decide(|membership, context| {
                    membership.join(context, caller, process, stated, timeout)
                })
            }
            Request::Shutdown => {
                self.decide(|membership, context| membership.shut_down(context, caller))
            }
            Request::Leave => self.decide(|membership, context| membership.leave(context, caller)),
            Request::HandOver => {
                self.decide(|membership, context| membership.hand_over(context, caller))
            }
            Request::Closing { stage, why } => self.ask_blame(|blame, context, membership| {
                blame.handle(context, membership, caller, stage, &why)
            }),
            Request::Abort { message } => {
                self.config.require_job()?;
                self.abort(&message);
                Ok(Step::Done(Answer::done()))
            }
            Request::Preempt => {
                self.config.require_job()?;
                self.preempt();
                Ok(Step::Done(Answer::done()))
            }
            Request::Evict { task, reason } => {
                let rank = self.config.rank(task.job(), task.index())?;
                self.decide(|membership, context| membership.evict(context, rank, &reason))?;
                Ok(Step::Done(Answer::done()))
            }
            Request::Drain { host } => {
                self.serve_host(|hosts, context| hosts.drain(context, &host))?;
                Ok(Step::Done(Answer::done()))
            }
            Request::Enlist { offer, ip } => self.enlist(caller, offer, ip),
            Request::EnlistJobs {
                offer,
                ip,
                jobs,
                identity,
            } => self.enlist(
                caller,
                Offer {
                    jobs,
                    identity,
                    ..offer
                },
                ip,
            ),
            Request::NextOrder => self.serve_host(|hosts, _| hosts.next_order(call)),
            Request::HostReport { report } => {
                self.serve_host(|hosts, context| hosts.take_report(context, call.client, report))?;
                Ok(Step::Done(Answer::done()))
            }
            Request::RolePlace => self.serve_host(|hosts, _| Ok(hosts.role_place(call.client))),
            Request::Sightings { look, tasks } => self.take_sightings(call.client, look, tasks),
            Request::Stacks { is_new } => self.stacks(is_new),
            Request::Account => {
                let json = self.account(self.real_now).to_json().into_bytes();
                Ok(Step::Done(Answer::value(
                    Payload::new(json, &self.budget).keep_anyway(),
                )))
            }
            Request::HostEnded { host } => {
                let hosts = self.hosts.as_mut().ok_or_else(takes_no_hosts)?;
                hosts.take_end_of(now, host);
                // It cannot come back, so the reconnect grace need not pass.
                if hosts.is_host(host) && host != call.client {
                    self.give_up_on(host, true);
                }
                Ok(Step::Done(Answer::done()))
            }
            Request::TaskStates { ranks } => {
                Ok(Step::Done(Reply::Tasks(self.task_statuses(ranks)?).into()))
            }
            Request::IsSyncPoint { step } => Ok(Step::Done(Answer::number(
                self.membership.is_sync_point(step),
            ))),
            Request::WatchHistory => self.store.watch_history(call, &self.history.after(0)),
            Request::WatchTasks => {
                let present = self.task_statuses(RankSet::default())?;
                self.store.watch_tasks(call, &present)
            }
            Request::Round {
                scope,
                name,
                members,
                operation,
                timeout,
            } => {
                let arrival = Arrival {
                    scope,
                    name,
                    members,
                    operation,
                    timeout,
                    payload,
                };
                self.rounds.arrive(now, &self.membership, caller, arrival)
            }
            Request::LiveGroup { timeout } => {
                self.rounds
                    .ask_for_live_group(now, &self.membership, caller, timeout)
            }
            Request::Lock {
                name,
                ticket,
                host,
                pid,
                timeout,
            } => {
                let process = (clip(host, HOST_BYTES), pid);
                self.locks
                    .ask(now, caller, &name, ticket, &process, timeout)
            }
            Request::LockHolder { name } => {
                Ok(Step::Done(Reply::Holder(self.locks.holder(&name)?).into()))
            }
            Request::CancelBarrier { name } => {
                self.rounds.cancel_barrier(&self.membership, caller, name)
            }
            _ => self
                .store
                .handle(now, &self.sessions, caller, request, payload),
        }
    }

    fn enlist(&mut self, caller: &Caller, offer: Offer, ip: IpAddr) -> Outcome {
        self.serve_host(|hosts, context| hosts.enlist(context.now, caller, offer, ip))
            .inspect_err(|refusal| self.record_refused_request(caller.call.client, refusal))
    }

    /// No request of a client that has ended gets past this, so a replaced process changes nothing.
    pub(super) fn caller(&self, call: CallId) -> Result<Caller> {
        if let Some(stopped) = &self.stopped {
            return Err(self.sessions.with_failure_of(call.client, stopped.clone()));
        }
        let session = self.sessions.get(call.client).ok_or_else(forgotten)?;
        match session.refusal() {
            Some(refusal) => Err(refusal.clone()),
            None => Ok(self.membership.caller(call, session.rank())),
        }
    }

    /// No ranks means all.
    fn task_statuses(&self, ranks: RankSet) -> Result<Vec<TaskStatus>> {
        self.config.layout.check(&ranks)?;
        let ranks = if ranks.is_empty() {
            self.config.layout.everyone()
        } else {
            ranks
        };
        let view = self.view(self.now);
        Ok(ranks.iter().map(|rank| view.task_status(rank)).collect())
    }
}
