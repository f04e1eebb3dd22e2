//! The examples, as real processes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use rustix::process::Signal;

use crate::support::process::*;
use crate::support::*;

#[test]
fn word_count_matches_a_single_process_count() {
    let mut files = Vec::from_iter(
        fs::read_dir("docs")
            .unwrap()
            .map(|entry| entry.unwrap().path()),
    );
    files.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    files.extend(["README.md", "PROTOCOL.md", "CHANGELOG.md"].map(Into::into));
    let mut expected = BTreeMap::<String, u64>::new();
    for text in files.iter().map(|file| fs::read_to_string(file).unwrap()) {
        let spaced: String = text
            .chars()
            .map(|c| if c.is_alphabetic() { c } else { ' ' })
            .collect();
        spaced
            .split_whitespace()
            .for_each(|word| *expected.entry(word.to_lowercase()).or_default() += 1);
    }
    let printed = output(command(example("word_count"), &["--top", "1000000"]), 0);
    let counts = printed
        .lines()
        .skip(1)
        .map(|line| line.trim().split_once(' ').unwrap());
    assert_eq!(
        BTreeMap::from_iter(counts.map(|(count, word)| (word.to_owned(), count.parse().unwrap()))),
        expected
    );
    assert!(expected.len() > 100);
}

#[test]
fn word_count_names_a_killed_worker() {
    let printed = output(
        command(example("word_count"), &["--kill", "2", "LICENSE"]),
        1,
    );
    [0, 1, 3].iter().for_each(|rank| {
        has(
            &printed,
            &[&format!("worker:{rank}: root cause: Unavailable: worker:2")],
        )
    });
    has(
        &output(command(example("word_count"), &["no-such-file"]), 1),
        &["no-such-file is not a file"],
    );
}

#[test]
fn bootstrap_runs_alone_and_twice_at_once() {
    has(
        &output(command(example("bootstrap"), &[]), 0),
        &["rank 0 of 1", "1 hops"],
    );
    let ids = parallel(2, |_| {
        let mut run = coordinator("run -n 4 --");
        run.arg(example("bootstrap"));
        let printed = output(run, 0);
        assert!(
            printed
                .lines()
                .any(|line| line.contains("rank 0 of 4") && line.ends_with("4 hops")),
            "{printed}"
        );
        BTreeSet::from_iter(
            printed
                .split(": id ")
                .skip(1)
                .map(|rest| rest[..16].to_owned()),
        )
    });
    assert!(
        ids[0].len() == 1 && ids[1].len() == 1 && ids[0] != ids[1],
        "{ids:?}"
    );
    let source = include_str!("../../examples/bootstrap.rs");
    assert!(source.lines().count() < 40 && include_str!("../../README.md").contains(source));
}

/// Starts `train`, and returns it with its tasks' pids once it is under way.
fn training(scratch: &Scratch, options: &str, pace: &str) -> (Running, [u32; 4]) {
    let mut run = coordinator(&format!("run -n 4 {options} --"));
    run.arg(example("train"))
        .args([&scratch.path("checkpoints"), "200", pace]);
    let mut run = Running::start(run);
    let mut pids = [0; 4];
    while pids.contains(&0) {
        let line = run.expect("starts at step");
        pids[number_after(&line, "[worker:") as usize] = number_after(&line, "pid ");
    }
    (run, pids)
}

/// What follows `label` on the lines that have it, which must be the same for all four tasks.
fn agreed(log: &str, label: &str) -> String {
    let said = Vec::from_iter(
        log.lines()
            .filter_map(|line| Some(line.split_once(label)?.1)),
    );
    assert_eq!(said, [said[0]; 4], "{log}");
    said[0].to_owned()
}

fn undisturbed_weights() -> String {
    let weights = agreed(
        &training(&Scratch::new(), "", "0").0.finish(0),
        "finished: ",
    );
    let learnt = weights
        .split(['[', ']'])
        .nth(1)
        .unwrap()
        .split(", ")
        .map(|weight| weight.parse::<f64>().unwrap());
    assert!(
        learnt
            .zip([2.0, -3.0, 0.5, 1.25])
            .all(|(learnt, truth)| (learnt / truth - 1.0).abs() < 0.1),
        "{weights}"
    );
    weights
}

#[test]
fn train_checkpoints_at_one_step_on_sigterm_and_resumes_bit_for_bit() {
    let scratch = Scratch::new();
    for to_one_task in [true, false] {
        let (run, pids) = training(&scratch, "--max-restarts 2", "100");
        signal(
            if to_one_task { pids[2] } else { run.child.id() },
            Signal::TERM,
        );
        let step: u64 = agreed(&run.finish(75), "checkpointed at step ")
            .parse()
            .unwrap();
        let saved = [0, 1, 2, 3]
            .map(|rank| fs::read(scratch.path(&format!("checkpoints/rank-{rank}"))).unwrap());
        assert!(
            saved
                .iter()
                .all(|bytes| *bytes == saved[0] && bytes.starts_with(&step.to_be_bytes()))
        );
    }
    assert_eq!(
        agreed(&training(&scratch, "", "0").0.finish(0), "finished: "),
        undisturbed_weights()
    );
}

#[test]
fn train_finishes_although_a_worker_is_killed() {
    let scratch = Scratch::new();
    let (mut run, pids) = training(&scratch, "--max-restarts 2", "8");
    run.expect("[worker:0] step 50");
    signal(pids[1], Signal::KILL);
    let log = run.finish(0);
    has(&log, &["restart 1 of 2", "generation 2"]);
    assert_eq!(agreed(&log, "finished: "), undisturbed_weights());
}

#[test]
fn without_restarts_the_last_lines_name_the_worker_and_the_signal() {
    let scratch = Scratch::new();
    let (run, pids) = training(
        &scratch,
        "--reconnect-grace 10m --heartbeat-timeout 10m",
        "100",
    );
    signal(pids[2], Signal::KILL);
    let log = run.finish(1);
    has(log.lines().last().unwrap(), &["worker:2", "SIGKILL"]);
    for rank in [0, 1, 3] {
        assert!(
            log.lines()
                .any(|line| line.starts_with(&format!("[worker:{rank}] Error"))
                    && line.contains("SIGKILL")),
            "{log}"
        );
    }
    assert!(pids.into_iter().all(has_ended));
}

#[test]
fn work_queue_records_every_item_once() {
    let printed = output(command(example("work_queue"), &[]), 0);
    has(
        &printed,
        &["10000 of 10000 items were recorded exactly once"],
    );
    assert!(number_after(&printed, ", and ") >= 3, "{printed}");
}

#[test]
fn train_gives_its_preempt_status_while_the_job_has_not_formed() {
    let scratch = Scratch::new();
    let coordinator = serve(tasks(2));
    let mut train = command(example("train"), &[&scratch.path("")]);
    train
        .env("COORDINATOR_ADDRESS", coordinator.address().to_string())
        .envs([("COORDINATOR_TASK", "0"), ("TRAIN_PREEMPT_STATUS", "75")]);
    let train = Running::start(train);
    await_parked(&coordinator, 1);
    train.signal(Signal::TERM);
    train.finish(75);
}

#[test]
fn a_leader_that_other_hosts_cannot_reach_says_so_when_it_gives_up() {
    let mut leader = command(example("bootstrap"), &[]);
    leader
        .envs([
            ("RANK", "0"),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "localhost"),
        ])
        .env("MASTER_PORT", std::process::id().to_string())
        .env("COORDINATOR_TOKEN", "short")
        .env("COORDINATOR_CONNECT_TIMEOUT", "2s");
    has(
        &output(leader, 1),
        &[
            "worker:1",
            "only tasks on this host can join",
            "at least 32",
        ],
    );
}
