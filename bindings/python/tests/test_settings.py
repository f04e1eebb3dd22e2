"""Settings that come from the environment, or stand in for it."""

from pathlib import Path

import coordination_service as service
from conftest import Programs


def test_the_commands_threads_share_one_arena(programs: Programs) -> None:
    server = programs.command("-m", "coordination_service", "serve", "-n", "8", "--bind", "127.0.0.1:0")
    assert server.stderr is not None
    assert any("listening on" in line for line in server.stderr)
    status = Path(f"/proc/{server.pid}/status").read_text()
    # Each further arena takes 64 MiB of addresses.
    assert int(status.split("VmSize:")[1].split()[0]) < 128 << 10


def test_overrides_count_in_place_of_the_environment(programs: Programs, hub: service.Coordinator) -> None:
    code = f"""
        before = dict(os.environ)
        overrides = {{"COORDINATOR_ADDRESS": "{hub.address}", "COORDINATOR_TASK": "0", "COORDINATOR_TOKEN": ""}}
        with service.Agent.connect_from_env(overrides=overrides, connect_timeout=10) as agent:
            print(agent.task, dict(os.environ) == before)
    """
    assert programs.run(code, COORDINATOR_TASK="7", COORDINATOR_TOKEN="another job's") == "worker:0 True\n"
