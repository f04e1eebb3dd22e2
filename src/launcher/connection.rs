//! The threads that talk to the coordinator, so that the supervisor never waits.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::hosts::{Host, Order, Report};
use crate::{Code, Result};

/// Each task has at most a start and an exit to report. A generation makes a few more, and signals add to those.
const SPARE_REPORTS: usize = 256;

pub struct Connection {
    pub host: Arc<Host>,
    /// An error is the last.
    pub orders: Receiver<Result<Order>>,
    reports: Sender<Report>,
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
        })
    }

    /// An order to exit may have come just before the coordinator stopped, so any order goes first.
    pub fn lease(&self) -> Result<Duration> {
        match self.host.lease() {
            Err(cause) if cause.code() != Code::DeadlineExceeded => Ok(Duration::from_millis(50)),
            lease => lease,
        }
    }

    /// It never waits. Only a flood of signals could fill the queue, and those repeat each other.
    pub fn report(&self, report: Report) {
        let _ = self.reports.try_send(report);
    }
}
