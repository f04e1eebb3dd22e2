"""`run --warm`: a warm start is as a cold one, and each guard starts cold."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

COORDINATOR = str(Path(sys.executable).with_name("coordinator"))
LIBRARY = """
import os
setting = os.environ.get("SETTING")
os.environ.setdefault("CACHE", "made by the import")
everything = os.environ.copy(), dict(os.environ)
"""
SCRIPT = """
import sys
preloaded = sorted({"library", "lazy"} & sys.modules.keys())
import os
count = os.environ["COORDINATOR_RESTART_COUNT"]
with open("ran", "a") as file:
    file.write(count)
os.environ["SETTING"] = SETTING
import json, random, time, library, coordination_service
agent = coordination_service.Agent.connect_from_env()
import lazy
changing = ("COORDINATOR_RESTART_COUNT", "COORDINATOR_PROCESS")
facts = {
    "argv": [sys.argv, sys.orig_argv], "path": sys.path, "file": __file__, "name": __name__, "setting": library.setting,
    "variables": {name: value for name, value in os.environ.items() if name not in changing},
    "hidden": sys.modules["sitecustomize"].__file__, "oom": open("/proc/self/oom_score_adj").read(),
}
with open("draft", "w") as file:
    json.dump({"facts": facts, "preloaded": preloaded, "pid": os.getpid(), "random": random.random()}, file)
os.rename("draft", f"start-{count}")
time.sleep(120)
"""


def eventually(find: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)
    return found


def children(pid: int) -> set[int]:
    return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


class Job:
    def __init__(self, directory: Path) -> None:
        self.directory, self.runs, self.wrapper = directory, [], []
        base = directory / "base"
        self.packages = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": base}))
        self.packages.mkdir(parents=True)
        for name, text in [("library", LIBRARY), ("lazy", ""), ("sitecustomize", "")]:
            (self.packages / f"{name}.py").write_text(text)
        self.write_script('"as the script says"')
        self.env = {"PATH": os.environ["PATH"], "PYTHONUSERBASE": str(base), "PYTHONPATH": str(self.packages)}
        self.env |= {"COORDINATOR_TOKEN": "secret", "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": str(directory)}

    def write_script(self, setting: str) -> None:
        (self.directory / "train.py").write_text(SCRIPT.replace("= SETTING", f"= {setting}"))

    def start(self, options: str = "--address-file address", program: str = "train.py", host: str = "a") -> None:
        command = [
            *self.wrapper,
            COORDINATOR,
            "run",
            "--warm",
            "-n",
            "1",
            "--max-restarts",
            "5",
            *options.split(),
            "--",
        ]
        with (self.directory / "log").open("a") as log:
            variables = self.env | {"COORDINATOR_HOST": host}
            command += [sys.executable, *program.split(), "an argument"]
            self.runs.append(subprocess.Popen(command, cwd=self.directory, env=variables, stdout=log, stderr=log))

    def facts(self, count: int) -> Any:
        path = self.directory / f"start-{count}"
        eventually(path.exists)
        return json.loads(path.read_text())

    def await_warm(self, *hosts: str) -> None:
        command = [COORDINATOR, "status", "--json", "--address-file", str(self.directory / "address")]
        eventually(lambda: json.loads(subprocess.check_output(command, env=self.env))["warm_hosts"] == list(hosts))

    def restart(self, count: int = 0, change: Callable[[], object] = lambda: None) -> Any:
        pid = self.facts(count)["pid"]
        self.await_warm("a")
        change()
        os.kill(pid, signal.SIGKILL)
        return self.facts(count + 1)

    def standby(self) -> int:
        others = children(self.runs[0].pid) - {self.facts(0)["pid"]}
        return next(pid for pid in others if b"train" in Path(f"/proc/{pid}/cmdline").read_bytes())

    def assert_cold(self, facts: Any, why: str) -> None:
        assert facts["preloaded"] == []
        eventually(lambda: why in (self.directory / "log").read_text())


@pytest.fixture
def job(tmp_path: Path) -> Iterator[Job]:
    job = Job(tmp_path)
    yield job
    for run in job.runs:
        run.kill()
        run.wait()
    if job.runs:
        print((tmp_path / "log").read_text())


@pytest.mark.parametrize("program", ["train.py", "-u -m train"])
def test_a_warm_start_is_as_a_cold_one(job: Job, program: str) -> None:
    job.start(program=program)
    cold, warm = job.facts(0), job.restart()
    assert (cold["preloaded"], warm["preloaded"]) == ([], ["lazy", "library"])
    assert warm["facts"] == cold["facts"] and warm["random"] != cold["random"]
    assert cold["facts"]["setting"] == "as the script says"
    assert cold["facts"]["variables"]["PYTHONPATH"] == str(job.packages)
    assert cold["facts"]["hidden"] == str(job.packages / "sitecustomize.py")
    assert (job.directory / "ran").read_text() == "01"


def test_a_changed_package_starts_cold(job: Job) -> None:
    job.start()
    job.assert_cold(
        job.restart(change=lambda: (job.packages / "lazy.py").write_text("new = 1")), "lazy.py' has changed"
    )


def test_a_changed_script_starts_cold(job: Job) -> None:
    job.start()
    facts = job.restart(change=lambda: job.write_script('"new"'))
    job.assert_cold(facts, "train.py' has changed")
    assert facts["facts"]["setting"] == "new"


def test_a_shadowed_module_starts_cold(job: Job) -> None:
    job.start()
    job.assert_cold(job.restart(change=(job.directory / "lazy.py").touch), "lazy.py' shadows a module")


def test_a_variable_that_an_import_has_read_starts_cold_when_it_changes(job: Job) -> None:
    (job.packages / "lazy.py").write_text("import os; os.getenv('COORDINATOR_RESTART_COUNT')")
    job.start()
    job.assert_cold(job.restart(), "an import has read COORDINATOR_RESTART_COUNT")


def test_a_script_that_sets_another_value_starts_cold(job: Job) -> None:
    job.write_script("count")
    job.start()
    facts = job.restart()
    job.assert_cold(facts, "the script gives SETTING another value")
    assert facts["facts"]["setting"] == "1"


@pytest.mark.parametrize(("restart", "setting"), [("0", None), ("1", "set")])
def test_a_script_that_sets_a_variable_only_in_some_starts_starts_cold(job: Job, restart: str, setting: Any) -> None:
    setter = f'os.chdir("base")\nif count == "{restart}": os.environ["SETTING"] = "set"\nimport library\nos.chdir("..")'
    (job.directory / "train.py").write_text(SCRIPT.replace('os.environ["SETTING"] = SETTING', setter))
    job.start()
    facts = job.restart()
    job.assert_cold(facts, "the script gives SETTING another value")
    assert facts["facts"]["setting"] == setting


@pytest.mark.parametrize(("lazy", "preloaded"), [("", ["lazy"]), ("import os; os.getenv('SETTING')", [])])
def test_a_variable_that_is_set_after_joining_costs_no_restart(job: Job, lazy: str, preloaded: list[str]) -> None:
    (job.packages / "lazy.py").write_text(lazy)
    late = SCRIPT.replace("= SETTING", '= "early"').replace("import lazy", 'os.environ["SETTING"] = count\nimport lazy')
    (job.directory / "train.py").write_text(late)
    job.start()
    assert job.restart()["preloaded"] == [*preloaded, "library"]


def test_a_standby_does_not_run_a_program_that_is_an_import(job: Job) -> None:
    before, after = (job.directory / "train.py").read_text().split("import lazy\n")
    (job.directory / "train.py").write_text(before + "import lazy")
    (job.packages / "lazy.py").write_text("from __main__ import *\nopen('ran', 'a').write('l')\n" + after)
    job.start()
    assert job.restart()["preloaded"] == ["library"]
    assert (job.directory / "ran").read_text() == "0l1l"


@pytest.mark.parametrize(("name", "why"), [("lazy", "shadows a module"), ("sitecustomize", "must run before")])
def test_the_users_file_on_the_path_starts_cold(job: Job, name: str, why: str) -> None:
    own = job.directory / "own" / f"{name}.py"
    own.parent.mkdir()
    job.env["PYTHONPATH"] = f"{own.parent}:{job.packages}"
    if name == "sitecustomize":
        own.touch()
    job.start()
    job.assert_cold(job.restart(change=own.touch), why)


@pytest.mark.parametrize(
    ("before", "why"),
    [
        ('if count == "1": sys.path.insert(0, "vendor")', "library.py' shadows a module"),
        ('sys.modules["colorsys"] = None', "replaces the module colorsys"),
        ('sys.stderr = open("own log", "w")', "redirects its output before an import that logs"),
    ],
)
def test_what_a_script_prepares_for_an_import_starts_cold(job: Job, before: str, why: str) -> None:
    imports = "import logging; handler = logging.StreamHandler()\ntry: import colorsys\nexcept ImportError: pass"
    (job.directory / "vendor").mkdir()
    for directory in (job.packages, job.directory / "vendor"):
        (directory / "library.py").write_text(LIBRARY + imports)
    (job.directory / "train.py").write_text(SCRIPT.replace('os.environ["SETTING"] = SETTING', before))
    job.start()
    job.assert_cold(job.restart(), why)


def test_an_imports_warning_filters_come_before_those_that_the_script_has_set_earlier(job: Job) -> None:
    (job.packages / "library.py").write_text(LIBRARY + "import warnings; warnings.filterwarnings('ignore', 'benign')")
    strict = 'import warnings; warnings.simplefilter("error", UserWarning); import library; warnings.warn("benign")'
    (job.directory / "train.py").write_text(SCRIPT.replace('os.environ["SETTING"] = SETTING', strict))
    job.start()
    assert job.restart()["preloaded"] == ["lazy", "library"]


def test_a_standby_that_has_died_starts_cold(job: Job) -> None:
    def kill_standby() -> None:
        os.kill(job.standby(), signal.SIGKILL)
        job.await_warm()

    job.start()
    job.assert_cold(job.restart(change=kill_standby), "a standby has died")


def test_a_host_that_runs_short_of_memory_ends_its_standby(job: Job) -> None:
    def leave_available(kibibytes: int) -> None:
        with meminfo.open("r+") as file:
            file.write(f"MemTotal: 10000000 kB\nMemAvailable: {kibibytes:8} kB\n")

    def run_short() -> None:
        leave_available(900_000)
        job.await_warm()

    meminfo = job.directory / "meminfo"
    meminfo.touch()
    leave_available(9_000_000)
    job.wrapper = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /proc/meminfo && exec "$@"', str(meminfo)]
    if subprocess.run([*job.wrapper, "true"]).returncode != 0 and not os.environ.get("CI"):
        pytest.skip("it needs a mount namespace")
    job.start()
    job.assert_cold(job.restart(change=run_short), "too little memory")


def test_a_warm_start_that_fails_at_once_is_followed_by_a_cold_one(job: Job) -> None:
    job.start()
    os.kill(job.restart()["pid"], signal.SIGKILL)
    job.assert_cold(job.facts(2), "the last warm start failed at once")


@pytest.mark.parametrize("lazy", ["import random; random.random()", "import own"])
def test_a_standby_stops_before_an_import_that_draws_a_number_or_runs_the_users_file(job: Job, lazy: str) -> None:
    own = job.directory / "own"
    own.mkdir()
    (own / "own.py").write_text("open('ran', 'a').write('o')")
    job.env["PYTHONPATH"] += f":{own}"
    (job.packages / "lazy.py").write_text(lazy)
    job.start()
    assert job.restart()["preloaded"] == ["library"]
    assert (job.directory / "ran").read_text() == ("0o1o" if "own" in lazy else "01")


def test_a_spare_is_warm(job: Job) -> None:
    job.write_script('"true"')
    job.start("--nodes 1 --bind 127.0.0.1:0 --address-file address")
    job.facts(0)
    address = (job.directory / "address").read_text().strip()
    job.start(f"--join {address}", host="b")
    job.await_warm("a", "b")
    subprocess.run([COORDINATOR, "drain", "a", "--address", address], env=job.env, check=True)
    os.kill(job.facts(0)["pid"], signal.SIGKILL)
    warm = job.facts(1)
    assert (warm["preloaded"], warm["facts"]["variables"]["COORDINATOR_HOST"]) == (["lazy", "library"], "b")


def test_nothing_outlives_a_killed_run(job: Job) -> None:
    job.start()
    job.facts(0)
    job.await_warm("a")
    command = Path(f"/proc/{job.standby()}/cmdline")
    job.runs[0].kill()
    eventually(lambda: not list(job.directory.glob("coordinator-*/warm-*")))
    eventually(lambda: not command.exists() or not command.read_bytes())
    assert (job.directory / "ran").read_text() == "0"
