//! The orders to run, which say all that a host must know of its tasks.

use super::processes::Life;
use super::stage::Run;
use super::{Context, Hosts};
use crate::protocol::hosts::{Demand, Order, Placement, TaskOrder};

impl Hosts {
    /// Orders every host that has tasks.
    pub(super) fn order_members_to_run(&mut self, context: Context<'_>) {
        for place in 0..self.slots.all().len() {
            self.order_to_run(context, place);
        }
    }

    /// Tells the hosts at these places what has changed for their tasks, if they take such orders.
    pub(super) fn update_task_orders(
        &mut self,
        context: Context<'_>,
        places: impl IntoIterator<Item = usize>,
    ) {
        for place in places {
            let host = self.table.get(self.slots.all()[place].client);
            if host.is_some_and(|host| host.takes_task_orders) {
                self.order_to_run(context, place);
            }
        }
    }

    fn order_to_run(&mut self, context: Context<'_>, place: usize) {
        let client = self.slots.all()[place].client;
        let run = self.run().filter(|run| run.stopping.is_none());
        let (Some(run), Some(host)) = (run, self.table.get(client).filter(|it| it.has_tasks()))
        else {
            return;
        };
        let layout = self.slots.layout();
        let placement = Placement {
            generation: self.generation,
            restarts: self.restarts,
            host_rank: place,
            hosts: self.slots.all().len(),
            first_rank: self.slots.first_run(place).start as usize,
            world_size: layout.size() as usize,
            first_ip: run.first_ip,
            first_port: run.first_port,
            role: None,
        };
        let order = match host.takes_task_orders {
            true => Order::RunTasks {
                placement,
                jobs: layout.counts(),
                tasks: (self.slots.ranks(place))
                    .map(|rank| self.task_order(context, run, rank))
                    .collect(),
                has_notice: run.notice.is_some(),
            },
            false => Order::Run {
                placement,
                notice: run.notice,
            },
        };
        self.order(client, order);
    }

    fn task_order(&self, context: Context<'_>, run: &Run, rank: u32) -> TaskOrder {
        let process = self.processes.get(rank);
        let life = process.map(|process| &process.life);
        let demand = match life {
            Some(life) if !life.is_alive() => Demand::Nothing,
            Some(Life::Ending | Life::Surplus) => Demand::End,
            _ if run.unjoined.contains(rank) => Demand::Preempt,
            _ if run.departed.contains(rank) => Demand::PreemptSoon,
            _ => Demand::Run,
        };
        TaskOrder {
            task: self.slots.layout().task(rank),
            rank: rank as usize,
            replacements: process.map_or(0, |process| process.replacements),
            restarts: process.map_or(self.restarts, |process| process.restarts),
            replaced_after: process.and_then(|process| process.replaced_after.clone()),
            has_joined: self.has_formed(context)
                && !matches!(life, Some(Life::Starting | Life::Surplus)),
            demand,
        }
    }
}
