"""Runs this coordinator, XLA's, TCPStore and bare TCP in turn, and prints medians, spreads and ratios.

    python3 benches/compare.py [--xla PYTHON] [--tcpstore PYTHON] [--runs N] [--chart FILE.svg]
    python3 benches/compare.py --tls [--tcpstore PYTHON] [--runs N]
    python3 benches/compare.py --relays [--runs N]

With --tls it compares TLS with plain connections instead, and with --relays it measures large jobs.
Each PYTHON is an interpreter that has that peer (jaxlib, torch); a peer that is not installed is skipped.
As root, every measurement gets a network namespace of its own with only loopback. The relayed join needs that.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
MODULES = {"tcpstore": "torch.distributed", "xla": "jaxlib._jax"}
TITLES = {"ours": "ours", "tcpstore": "TCPStore", "xla": "XLA", "floor": "floor"}


@dataclass(frozen=True)
class Row:
    title: str
    workload: str
    tasks: int
    unit: str
    # How many times faster than each peer, and at most how many times slower than the floor, we mean to be.
    # With 0, that peer is measured and there is no goal.
    goals: tuple[tuple[str, float], ...]
    floor_workload: str = ""
    # The peers' workload, if it has another name than ours.
    peer_workload: str = ""


ROWS = [
    Row("get", "get", 1, "µs", (("tcpstore", 1.5), ("xla", 8), ("floor", 1.2)), "pingpong"),
    Row("bulk, 3 MiB", "bulk", 1, "MiB/s", (("tcpstore", 2), ("xla", 3))),
    Row("barrier, 64", "barrier", 64, "ms", (("tcpstore", 1.4), ("xla", 3), ("floor", 1.25)), "barrier-each"),
    Row("barrier, 1,024", "barrier", 1024, "ms", (("tcpstore", 2), ("xla", 3), ("floor", 1.25)), "barrier-each"),
    Row("join, 1,024", "join", 1024, "ms", (("tcpstore", 1.2), ("xla", 1.8))),
    Row("allgather, 1,024", "allgather", 1024, "ms", (("tcpstore", 1.5), ("xla", 10))),
    Row("kill noticed", "crash", 8, "ms", (("xla", 8),)),
    Row("get, relayed", "relayed-get", 1, "µs", (("tcpstore", 1),), peer_workload="get"),
    Row("server's time, 1,024", "server-time", 1024, "ms", (("tcpstore", 1), ("xla", 0))),
    Row("server's time, relayed", "relayed-server-time", 1024, "ms", (("tcpstore", 3),), peer_workload="server-time"),
    Row("join, relayed", "relayed-join", 1024, "ms", (("tcpstore", 1),), peer_workload="join"),
    Row("NCCL's start-up", "nccl-start", 1024, "ms", (("tcpstore", 10),)),
    Row("gloo's start-up", "gloo-start", 1024, "ms", (("tcpstore", 10),)),
    Row("server's memory a task", "rss", 1024, "KiB", (("tcpstore", 0), ("xla", 0))),
]
if os.geteuid() != 0:
    ROWS = [row for row in ROWS if row.workload != "relayed-join"]
GROWTH = [(name, 400, 4000) for name in ("join", "barrier", "subset", "timeout")] + [("get", 100_000, 1_000_000)]

# Here the goal for "ours" is at most how many times slower than plain connections TLS may be.
TLS_ROWS = [
    Row("get", "get", 1, "µs", (("ours", 1.3),)),
    Row("join, 1,024", "join", 1024, "ms", (("ours", 2),)),
    Row("bulk, 3 MiB", "bulk", 1, "MiB/s", (("tcpstore", 2),)),
    Row("memory a task, of 1,024", "rss", 1024, "KiB", ()),
]

# Real agents through real relays, as many as fit, and the generator at that size and beyond.
LARGE_JOBS = [("relayed", 1024), ("generated", 1024), ("relayed", 6144), ("generated", 6144)]
LARGE_JOBS += [(name, tasks) for name in ("generated", "generated-start") for tasks in (16_384, 100_000)]

Figures = dict[tuple[Row, str], list[float]]


def build() -> dict[str, str]:
    command = ["cargo", "bench", "--no-run", "--bench", "load", "--bench", "floor", "--message-format", "json"]
    output = subprocess.run(command, cwd=HERE, stdout=subprocess.PIPE, text=True, check=True).stdout
    artifacts = (json.loads(line) for line in output.splitlines())
    return {artifact["target"]["name"]: artifact["executable"] for artifact in artifacts if artifact.get("executable")}


def results(*command: object) -> list[dict[str, Any]]:
    isolation = [HERE / "loopback-only"] if os.geteuid() == 0 else []
    run = subprocess.run([str(word) for word in (*isolation, *command)], capture_output=True, text=True, timeout=600)
    if run.returncode != 0:
        sys.exit(f"{command} failed:\n{run.stderr[-2000:]}")
    return [json.loads(line) for line in run.stdout.splitlines()]


def measure(*command: object) -> float:
    # A peer that never notices a kill gives null.
    return float(results(*command)[0]["value"] or math.inf)


def is_installed(peer: str, python: str) -> bool:
    try:
        return subprocess.run([python, "-c", f"import {MODULES[peer]}"], capture_output=True).returncode == 0
    except OSError:
        return False


def shown(values: list[float]) -> str:
    low, middle, high = (
        f"{value:,.{max(0, 2 - int(math.log10(value or 1)))}f}" if value < math.inf else "never"
        for value in (min(values), median(values), max(values))
    )
    return f"{middle} ({low}–{high})"


def slowness(figures: Figures, row: Row, contender: str) -> float:
    """The contender's time as a multiple of ours."""
    ratio = median(figures[row, contender]) / median(figures[row, "ours"])
    return 1 / ratio if row.unit == "MiB/s" else ratio


def verdict(ratio: float, goal: float, is_met: bool) -> str:
    return f"{ratio:.2f}×" + (f" (goal {goal:g}{'' if is_met else ', **missed**'})" if goal else "")


def print_tables(figures: Figures) -> None:
    print("| Workload | Ours | TCPStore | XLA | Floor |\n|---|---|---|---|---|")
    for row in ROWS:
        cells = (shown(figures[row, name]) if (row, name) in figures else "" for name in TITLES)
        print(f"| {row.title}, {row.unit} | {' | '.join(cells)} |")
    print("\n| Workload | Faster than TCPStore | Faster than XLA | Slower than the floor |\n|---|---|---|---|")
    for row in ROWS:
        verdicts = dict.fromkeys(("tcpstore", "xla", "floor"), "")
        for name, goal in (pair for pair in row.goals if (row, pair[0]) in figures):
            ratio = slowness(figures, row, name) ** (-1 if name == "floor" else 1)
            is_met = ratio <= goal if name == "floor" else ratio >= goal
            verdicts[name] = verdict(ratio, goal, is_met)
        print(f"| {row.title} | {' | '.join(verdicts.values())} |")


def compare_tls(load: str, tcpstore: str | None, runs: int) -> None:
    figures: Figures = defaultdict(list)
    for run in range(runs):
        print(f"run {run + 1} of {runs}", file=sys.stderr)
        for row in TLS_ROWS:
            figures[row, "ours"].append(measure(load, row.workload, row.tasks))
            figures[row, "tls"].append(measure(load, row.workload, row.tasks, "--tls"))
            if tcpstore and "tcpstore" in dict(row.goals):
                options = ["--peer", "tcpstore", "--workload", row.workload, "--tasks", row.tasks]
                figures[row, "tcpstore"].append(measure(tcpstore, HERE / "peers.py", *options))

    print("| Workload | Plain | TLS | Cost of TLS | Faster than TCPStore, with TLS |\n|---|---|---|---|---|")
    for row in TLS_ROWS:
        goals, cost = dict(row.goals), slowness(figures, row, "tls")
        cells = [shown(figures[row, "ours"]), shown(figures[row, "tls"]), f"{cost:.2f}×", ""]
        if "ours" in goals:
            cells[2] = verdict(cost, goals["ours"], cost <= goals["ours"])
        if (row, "tcpstore") in figures:
            lead = slowness(figures, row, "tcpstore") / cost
            cells[3] = verdict(lead, goals["tcpstore"], lead >= goals["tcpstore"])
        print(f"| {row.title}, {row.unit} | {' | '.join(cells)} |")


def measure_large_jobs(load: str, runs: int) -> None:
    figures: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in range(runs):
        print(f"run {run + 1} of {runs}", file=sys.stderr)
        for job in LARGE_JOBS:
            for result in results(load, *job):
                kind, column = result["workload"].split(": ")
                figures[f"{column}, {result['unit']}"][kind, result["tasks"]].append(result["value"])
    print(f"| Tasks | {' | '.join(figures)} |\n|{'---|' * (len(figures) + 1)}")
    for job in figures["join, ms"]:
        cells = (shown(column[job]) if job in column else "" for column in figures.values())
        print(f"| {job[1]:,}, {job[0]} | {' | '.join(cells)} |")


def chart(figures: Figures) -> str:
    colours = {"ours": "#0969da", "tcpstore": "#e08a00", "xla": "#8250df", "floor": "#8c959f"}
    shapes, y = (
        ['<text x="10" y="20" font-weight="bold">Cost as a multiple of ours (log scale; shorter is better)</text>'],
        34,
    )
    for row in ROWS:
        shapes.append(f'<text x="10" y="{y + 11}">{row.title}</text>')
        for name in (name for name in TITLES if (row, name) in figures):
            ratio = min(slowness(figures, row, name), 100)
            width = max(1, round(40 * math.log2(32 * ratio)))
            shapes.append(f'<rect x="160" y="{y}" width="{width}" height="13" fill="{colours[name]}"/>')
            shapes.append(f'<text x="{166 + width}" y="{y + 11}">{TITLES[name]} {ratio:.2f}×</text>')
            y += 16
        y += 10
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{y}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for peer in MODULES:
        parser.add_argument(f"--{peer}", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--relays", action="store_true")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    programs, pythons = build(), {peer: getattr(args, peer) for peer in MODULES}
    if args.relays:
        measure_large_jobs(programs["load"], args.runs)
        return
    for peer in MODULES:
        if not is_installed(peer, pythons[peer]):
            print(f"Skipping {TITLES[peer]}: {pythons.pop(peer)} cannot import {MODULES[peer]}.")
    if args.tls:
        compare_tls(programs["load"], pythons.get("tcpstore"), args.runs)
        return

    figures: Figures = defaultdict(list)
    growth: dict[tuple[str, int], list[float]] = defaultdict(list)
    for run in range(args.runs):
        print(f"run {run + 1} of {args.runs}", file=sys.stderr)
        for row in ROWS:
            figures[row, "ours"].append(measure(programs["load"], row.workload, row.tasks))
            if row.floor_workload:
                figures[row, "floor"].append(measure(programs["floor"], row.floor_workload, row.tasks))
            for peer in (name for name, _ in row.goals if name in pythons):
                options = ["--peer", peer, "--workload", row.peer_workload or row.workload, "--tasks", row.tasks]
                options += ["--heartbeat", 10] if row.workload == "crash" else []
                figures[row, peer].append(measure(pythons[peer], HERE / "peers.py", *options))
        for workload, *sizes in GROWTH:
            for size in sizes:
                growth[workload, size].append(measure(programs["load"], workload, size))

    print_tables(figures)
    print("\n| Workload | Small | Ten times larger | Growth |\n|---|---|---|---|")
    for workload, small, large in GROWTH:
        before, after = growth[workload, small], growth[workload, large]
        unit = "keys, µs" if workload == "get" else "tasks, ms"
        ratio = median(after) / median(before)
        print(f"| {workload}, from {small:,} {unit} | {shown(before)} | {shown(after)} | {ratio:.1f}× |")
    if args.chart:
        args.chart.write_text(chart(figures))


if __name__ == "__main__":
    main()
