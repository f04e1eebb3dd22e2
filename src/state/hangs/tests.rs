//! Random programs of blocking operations, in which one task hangs. The model knows which.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::chain::{Fault, Stall, Track, Waits};
use super::looks::Look;
use crate::cluster::layout::Layout;
use crate::protocol::progress::{Position, Sighting, Unfinished, Work};

const LONG: Duration = Duration::from_secs(8);

/// An operation of a program. In a transfer, the first member sends.
struct Step {
    group: u64,
    members: Vec<u32>,
    is_transfer: bool,
}

fn program(random: &mut StdRng, tasks: u32) -> Vec<Step> {
    let mut groups = vec![Vec::from_iter(0..tasks)];
    for _ in 0..4 {
        groups.push((0..tasks).filter(|_| random.random_bool(0.5)).collect());
    }
    let step = |_| {
        let (from, to) = (random.random_range(0..tasks), random.random_range(0..tasks));
        let group = random.random_range(0..groups.len());
        match from != to && random.random_bool(0.4) {
            true => Step {
                group: u64::from(100 + from * tasks + to),
                members: vec![from, to],
                is_transfer: true,
            },
            false => Step {
                group: group as u64,
                members: groups[group].clone(),
                is_transfer: false,
            },
        }
    };
    (0..30).map(step).collect()
}

/// Runs it as far as it can go, if `sick` stops before the step at `stop`.
fn run(steps: &[Step], tasks: u32, sick: u32, stop: usize) -> Vec<Track> {
    let mut positions = vec![BTreeMap::new(); tasks as usize];
    let mut is_blocked = vec![false; tasks as usize];
    for (place, step) in steps.iter().enumerate() {
        is_blocked[sick as usize] |= place == stop;
        let is_stuck = step.members.iter().any(|rank| is_blocked[*rank as usize]);
        for &rank in &step.members {
            let enters = !is_blocked[rank as usize];
            is_blocked[rank as usize] |= is_stuck;
            if enters || !step.is_transfer {
                let position = positions[rank as usize]
                    .entry(step.group)
                    .or_insert(Position {
                        group: step.group,
                        count: 0,
                        operation: "all-reduce".to_owned(),
                        source: step
                            .members
                            .first()
                            .copied()
                            .filter(|it| step.is_transfer && *it != rank),
                    });
                position.count += u64::from(enters);
            }
        }
    }
    positions
        .into_iter()
        .map(|it| track(it.into_values().collect()))
        .collect()
}

fn track(positions: Vec<Position>) -> Track {
    Track {
        positions,
        unfinished: Vec::new(),
        section: None,
        entered: Duration::ZERO,
        heard: LONG,
    }
}

fn cause(tracks: &[Track], waiter: Option<u32>) -> Option<Stall> {
    Waits::of(&(0..).zip(tracks).collect()).first_cause(waiter, LONG)
}

fn at(group: u64, count: u64, operation: &str) -> Position {
    Position {
        group,
        count,
        operation: operation.to_owned(),
        source: None,
    }
}

#[test]
fn the_task_that_hangs_is_blamed_whoever_asks_and_nobody_in_a_healthy_run() {
    let (mut found, mut chains) = (0, 0);
    for seed in 0..2000 {
        let mut random = StdRng::seed_from_u64(seed);
        let tasks = random.random_range(2..7);
        let mut steps = program(&mut random, tasks);
        assert_eq!(
            cause(&run(&steps, tasks, 0, usize::MAX), None),
            None,
            "seed {seed}"
        );

        // A send that nobody has ever received shows no wait, so each pair has met before.
        let again = steps.iter().map(|it| Step {
            members: it.members.clone(),
            ..*it
        });
        let (length, again) = (steps.len(), Vec::from_iter(again));
        steps.extend(again);
        let sick = random.random_range(0..tasks);
        let tracks = run(&steps, tasks, sick, length + random.random_range(0..length));
        for waiter in (0..tasks).map(Some).chain([None]) {
            if let Some(stall) = cause(&tracks, waiter) {
                assert_eq!(
                    (stall.fault, stall.culprits),
                    (Fault::Late, vec![sick]),
                    "seed {seed}"
                );
                found += usize::from(waiter.is_none());
                chains += usize::from(stall.held_up.len() > stall.waiters);
            }
        }
    }
    assert!(
        found > 1700 && chains > 200,
        "{found} hangs, {chains} chains"
    );
}

#[test]
fn the_rarer_of_two_operations_is_the_wrong_one() {
    let tracks = ["barrier", "all-reduce", "all-reduce"].map(|it| track(vec![at(1, 5, it)]));
    let stall = cause(&tracks, None).unwrap();
    let fault = Fault::Mismatch {
        operation: "barrier".to_owned(),
        is_certain: false,
    };
    assert_eq!(
        (stall.fault, stall.culprits, stall.number),
        (fault, vec![0], 5)
    );
}

#[test]
fn a_heartbeat_from_before_the_wait_shows_nothing() {
    let mut tracks = [5, 4].map(|count| track(vec![at(1, count, "all-reduce")]));
    assert_eq!(cause(&tracks, None).unwrap().culprits, [1]);
    tracks[1].heard = LONG / 2;
    assert_eq!(cause(&tracks, None), None);
}

#[test]
fn in_a_cycle_the_larger_wait_names_the_culprit() {
    let world = |count| at(1, count, "all-reduce");
    let receive = Position {
        source: Some(0),
        ..at(2, 1, "transfer")
    };
    let tracks = [vec![world(5)], vec![world(4), receive], vec![world(5)]].map(track);
    let stall = cause(&tracks, None).unwrap();
    assert_eq!((stall.fault, stall.culprits), (Fault::Cycle, vec![1]));
}

#[test]
fn a_receive_that_was_posted_early_does_not_excuse_a_hang() {
    let receive = Position {
        source: Some(0),
        ..at(2, 1, Position::TRANSFER)
    };
    let tracks = [
        vec![at(1, 5, "all-reduce")],
        vec![at(1, 4, "all-reduce"), receive],
    ]
    .map(track);
    assert_eq!(cause(&tracks, None).unwrap().culprits, [1]);
}

fn inside(group: u64, mut track: Track) -> Track {
    let position = track.positions.iter().find(|it| it.group == group).unwrap();
    let (number, operation) = (position.count, position.operation.clone());
    track.unfinished.push(Unfinished {
        group,
        number,
        operation,
    });
    track
}

#[test]
fn a_late_task_explains_a_collective_that_is_queued_behind_its_own() {
    let both = || track(vec![at(1, 5, "gather"), at(2, 3, "gather")]);
    let tracks = [
        inside(1, inside(2, both())),
        inside(1, track(vec![at(1, 5, "gather")])),
        track(vec![at(2, 2, "gather")]),
    ];
    let stall = cause(&tracks, None).unwrap();
    assert_eq!((stall.fault, stall.culprits), (Fault::Late, vec![2]));
}

#[test]
fn ten_thousand_stacks_that_all_differ_stay_bounded() {
    let layout = Layout::new([("worker".to_owned(), 10_000)].into()).unwrap();
    let sighting = |rank| Sighting {
        rank,
        work: Work::Idle,
        bytes: 0,
        place: String::new(),
        stack: format!("{rank} {}", "frame\n".repeat(1000)),
    };
    let mut look = Look::new(1, Duration::ZERO, &[7]);
    look.take(7, (0..10_000).map(sighting).collect());
    let stacks = look.describe(Duration::ZERO, &layout);
    assert_eq!(stacks.groups.len(), 129);
    assert!(stacks.to_json().len() < 1 << 20);
}
