"""Settings that come from the environment, or stand in for it."""

from pathlib import Path

import coordination_service as service
import pytest
from conftest import Programs


@pytest.mark.parametrize("is_relayed", [True, False])
def test_the_command_keeps_to_one_arena_for_a_relayed_job(
    programs: Programs, monkeypatch: pytest.MonkeyPatch, is_relayed: bool
) -> None:
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    flags = ["--relayed"] if is_relayed else []
    server = programs.command("-m", "coordination_service", "serve", "-n", "1", "--bind", "127.0.0.1:0", *flags)
    assert server.stderr is not None
    assert any("listening on" in line for line in server.stderr)
    variables = Path(f"/proc/{server.pid}/environ").read_bytes().split(b"\0")
    assert (b"MALLOC_ARENA_MAX=1" in variables) == is_relayed


def test_overrides_count_in_place_of_the_environment(programs: Programs, hub: service.Coordinator) -> None:
    code = f"""
        before = dict(os.environ)
        overrides = {{"COORDINATOR_ADDRESS": "{hub.address}", "COORDINATOR_TASK": "0", "COORDINATOR_TOKEN": ""}}
        with service.Agent.connect_from_env(overrides=overrides, connect_timeout=10) as agent:
            print(agent.task, dict(os.environ) == before)
    """
    assert programs.run(code, COORDINATOR_TASK="7", COORDINATOR_TOKEN="another job's") == "worker:0 True\n"
