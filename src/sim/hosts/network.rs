//! Each client's connections, as one pair of queues that delay messages and keep their order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::budget::{Budget, Payload};
use crate::state::{Answer, ClientId, Input, Response, Time};

pub enum Delivery {
    Response(Response),
    /// With the sequence number of its request.
    Reply(u64, Answer),
    Hangup,
}

struct Link {
    machine: usize,
    /// It led to a coordinator that has crashed, and carries nothing until the next hello.
    is_lost: bool,
    up: VecDeque<(Time, Input)>,
    down: VecDeque<(Time, Delivery)>,
}

pub struct Network {
    budget: Arc<Budget>,
    links: BTreeMap<ClientId, Link>,
    /// Until when each machine's messages are held up.
    partitions: BTreeMap<usize, Time>,
}

impl Network {
    pub fn new(budget: Arc<Budget>) -> Network {
        Network {
            budget,
            links: BTreeMap::new(),
            partitions: BTreeMap::new(),
        }
    }

    pub fn empty_payload(&self) -> Payload {
        Payload::new(Vec::new(), &self.budget)
    }

    pub fn open(&mut self, machine: usize) -> ClientId {
        let client = self.links.len() as ClientId + 1;
        let (up, down) = Default::default();
        self.links.insert(
            client,
            Link {
                machine,
                is_lost: false,
                up,
                down,
            },
        );
        client
    }

    pub fn partition(&mut self, machine: usize, until: Time) {
        let end = self.partitions.entry(machine).or_default();
        *end = until.max(*end);
    }

    /// Loses whatever is on its way.
    pub fn cut(&mut self, client: ClientId) {
        let link = self.links.get_mut(&client).unwrap();
        link.up.clear();
        link.down.clear();
    }

    /// The coordinator is back, and each client finds at `due` that it must connect again.
    pub fn hang_up_all(&mut self, mut due: impl FnMut() -> Time) {
        for link in self.links.values_mut() {
            link.is_lost = true;
            link.down = VecDeque::from([(due(), Delivery::Hangup)]);
        }
    }

    pub fn send(&mut self, client: ClientId, due: Time, input: Input) {
        self.links
            .get_mut(&client)
            .unwrap()
            .up
            .push_back((due, input));
    }

    pub fn deliver(&mut self, client: ClientId, due: Time, delivery: Delivery) {
        let link = self.links.get_mut(&client).unwrap();
        if !link.is_lost {
            link.down.push_back((due, delivery));
        }
    }

    /// What has reached the coordinator.
    pub fn arrivals(&mut self, now: Time) -> Vec<(ClientId, Input)> {
        let mut arrivals = Vec::new();
        for (client, link) in self
            .links
            .iter_mut()
            .filter(|(_, link)| !link.up.is_empty())
        {
            let end = self
                .partitions
                .get(&link.machine)
                .copied()
                .unwrap_or_default();
            while let Some((_, input)) = link.up.pop_front_if(|(due, _)| end.max(*due) <= now) {
                link.is_lost &= !matches!(input, Input::Attach { .. });
                if !link.is_lost {
                    arrivals.push((*client, input));
                }
            }
        }
        arrivals
    }

    pub fn receive(&mut self, client: ClientId, now: Time) -> Option<Delivery> {
        let link = self.links.get_mut(&client)?;
        let (due, _) = link.down.front()?;
        let end = self
            .partitions
            .get(&link.machine)
            .copied()
            .unwrap_or_default();
        if end.max(*due) > now {
            return None;
        }
        link.down.pop_front().map(|(_, delivery)| delivery)
    }
}
