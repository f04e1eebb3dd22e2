"""One task of soak.py: it uses most kinds of call in every step, and checks each result."""

import os
import sys
import time
from pathlib import Path

import coordination_service as service

TIMEOUT = 90
WAS_WARM = "torch" in sys.modules


def step(agent: service.Agent, number: int, directory: Path) -> None:
    store, world, size = agent.store().scoped(f"generation{agent.generation}"), agent.world(), agent.world_size
    large = number.to_bytes(4) * 50_000
    if agent.rank == number % size:
        store.set("large", large)
    store.increment("count")
    store.set_many({f"list/{agent.rank}/{key}": number.to_bytes(4) * 100 for key in range(30)})
    store.push("queue", str(agent.rank))
    with store.lock("turn", TIMEOUT) as guard, (directory / "fences").open("a") as fences:
        print(guard.fence, file=fences)
    world.barrier("written", TIMEOUT)

    with agent.section("reading", TIMEOUT):
        assert int(store.get("count", TIMEOUT)) == number * size, "an increment was lost or doubled"
        assert store.get("large", TIMEOUT) == large, "a large value was stale"
        keys = [f"list/{rank}/{key}" for rank in range(size) for key in range(30)]
        assert set(store.get_many(keys, TIMEOUT)) == {number.to_bytes(4) * 100}, "a shared read was stale"
    popped = world.all_gather("popped", store.pop("queue", TIMEOUT), TIMEOUT)
    assert sorted(map(int, popped)) == list(range(size)), "an item was lost or doubled"


def main() -> None:
    directory = Path(sys.argv[1])
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    with (directory / "warm").open("a") as warm:
        print(WAS_WARM, file=warm)
    with service.Agent.connect_from_env() as agent:
        number = 0
        while not agent.world().all_reduce("stop", [int((directory / "stop").exists())], "max", TIMEOUT)[0]:
            number += 1
            step(agent, number, directory)
            if (directory / f"hang-{os.getpid()}").exists():
                time.sleep(3600)
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total.item() == agent.world_size
            with (directory / "steps").open("a") as steps:
                print(agent.generation, agent.rank, os.getpid(), os.environ["COORDINATOR_HOST"], file=steps)
            time.sleep(0.02)
    dist.destroy_process_group()


main()
