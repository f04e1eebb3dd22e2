"""Checks the status page in headless Chromium, against real coordinators, and /metrics with promtool.

It needs Playwright, and takes unittest's arguments. If SCREENSHOTS names a directory, it leaves pictures there.
"""

import hmac
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
COORDINATOR = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/coordinator"
TASKS = [sys.executable, str(Path(__file__).with_name("status_tasks.py"))]
TRAIN = COORDINATOR.parent / "examples/train"
TOKEN = "secret"
# The pages' password, as PROTOCOL.md derives a proof.
VIEWER_KEY = hmac.new(TOKEN.encode(), b"\x03", "sha256").hexdigest()
HOSTILE = '<img src=x onerror="document.body.remove()">\'\x1b[2J'
LONG_HOST = "gke-training-cluster-a3-highgpu-8g-pool-" + "0123456789abcdef" * 5 + ".internal"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
PATIENCE = 90
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def eventually(find: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.1)
    return found


def tearDownModule() -> None:
    """No thread may outlive the tests. Before Python 3.12, one waits for Playwright's driver to exit."""
    eventually(lambda: threading.active_count() == 1)


class Job:
    """A `coordinator serve` or `coordinator run` with a status page."""

    def __init__(
        self, case: unittest.TestCase, options: str, *program: str, http: str = "", token: str = TOKEN
    ) -> None:
        self.case = case
        self.directory = Path(case.enterContext(tempfile.TemporaryDirectory()))
        log = self.directory / "log"
        (self.directory / "token").write_text(token)
        self.env = {"PATH": os.environ["PATH"], "COORDINATOR_TOKEN_FILE": str(self.directory / "token")}
        options += " --token-file token"
        command = [COORDINATOR, *options.split(), "--bind", "127.0.0.1:0", "--http", http or "127.0.0.1:0"]
        with log.open("w") as output:
            self.process = self.start(command + (["--", *program] if program else []), stdout=output, stderr=output)
        self.http = eventually(lambda: re.search(r"page is at http://(\S+)/", log.read_text()))[1]
        self.env["COORDINATOR_ADDRESS"] = re.search(r"listening on (\S+)", log.read_text())[1]

    def start(self, command: list[Any], **streams: Any) -> subprocess.Popen[str]:
        process = subprocess.Popen(command, env=self.env, cwd=self.directory, text=True, **streams)
        self.case.addCleanup(process.wait)
        self.case.addCleanup(process.kill)
        return process

    def add_tasks(self, tasks: list[tuple[int | str, str, str, str]]) -> subprocess.Popen[str]:
        process = self.start([*TASKS, "stand"], stdin=subprocess.PIPE)
        with process.stdin:
            json.dump(tasks, process.stdin)
        return process

    def add_host(self, name: str, *options: str) -> subprocess.Popen[str]:
        """It has two tasks, which train until they are told to stop."""
        run = [COORDINATOR, "run", "--join", self.env["COORDINATOR_ADDRESS"], "-n", "2", *options]
        command = ["env", f"COORDINATOR_HOST={name}", *run, "--", TRAIN, ".", "100000", "50"]
        return self.start(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def command(self, *words: str) -> str:
        return subprocess.check_output([COORDINATOR, *words], env=self.env, text=True, timeout=PATIENCE)

    def status(self) -> Any:
        return json.loads(self.command("status", "--json"))

    def metrics(self) -> str:
        request = urllib.request.Request(
            f"http://{self.http}/metrics", headers={"Authorization": f"Bearer {VIEWER_KEY}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as reply:
            return reply.read().decode()


class PageTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        playwright = cls.enterClassContext(sync_playwright())
        cls.browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        cls.addClassCleanup(cls.browser.close)
        expect.set_options(timeout=1000 * PATIENCE)

    def open(self, job: Job, viewport: dict[str, int] = DESKTOP) -> Page:
        context = self.browser.new_context(viewport=viewport)
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        self.addCleanup(lambda: self.assertEqual((errors, [url for url in requests if job.http not in url]), ([], [])))
        self.addCleanup(context.close)
        page.goto(f"http://viewer:{VIEWER_KEY}@{job.http}/")
        expect(page.locator("#store")).to_contain_text("keys")
        return page

    def await_refreshes(self, page: Page, count: int) -> None:
        """One more is awaited, so that the last has been drawn."""
        for _ in range(count + 1):
            page.wait_for_event("requestfinished")

    def photograph(self, page: Page, name: str) -> None:
        if directory := os.environ.get("SCREENSHOTS"):
            for scheme, suffix in [("dark", "-dark"), ("light", "")]:
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=f"{directory}/{name}{suffix}.png", full_page=True)

    def assert_fits(self, page: Page) -> None:
        self.assertLessEqual(page.evaluate("document.documentElement.scrollWidth"), page.viewport_size["width"])

    def stuck_job(self, host: str = "n") -> Job:
        """The four tasks of one host hang, and the rest wait for them."""
        job = Job(self, "serve --tasks 16")
        job.add_tasks(
            [(rank, f"{host}{rank // 4}", "idle" if rank // 4 == 1 else "barrier", "save") for rank in range(16)]
        )
        eventually(lambda: job.status()["parked_calls"] == 12 and job.status()["phase"] == "running")
        return job

    def test_a_large_stuck_job_shows_the_odd_ones_and_keeps_text_as_text(self) -> None:
        job = Job(self, "serve --tasks 1024 --heartbeat-timeout 60s")
        odd = {7: ("idle", ""), 9: ("barrier", "save-6"), 11: ("barrier", HOSTILE), 13: ("get", HOSTILE)}
        job.add_tasks(
            [(rank, HOSTILE if rank == 13 else "n", *odd.get(rank, ("barrier", "save-5"))) for rank in range(1024)]
        )
        eventually(lambda: '"running"} 1\ncoordinator_tasks{condition="waiting"} 1023\n' in job.metrics())
        subprocess.run(["promtool", "check", "metrics"], input=job.metrics(), text=True, check=True)
        self.assertIn("onerror", job.metrics())
        page = self.open(job)
        expect(page.locator("h1")).to_contain_text("1024 of 1024 tasks connected")
        rows = ["own code.*worker:7 .host", "save-6.*worker:9 .host", r"<img src=x onerror.*\\u\{1b\}", "key", "1,020"]
        expect(page.locator("#groups li")).to_contain_text([re.compile(row) for row in rows])
        expect(page.locator("#waits")).to_contain_text('worker:13 is waiting for the key "<img')
        expect(page.locator("#grid button")).to_have_count(1024)
        page.get_by_role("searchbox").fill("worker:13 ")
        expect(page.locator("#details")).to_contain_text("host <img")
        self.photograph(page, "large")
        job.command("abort", HOSTILE)
        expect(page.locator("#failure")).to_contain_text("<img src=x")
        expect(page.locator("#timeline")).to_contain_text("<img src=x")
        self.assertEqual(page.locator("img").count(), 0)
        self.assertNotIn("\x1b", page.content())

    def test_a_job_that_was_killed_twice_and_has_a_slow_task_shows_all_three(self) -> None:
        job = Job(self, "run -n 8 --max-restarts 2", *TASKS, "step")
        page = self.open(job)
        for generation, victim in [(1, 5), (2, 6)]:
            some_seconds = re.compile(rf"Generation {generation} has run for [\d.]+s")
            expect(page.locator("#timeline")).to_contain_text(some_seconds)
            os.kill(job.status()["tasks"][victim]["pid"], signal.SIGKILL)
        rows = ["Generation 3 has run", "Generation 2 failed.*worker:6", "Generation 1 failed.*worker:5"]
        expect(page.locator("#timeline li")).to_contain_text([re.compile(row) for row in rows])
        expect(page.locator("#stragglers li").first).to_contain_text("worker:2")
        expect(page.locator("#groups h2")).to_have_text("Tasks")
        expect(page).to_have_title("running · generation 3 · coordinator")
        expect(page.locator("#timeline")).to_contain_text(re.compile(r"Generation 3 has run for [\d.]+s"))
        self.photograph(page, "status")
        page.set_viewport_size(PHONE)
        self.assert_fits(page)
        self.photograph(page, "status-phone")
        expect(page.locator("#timeline li").first).to_contain_text(re.compile(r"\w{3} \d+, \d\d:\d\d:\d\d [A-Z]+"))
        expect(page.locator("#account li")).to_contain_text(
            [re.compile(f"failure.*worker:{n}.* to start") for n in (6, 5)]
        )
        expect(page.locator("#account .bar .failed")).to_have_count(2)
        text = job.command("status")
        self.assertIn("lost time: 2 restarts cost", text)
        for fact in [r"generation 1\b.*worker:5", r"generation 2\b.*worker:6", r"worker:2\b.* kept .*waiting"]:
            self.assertRegex(text, fact)
        status = job.status()
        failures = [(entry["generation"], entry["task"]) for entry in status["history"] if entry["kind"] == "failed"]
        self.assertEqual(failures, [(1, "worker:5"), (2, "worker:6")])
        self.assertEqual([straggler["task"] for straggler in status["stragglers"]], ["worker:2"])
        metrics = job.metrics()
        subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
        self.assertIn("coordinator_restarts_total 2\n", metrics)
        self.assertEqual(sum(map(int, re.findall(r"^coordinator_failures_total\S+ (\d+)", metrics, re.MULTILINE))), 2)
        self.assertRegex(metrics, r"coordinator_worst_lateness_ratio 0\.[1-9]")
        self.assertRegex(metrics, r"coordinator_round_seconds_count [1-9]")

    def test_a_healthy_job_with_short_sections_singles_out_nobody(self) -> None:
        job = Job(self, "run -n 4", str(TRAIN), ".", "100000", "20")
        page = self.open(job)
        expect(page.locator("#groups h2")).to_have_text("Tasks, of which none stands out")
        page.get_by_role("searchbox").fill("worker")
        # This spans several heartbeats, between which a section must not seem to age.
        for _ in range(6):
            self.await_refreshes(page, 0)
            self.assertRegex(page.locator("#groups ul").inner_text(), r"^4\s+.+\s+worker:0-3 .*$")
            self.assertNotRegex(page.locator("main").inner_text(), r'section "gradient" for [\d.]+s')

    def test_every_root_cause_of_a_long_night_can_be_reached(self) -> None:
        job = self.stuck_job()
        job.command("abort", "cause")
        status = job.status()
        status["history"] = [
            {**entry, "generation": generation, "message": f"cause {generation}."}
            for generation in range(1, 257)
            for entry in status["history"]
        ]
        page = self.open(job, PHONE)
        page.route("**/page/next", lambda route: route.fulfill(json={"status": status, "end": None}))
        causes = page.locator("#timeline .cause")
        expect(causes).to_have_count(256)
        self.assertLess(page.locator("#timeline").bounding_box()["height"], PHONE["height"])
        self.assertTrue(page.locator("#timeline .bar").evaluate("bar => bar.scrollWidth <= bar.clientWidth"))
        causes.last.scroll_into_view_if_needed()
        self.await_refreshes(page, 1)
        expect(causes.last).to_have_text("cause 1.")
        expect(causes.last).to_be_in_viewport()
        self.photograph(page, "night")

    def test_a_selection_and_the_grid_stay_put(self) -> None:
        job = self.stuck_job()
        page = self.open(job)
        expect(page).to_have_title("waiting · generation 1 · coordinator")
        place = page.locator("#grid").bounding_box()
        page.locator("#waits li").select_text()
        selected = page.evaluate("getSelection().toString()")
        self.assertIn("waiting for worker:4-7", selected)
        job.start([COORDINATOR, "get", "later", "--timeout", "10m"])
        eventually(lambda: any(wait["seconds"] > 2 for wait in job.status()["store_waits"]))
        self.await_refreshes(page, 2)
        self.assertEqual(page.evaluate("getSelection().toString()"), selected)
        expect(page.locator("#waits")).to_have_class("paused")
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator("#waits")).to_contain_text('1 store client is waiting for the key "later"')
        self.assertEqual(page.locator("#grid").bounding_box(), place)

        job.command("abort", "copy me")
        expect(page).to_have_title("failed · generation 1 · coordinator")
        page.locator("#failure").select_text()
        self.await_refreshes(page, 2)
        self.assertIn("copy me", page.evaluate("getSelection().toString()"))

    def test_the_keyboard_reaches_hosts_and_pids(self) -> None:
        job = self.stuck_job()
        pid = job.status()["tasks"][5]["pid"]
        page = self.open(job)
        for key in ["Tab", *["ArrowRight"] * 5]:
            page.keyboard.press(key)
        self.await_refreshes(page, 2)
        name = f"worker:5 (host n1, pid {pid}): running, missing from the oldest wait"
        expect(page.get_by_role("button", name=name)).to_be_focused()
        expect(page.locator("#details")).to_contain_text(f"host n1, pid {pid}")
        page.keyboard.press("Tab")
        page.keyboard.type(" N3")
        expect(page.locator("#details li")).to_contain_text([f"worker:{rank}" for rank in range(12, 16)])

    def test_a_phone_names_the_host_that_hangs_however_long_its_name(self) -> None:
        page = self.open(self.stuck_job(LONG_HOST), PHONE)
        expect(page.locator("#groups li").first).to_contain_text(f"worker:4-7 (all on host {LONG_HOST}1)")
        page.get_by_role("button", name="worker:6 ").click()
        expect(page.locator("#details")).to_contain_text(f"host {LONG_HOST}1, pid")
        self.assert_fits(page)
        self.photograph(page, "phone")

    def test_ten_thousand_tasks_in_labelled_jobs_stay_readable(self) -> None:
        # A default Linux has too few memory mappings for so many, so a real status is lengthened.
        job = Job(self, "serve --job ps=16 --job worker=80")
        job.add_tasks([(rank, LONG_HOST, "idle", "") for rank in range(80)])
        eventually(lambda: job.status()["parked_calls"] == 80)
        status = job.status()
        status["tasks"] += [{**status["tasks"][-1], "task": f"worker:{index}"} for index in range(80, 9984)]
        status["tasks"][16 + 5000]["condition"] = "failed"
        for viewport in [DESKTOP, PHONE]:
            page = self.open(job, viewport)
            page.route("**/page/next", lambda route: route.fulfill(json={"status": status, "end": None}))
            expect(page.locator("#grid h3")).to_contain_text(["ps 16 tasks", "worker 9,984 tasks"])
            self.assertLess(page.locator("#grid").bounding_box()["height"], 500)
            page.locator("#grid .failed").click()
            expect(page.locator("#details li").first).to_contain_text("worker:5000")
            page.get_by_role("searchbox").fill("worker:9042")
            expect(page.locator("#details li")).to_contain_text([LONG_HOST])
            self.assert_fits(page)
            self.photograph(page, f"many-{viewport['width']}")
            page.close()

    def test_a_lost_recoverable_task_and_a_preemption_are_in_plain_sight(self) -> None:
        job = Job(self, "serve --tasks 2 --recoverable worker")
        _, victim = (job.add_tasks([(rank, f"n{rank}", "idle", "")]) for rank in range(2))
        page = self.open(job)
        expect(page.locator("#badge")).to_have_text("running")
        job.command("preempt")
        expect(page.locator("#preemption")).to_contain_text("the program may ignore it")
        expect(page).to_have_title(re.compile("^preemption notice"))
        victim.kill()
        error = eventually(lambda: job.status()["tasks"][1]["error"])
        expect(page.locator("#errors")).to_contain_text(error["message"])
        expect(page.locator("#timeline")).to_contain_text("It lost 1 task")
        expect(page).to_have_title(re.compile("^tasks in trouble"))
        self.photograph(page, "lost")

    def test_a_store_has_no_tasks_to_show(self) -> None:
        job = Job(self, "serve --store-only")
        job.start([COORDINATOR, "get", "later", "--timeout", "10m"])
        page = self.open(job)
        expect(page.locator("#waits")).to_contain_text('waiting for the key "later"')
        expect(page.locator("#badge")).to_have_text("serving")
        expect(page.locator("#map")).to_be_hidden()
        expect(page.locator("#stragglers")).to_be_hidden()
        expect(page.locator("#hosts")).to_be_hidden()
        self.assertNotIn("coordinator_hosts", job.metrics())

    def assert_hosts(self, page: Page, *rows: str) -> None:
        expect(page.locator("#hosts li")).to_have_text([re.compile(row) for row in rows])

    def test_an_open_page_follows_hosts_that_come_and_go(self) -> None:
        job = Job(self, "serve --nodes 2:3 --settle 200ms --max-restarts 5")
        page = self.open(job)
        expect(page.locator("#badge")).to_have_text("waiting for hosts")
        expect(page.locator("#hosts")).to_contain_text(re.compile("takes 2 to 3.*None has come", re.DOTALL))
        job.add_host("a")
        job.add_host(HOSTILE, "--check", "echo '<img src=x> is hot'; false")
        self.assert_hosts(page, "1unfit<img.*failed its check.*<img src=x> is hot", "1waitinga")
        expect(page.locator("#waits")).to_contain_text("it needs 2, and has 1 (a)")
        expect(page).to_have_title("waiting for hosts · coordinator")
        self.photograph(page, "hosts-before")

        second = job.add_host("b")
        expect(page.locator("#grid button")).to_have_count(4)
        job.add_host("c")
        expect(page.locator("#grid button")).to_have_count(6)
        job.add_host("d")
        self.assert_hosts(page, "1unfit", "1spared", r"3activea \(ranks 0-1\), b \(ranks 2-3\), c \(ranks 4-5\)")
        metrics = job.metrics()
        subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
        counts = dict(re.findall(r'^coordinator_hosts\{state="(\w+)"\} (\d+)', metrics, re.MULTILINE))
        absent = dict.fromkeys(["lost", "set_aside", "draining", "waiting", "left"], "0")
        self.assertEqual(counts, {"unfit": "1", "spare": "1", "active": "3", **absent})

        page.get_by_role("button", name="worker:5 ").click()
        second.kill()
        self.assert_hosts(page, r"1lostb \(the cause of 1 restart\)", "1unfit", r"3activea.*d \(ranks 2-3\), c")
        expect(page.locator("#badge")).to_have_text("running")
        expect(page.locator("#details")).to_contain_text(re.compile("worker:5.*host c"))
        self.photograph(page, "hosts")

        job.command("drain", "c")
        expect(page.locator("#grid button")).to_have_count(4)
        # The chosen task has gone, and the keyboard must still reach the grid.
        expect(page.locator("#details li")).to_have_count(0)
        expect(page.locator('#grid [tabindex="0"]')).to_have_count(1)
        job.command("drain", "d")
        self.assert_hosts(page, "1lost", "1unfit", "1waitinga", "2leftc, d")
        expect(page.locator("#badge")).to_have_text("waiting for hosts")
        expect(page.locator("h1")).to_have_text(re.compile(r"forming: generation \d has ended"))
        expect(page.locator("#preemption")).to_be_hidden()
        expect(page.locator("#hosts li").last).to_contain_text(re.compile("each was drained, the latest since"))
        expect(page.locator("#timeline li").first).to_contain_text(re.compile("ended after.*host d could be drained"))
        expect(page.locator("#account li").first).to_contain_text(re.compile("drain.*for hosts"))
        self.photograph(page, "hosts-short")
        self.assertEqual(page.locator("img").count(), 0)
        self.assertNotIn("\x1b", page.content())

    def test_a_thousand_hosts_stay_readable(self) -> None:
        # A real status is lengthened, since so many would take three thousand processes.
        job = Job(self, "serve --nodes 1")
        job.add_host("a")
        eventually(lambda: job.status()["phase"] == "running")
        status = job.status()
        real = status["hosts"][0]
        hosts = [{**real, "host": f"n{n:03}", "ranks": {"start": 8 * n, "end": 8 * n + 8}} for n in range(1000)]
        hosts[700]["failures"] = 1
        hosts[5] |= {"host": LONG_HOST, "state": "draining", "summary": "is to leave when the tasks next stop"}
        for n, state in enumerate(["unfit"] * 100 + ["lost", "set_aside"] + ["spare"] * 20, 878):
            hosts[n] |= {"state": state, "ranks": {"start": 0, "end": 0}, "summary": f"has the reason {n}"}
        status["hosts"] = hosts
        for viewport in [DESKTOP, PHONE]:
            page = self.open(job, viewport)
            page.route("**/page/next", lambda route: route.fulfill(json={"status": status, "end": None}))
            rows = ["1lost", "100unfit.*and 97 more", "1set aside", "1draining", "20spare", "877activen700.*873 more"]
            self.assert_hosts(page, *rows)
            self.assertLess(page.locator("#hosts").bounding_box()["height"], 1200)
            self.assert_fits(page)
            self.photograph(page, f"hosts-{viewport['width']}")
            for sought, row in [(" N950", "n950has the reason 950"), ("4001", r"n500 \(ranks 4000-4007\)")]:
                page.get_by_role("searchbox", name="Find a host").fill(sought)
                self.assert_hosts(page, row)
            page.close()

    def test_a_silent_coordinator_shows_the_age_of_the_status(self) -> None:
        job = self.stuck_job()
        page = self.open(job)
        job.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#contact")).to_contain_text(re.compile(r"does not answer.* is \d+s old"))
        expect(page).to_have_title(re.compile("^no answer"))
        self.photograph(page, "silent")
        job.process.send_signal(signal.SIGCONT)
        eventually(lambda: page.locator("#contact").is_hidden() or job.process.poll() is not None)
        self.assertIsNone(job.process.poll(), (job.directory / "log").read_text())

    def test_a_killed_run_shows_the_age_and_its_successor_refuses_the_password(self) -> None:
        # No connection takes its own port from this address, so the port stays free for the successor.
        job = Job(self, "run -n 2", *TASKS, "step", http="127.0.0.2:0")
        page = self.open(job)
        expect(page.locator("#badge")).to_have_text("running")
        job.process.kill()
        job.process.wait()
        expect(page.locator("#badge")).to_have_text("no answer")
        expect(page.locator("#age")).to_contain_text(re.compile(r"is \d+s old"))
        expect(page.locator("#age")).not_to_have_text(page.locator("#age").inner_text())
        Job(self, "serve --tasks 1", http=job.http, token="another")
        expect(page.locator("#contact")).to_contain_text("refuses this password")
        expect(page).to_have_title(re.compile("^password refused"))

    def assert_ends(self, job: Job, page: Page, how: str, cause: str = "") -> None:
        self.assertEqual(job.process.wait(PATIENCE), int(how == "failed"))
        # The end stays in view when later requests fail.
        for _ in range(2):
            page.wait_for_event("requestfailed")
        expect(page.locator("h1")).to_have_text(f"The job has {how}")
        expect(page).to_have_title(re.compile(f"^{how}"))
        expect(page.locator("#failure")).to_contain_text(cause)
        expect(page.locator("#contact")).to_be_hidden()

    def test_a_run_with_no_agents_shows_its_processes_and_its_end(self) -> None:
        for status, how, cause in [(0, "finished", ""), (3, "failed", "exited with code 3")]:
            job = Job(self, "run -n 2", "sh", "-c", f"until [ -e go ]; do sleep 0.02; done; exit {status}")
            page = self.open(job)
            expect(page.locator("#groups")).to_contain_text(re.compile(r"started but not joined.*worker:1 \(pid \d+\)"))
            (job.directory / "go").touch()
            self.assert_ends(job, page, how, cause)
            self.photograph(page, how)

    def test_a_run_of_agents_shows_its_success(self) -> None:
        job = Job(self, "run -n 2", "sh", "-c", 'until [ -e go ]; do sleep 0.02; done; exec "$0" . 5 1', str(TRAIN))
        page = self.open(job)
        (job.directory / "go").touch()
        self.assert_ends(job, page, "finished")
        expect(page.locator("#timeline")).to_contain_text("Generation 1 finished")

    def test_ctrl_c_shows_as_the_end(self) -> None:
        job = Job(self, "run -n 2", *TASKS, "step")
        page = self.open(job)
        expect(page.locator("#badge")).to_have_text("running")
        job.process.send_signal(signal.SIGINT)
        self.assert_ends(job, page, "failed", "was interrupted")

    def test_a_preempted_job_is_not_called_finished(self) -> None:
        job = Job(self, "run -n 2", str(TRAIN), ".", "100000", "20")
        page = self.open(job)
        expect(page.locator("#badge")).to_have_text("running")
        job.process.terminate()
        expect(page.locator("h1")).to_have_text("The job was preempted, and is unfinished")

    def test_an_outage_and_a_takeover_are_told(self) -> None:
        state = self.enterContext(tempfile.TemporaryDirectory())
        job = Job(self, f"serve --tasks 1 --state-dir {state}", http="127.0.0.2:0")
        job.add_tasks([(0, "n", "idle", "")])
        page = self.open(job)
        expect(page.locator("#badge")).to_have_text("running")
        expect(page.locator("#holder")).to_contain_text("No standby waits")
        options = f"--tasks 1 --state-dir {state} --standby --http {job.http} --bind {job.env['COORDINATOR_ADDRESS']}"
        standby = job.start(["env", "COORDINATOR_HOST=b", COORDINATOR, "serve", *options.split()])
        expect(page.locator("#holder")).to_contain_text("A standby waits")
        standby.send_signal(signal.SIGSTOP)
        job.process.terminate()
        expect(page.locator("h1")).to_contain_text("the job waits for the next")
        expect(page.locator("#timeline")).to_contain_text("Generation 1 has run")
        job.process.wait(PATIENCE)
        time.sleep(3)
        standby.send_signal(signal.SIGCONT)
        expect(page.locator("#holder")).to_contain_text(
            re.compile(r"on host b since .* took over from host .* No standby")
        )
        expect(page.locator("#account li")).to_contain_text([re.compile("outage.*with no coordinator")])
        self.assertGreaterEqual(job.status()["lost_seconds"], 3)

    def test_a_root_cause_stays_selected_through_a_restart_and_the_next_choice_ends_a_copy(self) -> None:
        job = self.stuck_job()
        page = self.open(job)
        page.get_by_role("button", name="worker:1 (").click()
        page.locator("#details li").select_text()
        page.get_by_role("button", name="worker:9 ").click()
        expect(page.locator("#details")).to_contain_text("host n2")
        running = job.status()
        job.command("abort", "copy\tme")
        expect(page.locator("#failure")).to_contain_text("copy me")
        page.locator("#failure").select_text()
        page.route("**/page/next", lambda route: route.fulfill(json={"status": running, "end": None}))
        expect(page.locator("h1")).to_contain_text("running")
        self.assertIn("copy me", page.evaluate("getSelection().toString()"))

    def test_searches_arrows_and_losses_miss_nothing(self) -> None:
        job = Job(self, "serve --job evaluator_of_long_name=2 --job ps=2 --job worker=12 --recoverable worker")
        tasks = [*range(12), "ps:0", "ps:1", "evaluator_of_long_name:0", "evaluator_of_long_name:1"]
        job.add_tasks([(task, "n", "barrier" if task == 1 else "idle", "save") for task in tasks])
        eventually(lambda: job.status()["phase"] == "running" and job.status()["parked_calls"] == 1)
        page = self.open(job)
        page.keyboard.press("Tab")
        lines = "cell => { const it = new Range(); it.selectNode(cell.lastChild); return it.getClientRects().length }"
        self.assertEqual(page.locator("#details li > div").first.evaluate(lines), 1)
        page.keyboard.press("ArrowDown")
        expect(page.get_by_role("button", name="ps:0 ")).to_be_focused()
        for sought in ["worker:1", "waiting"]:
            page.get_by_role("searchbox").fill(sought)
            expect(page.locator("#details li")).to_contain_text(["worker:1"])
            expect(page.locator("#details li")).to_have_count(1)
        for task in ["worker:7", "worker:8"]:
            job.command("evict", task, "gone")
        expect(page.locator("#timeline li")).to_contain_text([re.compile("lost 2 tasks.*worker:8.*worker:7")])

    def test_a_server_that_is_stopped_says_so(self) -> None:
        job = self.stuck_job()
        page = self.open(job)
        job.process.terminate()
        expect(page.locator("h1")).to_have_text("The coordinator was stopped")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    unittest.main()
