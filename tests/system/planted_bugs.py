"""Plants one bug at a time in a copy of the rules, and checks that the simulation names the promise it breaks."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# What the bug is, the promise that it breaks, the file, and the code before and after.
BUGS = [
    (
        "a write's outcome is not kept",
        1,
        "state/slots.rs",
        "Progress::Kept(answer) if is_resend => return Step::Reply(answer.clone()),",
        "Progress::Kept(_) if is_resend => {}",
    ),
    (
        "a round passes one task short",
        2,
        "state/rounds.rs",
        "round.arrivals.len() == round.members.len()",
        "round.arrivals.len() + 1 >= round.members.len()",
    ),
    ("watchers miss deletes", 3, "state/store.rs", "self.publish(key, None);", ""),
    ("the coordinator's own pause counts", 4, "clock.rs", "self.paused += now.saturating_sub(self.promised);", ""),
    (
        "tasks are not told the root cause",
        5,
        "state/failure.rs",
        "client.failure = Some(cause.clone());",
        "let _ = client;",
    ),
    ("a dead process may still write", 6, "state/dispatch.rs", "return Err(refusal.clone());", "let _ = refusal;"),
    ("a get that ends stays filed", 7, "state/slots.rs", "self.key_waiters.remove(&wait, call)", "drop(wait)"),
]

with tempfile.TemporaryDirectory() as scratch:
    copy = Path(shutil.copytree(ROOT, f"{scratch}/copy", ignore=shutil.ignore_patterns("target", ".git")))
    for what, promise, file, right, wrong in BUGS:
        path = copy / "src" / file
        source = path.read_text()
        assert right in source, f"{file} no longer has: {right}"
        path.write_text(source.replace(right, wrong))
        command = ["cargo", "test", "--lib", "--no-default-features", "the_promises_hold"]
        variables = {**os.environ, "CARGO_TARGET_DIR": str(ROOT / "target/planted"), "RUST_BACKTRACE": "0"}
        run = subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)
        path.write_text(source)
        assert str(promise) in re.findall(r"promise (\d)", run.stdout), f"missed: {what}\n{run.stdout}{run.stderr}"
        print(f"ok: promise {promise} caught that {what}", flush=True)
