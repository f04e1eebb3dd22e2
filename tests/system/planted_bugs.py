"""Plants one bug at a time in a copy of the rules, and checks that the simulation names the promise it breaks.

The rules' own assertions are turned off in the copy, so that the simulation alone must catch each bug.
With arguments, it plants only the bugs whose descriptions hold one of them.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target/planted"


class Bug(NamedTuple):
    what: str
    promise: int
    file: str
    right: str
    wrong: str


BUGS = [
    Bug(
        "a resent write is applied again",
        1,
        "state/sessions/slots.rs",
        "Progress::Kept(answer) if is_resend => return Admission::Reply(answer.clone()),",
        "Progress::Kept(_) if is_resend => {}",
    ),
    Bug(
        "a resent pop loses its item",
        1,
        "state/requests.rs",
        "let only_reads = request.only_reads();",
        "let only_reads = request.only_reads() || matches!(request, Request::Pop { .. });",
    ),
    Bug(
        "a round passes one task short",
        2,
        "state/rounds/open.rs",
        "round.arrivals.len() == round.members.len()",
        "round.arrivals.len() + 1 >= round.members.len()",
    ),
    Bug(
        "an all-gather is reversed",
        2,
        "state/rounds/combine.rs",
        "arrivals.values().map(Contribution::bytes)",
        "arrivals.values().rev().map(Contribution::bytes)",
    ),
    Bug(
        "round deadlines are halved",
        4,
        "state/rounds/open.rs",
        "self.deadlines.set(series.clone(), now, timeout);",
        "self.deadlines.set(series.clone(), now, timeout / 2);",
    ),
    Bug(
        "shutdown never waits",
        2,
        "state/membership/shutdown.rs",
        "if self.config.shutdown_timeout.is_zero() {",
        "if true {",
    ),
    Bug(
        "every increment fails",
        3,
        "state/store/writes.rs",
        "old.checked_add(amount)",
        "old.checked_add(amount).filter(|_| false)",
    ),
    Bug("watchers miss deletes", 3, "state/store/writes.rs", "self.publish(&key, removed, None);", ""),
    Bug(
        "watches deliver nothing",
        3,
        "state/store/watches/mod.rs",
        "for (&oldest_generation, feed) in feeds {",
        "for (&oldest_generation, feed) in feeds.iter_mut().take(0) {",
    ),
    Bug("the coordinator's own pause counts", 4, "clock.rs", "self.paused += now.saturating_sub(self.promised);", ""),
    Bug("tasks are not told the root cause", 5, "state/route.rs", "self.sessions.fail(client, cause);", ""),
    Bug(
        "reports are ignored",
        5,
        "state/membership/failure.rs",
        "self.take_report(context, rank, *code, message);",
        "",
    ),
    Bug(
        "a dead process may still write",
        6,
        "state/requests.rs",
        "match session.refusal() {",
        "match session.refusal().filter(|_| false) {",
    ),
    Bug("a watch outlives its client", 7, "state/store/mod.rs", "self.watches.close_all_of(client);", ""),
    Bug(
        "a get that ends stays filed",
        7,
        "state/store/mod.rs",
        "self.gets.remove(call);\n        self.queues",
        "self.queues",
    ),
    Bug(
        "a sync point is the last proposal and not the highest",
        8,
        "state/membership/preemption.rs",
        "self.highest = self.highest.max(proposal.step);",
        "self.highest = proposal.step;",
    ),
    Bug(
        "a late member gets a later round's error",
        2,
        "state/rounds/history/mod.rs",
        "self.failures.get(place)?",
        "self.failures.get(place).and(self.failures.back())?",
    ),
    Bug(
        "a holder trusts its lock for longer than the coordinator keeps it",
        9,
        "protocol/lease.rs",
        "heartbeat_timeout / 4 * 3",
        "heartbeat_timeout / 4 * 5",
    ),
    Bug(
        "a holder renews its lock by a heartbeat that nobody has heard",
        9,
        "protocol/lease.rs",
        "Duration::from_nanos(self.echoed)",
        "Duration::from_nanos(self.last_stamp)",
    ),
    Bug(
        "two grants of a lock have one fence",
        9,
        "state/locks/mod.rs",
        "self.last_fence += 1;",
        "self.last_fence = 1;",
    ),
    Bug(
        "an item goes to a client that is gone", 3, "state/store/queues/mod.rs", "is_connected(call.client)\n", "true\n"
    ),
    Bug(
        "a new process sees the last generation's keys",
        3,
        "state/call.rs",
        "generation >= self.oldest",
        "generation >= self.oldest.min(1)",
    ),
    Bug(
        "hosts start a generation before the last has stopped",
        10,
        "state/hosts/ending.rs",
        "host.has_yet_to_stop()",
        "host.has_yet_to_stop() && false",
    ),
    Bug(
        "hosts that survive lose their ranks",
        10,
        "state/hosts/placement.rs",
        "Some(place) => occupants[*place].push(slot),",
        "Some(_) => newcomers.push(slot),",
    ),
    Bug(
        "hosts whose tasks have stopped for a newcomer call the job done",
        10,
        "state/hosts/ending.rs",
        "run.has_unfinished_task || has_stopped",
        "run.has_unfinished_task && has_stopped",
    ),
    Bug(
        "hosts that were blamed twice keep their places",
        10,
        "state/hosts/gather.rs",
        ".saturating_sub(SUSPECT_FAILURES - 1)",
        ".saturating_sub(SUSPECT_FAILURES - 1).min(0)",
    ),
    Bug(
        "hosts that wait as spares displace survivors",
        10,
        "state/hosts/gather.rs",
        "!earlier.contains(&*host.name),",
        "earlier.is_empty(),",
    ),
    Bug(
        "hosts that a signal has drained exit as if they had finished",
        10,
        "state/hosts/ending.rs",
        "status: status.unwrap_or(0),",
        "status: 0,",
    ),
    Bug(
        "hosts of a second job inherit the first one's failures",
        10,
        "state/hosts/table.rs",
        "record.failures = 0;",
        "",
    ),
    Bug(
        "a crash brings back an item that was popped",
        11,
        "state/store/queues/mod.rs",
        "self.unsaved.mark(|| (queue.into(), item.number));",
        "",
    ),
    Bug(
        "a crash loses an outcome that was sent before its commit",
        11,
        "state/sessions/mod.rs",
        "slot.keep(answer);\n            self.unsaved.slots.mark(|| call);",
        "slot.keep(answer);\n            self.unsaved.slots.mark_as(Urgency::Soon, || call);",
    ),
    Bug(
        "a crash counts towards the deadlines",
        4,
        "state/saving.rs",
        "AwakeClock::resumed(now, counts.now)",
        "AwakeClock::resumed(now, now)",
    ),
    Bug(
        "a relay merges requests that differ",
        1,
        "relay/batch.rs",
        "if is_bare && *theirs == request =>",
        "if is_bare =>",
    ),
    Bug(
        "a relay holds routine heartbeats for too long",
        4,
        "relay/router.rs",
        "self.next_ping = now + self.interval / 3;",
        "self.next_ping = now + self.interval * 3;",
    ),
    Bug(
        "a rack's relay does not report a lost host",
        5,
        "relay/router.rs",
        "controls.extend(control);",
        "let _ = (&mut controls, control);",
    ),
    Bug(
        "a relay remembers a client that has gone",
        7,
        "relay/router.rs",
        "self.last_heartbeats.remove(&client);",
        "",
    ),
]


def simulate(copy: Path, test: str) -> subprocess.CompletedProcess[str]:
    command = ["cargo", "test", "--lib", "--no-default-features", test]
    variables = {
        **os.environ,
        "CARGO_TARGET_DIR": str(WORK / "target"),
        "CARGO_PROFILE_DEV_DEBUG": "false",
        "CARGO_PROFILE_DEV_DEBUG_ASSERTIONS": "false",
        "RUST_BACKTRACE": "0",
        "SIMULATION_SEEDS": "0..200",
    }
    return subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)


def replace_once(path: Path, old: str, new: str) -> str:
    """Returns what the file held before."""
    source = path.read_text()
    assert source.count(old) == 1, f"{path} must have this exactly once: {old}"
    path.write_text(source.replace(old, new))
    return source


def is_caught(bug: Bug, copy: Path) -> bool:
    path = copy / "src" / bug.file
    source = replace_once(path, bug.right, bug.wrong)
    run = simulate(copy, "sim::hosts" if bug.promise == 10 else "the_promises_hold")
    path.write_text(source)
    if run.returncode != 0 and f"promise {bug.promise} " in run.stdout:
        seeds = re.findall(r"That was seed (\d+)", run.stdout)
        print(f"ok: promise {bug.promise} caught that {bug.what}, first at seed {seeds[0]}", flush=True)
        return True
    print(f"MISSED by promise {bug.promise}: {bug.what}\n{run.stdout[-3000:]}{run.stderr[-1500:]}", flush=True)
    return False


def main() -> None:
    chosen = [bug for bug in BUGS if len(sys.argv) == 1 or any(word in bug.what for word in sys.argv[1:])]
    if not chosen:
        sys.exit("no bug has that description")
    # The copy keeps its path so that cargo can reuse its work, and gets new times so that cargo sees each change.
    copy = WORK / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns("target", ".git"), copy_function=shutil.copy)
    replace_once(copy / "src/state/mod.rs", "self.assert_invariants();", "let _ = Self::assert_invariants;")
    clean = simulate(copy, "under_faults")
    assert clean.returncode == 0, f"it fails with no bug planted:\n{clean.stdout}{clean.stderr}"
    missed = [bug.what for bug in chosen if not is_caught(bug, copy)]
    if missed:
        sys.exit(f"missed: {missed}")


if __name__ == "__main__":
    main()
