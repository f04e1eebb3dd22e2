//! A state directory as a map of records, and the outputs that wait for it as they do in the server.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;

use super::{Promise, ensure};
use crate::budget::Budget;
use crate::error::Result;
use crate::protocol::{decode, encode};
use crate::state::records::{Kind, Record, Source, Writes};
use crate::state::{Config, State, Time};

/// Fields and payloads, by kind and key.
type Table = BTreeMap<(Kind, Vec<u8>), (Vec<u8>, Vec<u8>)>;

impl Source for Table {
    fn last_kind(&self) -> Result<u8> {
        Ok(self.keys().last().map_or(0, |(kind, _)| *kind as u8))
    }

    fn read(&self, kind: Kind, visit: &mut dyn FnMut(Record<'_>) -> Result<()>) -> Result<()> {
        let mut records = self.iter().filter(|((of, _), _)| *of == kind);
        records.try_for_each(|((_, key), (fields, payload))| {
            visit(Record {
                key,
                fields,
                payload: payload.clone(),
            })
        })
    }
}

/// What the disk has after one commit.
struct Image<M> {
    table: Table,
    version: u64,
    memo: M,
}

/// `E` is what an input leads to, and `M` is what the simulation must go back to after a crash.
pub struct Disk<E, M> {
    committed: Image<M>,
    /// The commit that is on its way, and the welcomes that wait for it.
    landing: Option<(Image<M>, Vec<E>)>,
    held: VecDeque<(u64, E)>,
    welcomes: Vec<E>,
}

impl<E, M> Disk<E, M> {
    pub fn create(state: &mut State, memo: M) -> Disk<E, M> {
        Disk {
            committed: image(Table::new(), state, memo),
            landing: None,
            held: VecDeque::new(),
            welcomes: Vec::new(),
        }
    }

    pub fn memo(&self) -> &M {
        &self.committed.memo
    }

    pub fn is_behind(&self, state: &State) -> bool {
        state.version() > self.committed.version
    }

    pub fn lacks_news(&self, state: &State) -> bool {
        state.news_version() > self.committed.version
    }

    /// Whether something waits for a commit.
    pub fn is_awaited(&self, state: &State) -> bool {
        self.is_behind(state) || !self.welcomes.is_empty()
    }

    pub fn is_committing(&self) -> bool {
        self.landing.is_some()
    }

    /// Gives the effects back if they need not wait.
    pub fn hold(&mut self, state: &State, effects: E) -> Option<E> {
        if !self.is_behind(state) {
            return Some(effects);
        }
        self.held.push_back((state.version(), effects));
        None
    }

    /// A new session's welcome waits for a commit that has yet to begin.
    pub fn hold_welcome(&mut self, welcome: E) {
        self.welcomes.push(welcome);
    }

    pub fn begin_commit(&mut self, state: &mut State, memo: M) {
        let image = image(self.committed.table.clone(), state, memo);
        self.landing = Some((image, take(&mut self.welcomes)));
    }

    /// Ends the commit that is on its way, if any, and returns what has waited for it.
    pub fn land(&mut self) -> Vec<E> {
        let Some((image, mut released)) = self.landing.take() else {
            return Vec::new();
        };
        while let Some((_, effects)) = self.held.pop_front_if(|(needs, _)| *needs <= image.version)
        {
            released.push(effects);
        }
        self.committed = image;
        released
    }

    /// Loses all that was not committed.
    pub fn crash(&mut self) {
        self.landing = None;
        self.held.clear();
        self.welcomes.clear();
        self.committed.version = 0;
    }

    pub fn restore(&self, config: Config, presets: &[(String, Vec<u8>)], now: Time) -> State {
        let budget = Budget::new(config.limits.store_bytes);
        let restored = State::restore(config, budget, presets, &self.committed.table, now);
        let refusal = restored.as_ref().err();
        ensure!(
            Promise::Recovery,
            refusal.is_none(),
            "the disk is refused: {refusal:?}"
        );
        let state = restored.unwrap();
        state.assert_invariants();
        state
    }
}

/// Brings a table up to the state, and checks that no change was left unmarked.
fn image<M>(mut table: Table, state: &mut State, memo: M) -> Image<M> {
    let version = state.version();
    apply(&mut table, state.take_writes());
    let mut whole = Table::new();
    apply(&mut whole, state.save_everything());
    let (saved, live) = (meaning(&table), meaning(&whole));
    let mut keys = saved.keys().chain(live.keys()).copied();
    if let Some(key) = keys.find(|key| saved.get(key) != live.get(key)) {
        let (saved, live) = (saved.get(key), live.get(key));
        ensure!(
            Promise::Recovery,
            saved == live,
            "the record {key:?} is {saved:?} on the disk, but {live:?} in the state"
        );
    }
    Image {
        table,
        version,
        memo,
    }
}

fn apply(table: &mut Table, writes: Writes) {
    for write in writes.iter() {
        let key = (write.kind, write.key.to_vec());
        let payload = Vec::from_iter(write.payload.iter().map(|part| &**part)).concat();
        match write.fields {
            Some(fields) => table.insert(key, (fields.to_vec(), payload)),
            None => table.remove(&key),
        };
    }
}

/// A table without what may differ between two savings of one state: the ids of outcomes, and the
/// slots that keep nothing. Changed presets are left out too, since the state does not list them.
fn meaning(table: &Table) -> BTreeMap<&(Kind, Vec<u8>), [&[u8]; 3]> {
    const OVER: u8 = 0;
    const OUTCOME: u8 = 3;
    let mut meaning = BTreeMap::new();
    let mut used = BTreeSet::new();
    for (key, (fields, payload)) in table {
        let value: [&[u8]; 3] = match key.0 {
            Kind::Outcome | Kind::Preset => continue,
            // A sequence number comes before the tag.
            Kind::Slot if fields[8] == OVER => continue,
            Kind::Slot if fields[8] == OUTCOME => {
                let id: u64 = decode(&fields[9..]).unwrap();
                used.insert(id);
                let (reply, payload) = &table[&(Kind::Outcome, encode(&id))];
                [&fields[..9], reply, payload]
            }
            _ => [&[], fields, payload],
        };
        meaning.insert(key, value);
    }
    let outcomes = table.keys().filter(|(kind, _)| *kind == Kind::Outcome);
    ensure!(
        Promise::Recovery,
        outcomes.count() == used.len(),
        "the disk keeps an outcome that no slot refers to"
    );
    meaning
}
