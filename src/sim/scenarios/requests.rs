//! A script's words as a request and its payload.

use std::time::Duration;

use crate::cluster::layout::{Layout, parse_jobs};
use crate::cluster::ranks::RankSet;
use crate::cluster::topology::Device;
use crate::error::Code;
use crate::protocol::{
    ClosingStage, Element, Operation, Reduction, Request, Scope, WriteMode, encode,
};
use crate::text::parse_duration;

/// The words of a command: the plain ones, and the options, which are written `name=value`.
pub struct Words<'a> {
    pub plain: Vec<&'a str>,
    options: Vec<(&'a str, &'a str)>,
}

impl<'a> Words<'a> {
    pub fn new(words: &[&'a str]) -> Words<'a> {
        Words {
            plain: words
                .iter()
                .copied()
                .filter(|word| !word.contains('='))
                .collect(),
            options: words
                .iter()
                .filter_map(|word| word.split_once('='))
                .collect(),
        }
    }

    pub fn option(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.options.iter().find(|(given, _)| *given == name)?;
        Some(value)
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.option(name).map(|text| text.parse().unwrap())
    }

    pub fn duration(&self, name: &str) -> Option<Duration> {
        self.option(name).map(|text| parse_duration(text).unwrap())
    }

    fn timeout(&self) -> Duration {
        self.duration("timeout").unwrap_or(Duration::MAX)
    }

    fn ranks(&self) -> RankSet {
        let ranks = self
            .option("among")
            .into_iter()
            .flat_map(|list| list.split(','));
        ranks.map(|rank| rank.parse().unwrap()).collect()
    }
}

pub fn layout(jobs: &str) -> Layout {
    Layout::new(parse_jobs(jobs).unwrap()).unwrap()
}

pub fn code(name: &str) -> Code {
    let mut codes = (1..).map_while(Code::from_number);
    codes.find(|code| code.to_string() == name).unwrap()
}

/// `host` and `pid` are what a join reports.
pub fn parse(words: &Words<'_>, host: &str, pid: u32) -> (Request, Vec<u8>) {
    let request = match words.plain[..] {
        ["join"] => Request::Join {
            host: words.option("host").unwrap_or(host).to_owned(),
            pid,
            stated: words.option("expects").map(layout),
            timeout: words.timeout(),
        },
        ["shutdown"] => Request::Shutdown,
        ["leave"] => Request::Leave,
        ["hand-over"] => Request::HandOver,
        ["closing", stage, ref why @ ..] => Request::Closing {
            stage: match stage {
                "sockets" => ClosingStage::Sockets,
                "reopened" => ClosingStage::Reopened,
                "failing" => ClosingStage::Failing,
                _ => ClosingStage::Exiting,
            },
            why: why.join(" "),
        },
        ["tasks"] => Request::TaskStates {
            ranks: words.ranks(),
        },
        ["watch-tasks"] => Request::WatchTasks,
        ["live-group"] => Request::LiveGroup {
            timeout: words.timeout(),
        },
        ["cancel-barrier", name] => Request::CancelBarrier { name: name.into() },
        ["abort", message] => Request::Abort {
            message: message.into(),
        },
        ["drain", host] => Request::Drain { host: host.into() },
        ["evict", task, ref reason @ ..] => Request::Evict {
            task: task.parse().unwrap(),
            reason: reason.join(" "),
        },
        ["meet", name, count] => Request::Meet {
            name: name.into(),
            count: count.parse().unwrap(),
            who: format!("pid {pid}"),
            timeout: words.timeout(),
        },
        ["lock", name] => Request::Lock {
            name: name.into(),
            ticket: words.number("ticket").unwrap_or(1),
            host: host.to_owned(),
            pid,
            timeout: words.timeout(),
        },
        ["reserve", queue] => Request::Reserve {
            queue: queue.into(),
            ticket: words.number("ticket").unwrap_or(1),
            timeout: Some(words.timeout()),
        },
        ["finish", ticket] => Request::Finish {
            ticket: ticket.parse().unwrap(),
        },
        ["holder", name] => Request::LockHolder { name: name.into() },
        ["preempt"] => Request::Preempt,
        _ => {
            let parsed = round(words).or_else(|| store(words));
            return parsed.unwrap_or_else(|| panic!("{:?} is no request", words.plain));
        }
    };
    (request, Vec::new())
}

fn round(words: &Words<'_>) -> Option<(Request, Vec<u8>)> {
    let root = words.number("root").unwrap_or(0) as usize;
    let mut scope = match words.number("live") {
        Some(live_set) => Scope::Live { live_set },
        None => Scope::Reusable,
    };
    let [kind, name, ref values @ ..] = words.plain[..] else {
        return None;
    };
    let mut payload = values.concat().into_bytes();
    let operation = match kind {
        "barrier" => Operation::Barrier,
        "newcomers" => Operation::CountNewcomers,
        "once" => {
            scope = Scope::OneShot;
            Operation::Barrier
        }
        "devices" => {
            scope = Scope::Devices;
            payload = encode(&vec![Device::new(0).name(name)]);
            Operation::AllGather
        }
        "broadcast" => Operation::Broadcast { root },
        "gather" => Operation::Gather { root },
        "all-gather" => Operation::AllGather,
        "scatter" => {
            let lengths = values.iter().map(|value| value.len() as u32).collect();
            Operation::Scatter { root, lengths }
        }
        "sum" => {
            let numbers = values.iter().map(|value| value.parse::<i64>().unwrap());
            payload = numbers.flat_map(i64::to_be_bytes).collect();
            Operation::AllReduce {
                element: Element::I64,
                reduction: Reduction::Sum,
            }
        }
        "spoil" => {
            payload.clear();
            Operation::Spoil {
                code: code(values[0]),
                message: values[1..].join(" "),
            }
        }
        _ => return None,
    };
    let request = Request::Round {
        scope,
        name: name.into(),
        members: words.ranks(),
        operation,
        timeout: words.timeout(),
    };
    Some((request, payload))
}

fn store(words: &Words<'_>) -> Option<(Request, Vec<u8>)> {
    let timeout = words.timeout();
    let write = |mode, key: &str| Request::Write {
        mode,
        key: key.into(),
    };
    let (request, payload) = match words.plain[..] {
        ["set", key, value] => (write(WriteMode::Set, key), value),
        ["insert", key, value] => (write(WriteMode::Insert, key), value),
        ["update", key, value] => (write(WriteMode::Update, key), value),
        ["append", key, value] => (write(WriteMode::Append, key), value),
        ["claim", key, value] => (write(WriteMode::Claim, key), value),
        ["push", queue, item] => (
            Request::Push {
                queue: queue.into(),
            },
            item,
        ),
        ["increment", key, amount] => (
            Request::Increment {
                key: key.into(),
                amount: amount.parse().unwrap(),
            },
            "",
        ),
        ["get", key] => (
            Request::Get {
                key: key.into(),
                timeout,
            },
            "",
        ),
        ["get-many", ref keys @ ..] => {
            let keys = keys.iter().map(|key| key.to_string()).collect();
            (Request::GetMany { keys, timeout }, "")
        }
        [word @ ("contains" | "wait-for"), ref keys @ ..] => {
            let keys = keys.iter().map(|key| key.to_string()).collect();
            let timeout = (word == "wait-for").then_some(timeout);
            (Request::Contains { keys, timeout }, "")
        }
        [word @ ("keys" | "count"), directory] => (
            Request::ListKeys {
                directory: directory.into(),
                count_only: word == "count",
            },
            "",
        ),
        // A dash expects the key to be absent.
        ["swap", key, old, new] => {
            let old = (old != "-").then_some(old);
            let request = Request::CompareAndSwap {
                key: key.into(),
                expected: old.map(|old| old.len() as u32),
            };
            return Some((request, [old.unwrap_or_default(), new].concat().into()));
        }
        ["try-get", key] => (Request::TryGet { key: key.into() }, ""),
        ["list", directory] => (
            Request::List {
                directory: directory.into(),
            },
            "",
        ),
        ["delete", key] => (Request::Delete { key: key.into() }, ""),
        ["pop", queue] => (
            Request::Pop {
                queue: queue.into(),
                timeout,
            },
            "",
        ),
        ["try-pop", queue] => (
            Request::TryPop {
                queue: queue.into(),
            },
            "",
        ),
        ["watch", key] => (Request::Watch { key: key.into() }, ""),
        ["next-changes"] => (Request::NextChanges, ""),
        _ => return None,
    };
    Some((request, payload.into()))
}
