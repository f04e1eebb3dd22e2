//! The threads that talk to the coordinator, so that the supervisor never waits.

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::looks::look_at;
use crate::hosts::{Host, Order, Report};
use crate::output::console::PATIENCE;
use crate::status::Account;
use crate::{Code, Result};

/// Each task has at most a start and an exit to report. A generation makes a few more, and signals add to those.
const SPARE_REPORTS: usize = 256;

pub struct Connection {
    pub host: Arc<Host>,
    /// An error is the last.
    pub orders: Receiver<Result<Order>>,
    reports: Sender<Report>,
    /// The latest look that has been begun, and its thread.
    look: u64,
    looker: Option<JoinHandle<()>>,
}

impl Connection {
    pub fn start(host: Host, tasks: usize) -> Result<Connection> {
        let host = Arc::new(host);
        let (order_sender, orders) = bounded(1);
        let (reports, report_receiver) = bounded(2 * tasks + SPARE_REPORTS);

        let (fetcher, sender) = (host.clone(), order_sender.clone());
        thread::Builder::new().spawn(move || {
            loop {
                let order = fetcher.next_order();
                let is_last = matches!(order, Err(_) | Ok(Order::Exit { .. }));
                if sender.send(order).is_err() || is_last {
                    return;
                }
            }
        })?;
        let reporter = host.clone();
        thread::Builder::new().spawn(move || {
            let mut reports = report_receiver.iter();
            if let Err(cause) = reports.try_for_each(|report| reporter.report(report)) {
                let _ = order_sender.send(Err(cause));
            }
        })?;
        Ok(Connection {
            host,
            orders,
            reports,
            look: 0,
            looker: None,
        })
    }

    /// An order to exit may have come just before the coordinator stopped, so any order goes first.
    pub fn lease(&self) -> Result<Duration> {
        match self.host.lease() {
            Err(cause) if cause.code() != Code::DeadlineExceeded => Ok(Duration::from_millis(50)),
            lease => lease,
        }
    }

    /// Begins the look that the coordinator has asked for, if any. `tasks` gives the rank and the pid of each.
    pub fn look_if_wanted(
        &mut self,
        own_program: &Path,
        tasks: impl FnOnce() -> Vec<(usize, u32)>,
    ) {
        let look = self.host.wanted_look();
        if look == self.look || self.looker.as_ref().is_some_and(|it| !it.is_finished()) {
            return;
        }
        self.look = look;
        let (host, own_program, tasks) = (self.host.clone(), own_program.to_owned(), tasks());
        // The coordinator does without a look that fails.
        let take = move || _ = host.report_sightings(look, look_at(&own_program, &tasks));
        self.looker = thread::Builder::new().spawn(take).ok();
    }

    /// Gives up soon, since the coordinator may have gone.
    pub fn account(&self) -> Option<Account> {
        self.host.lease().ok().filter(|left| !left.is_zero())?;
        let (host, (sender, answer)) = (self.host.clone(), bounded(1));
        thread::Builder::new()
            .spawn(move || drop(sender.send(host.account())))
            .ok()?;
        answer.recv_timeout(PATIENCE).ok()?.ok()
    }

    /// It never waits. Only a flood of signals could fill the queue, and those repeat each other.
    pub fn report(&self, report: Report) {
        let _ = self.reports.try_send(report);
    }
}
