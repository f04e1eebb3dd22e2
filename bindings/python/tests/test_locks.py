"""Locks, with a holder that is really paused."""

import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import coordination_service as service
import pytest
from coordination_service import Coordinator, Store

LONG = 60


def test_a_block_holds_the_lock_and_releases_it_however_it_ends(hub: Coordinator) -> None:
    store = Store.connect(hub.address)
    with store.lock("l") as first:
        assert 0 < first.check() <= 7.5
        with pytest.raises(service.DeadlineExceededError, match="held by a client"):
            store.lock("l", timeout=0)
    with pytest.raises(service.AbortedError, match="released"):
        first.check()
    with pytest.raises(ValueError), store.lock("l", timeout=0) as second:
        raise ValueError
    assert second.fence > first.fence
    with store.lock("l", timeout=0) as third:
        third.release()
    # A guard that nobody keeps is released at once.
    store.lock("l", timeout=0)
    store.lock("l", timeout=0).release()


def test_the_status_lists_a_wait_for_a_lock_and_names_the_holder(eventually: Any) -> None:
    with Coordinator(store_only=True) as hub, ThreadPoolExecutor(1) as pool:
        with hub.store().lock("l") as first:
            second = pool.submit(hub.store().lock, "l", LONG)
            eventually(lambda: hub.status()["store_waits"])
            assert 'is waiting for the lock "l" (held by a client' in hub.status()["store_waits"][0]["summary"]
        with second.result() as guard:
            assert guard.fence > first.fence
            assert hub.status()["store_waits"] == []


def test_a_holder_that_was_paused_knows_at_once_that_it_has_lost_the_lock(programs: Any) -> None:
    code = """
        try:
            with service.Store.connect_from_env().lock("leader") as guard:
                print(guard.fence)
                sys.stdin.readline()
        except service.AbortedError as error:
            print(error)
    """
    with Coordinator(store_only=True, heartbeat_timeout=2) as coordinator:
        holder = programs.start(code, coordinator.address)
        fence = int(holder.stdout.readline())
        holder.send_signal(signal.SIGSTOP)
        with Store.connect(coordinator.address).lock("leader", LONG) as guard:
            assert guard.fence > fence
            holder.send_signal(signal.SIGCONT)
            assert 'the lock "leader" was lost' in holder.communicate("\n", LONG)[0]


def test_a_block_finishes_its_item_and_an_exception_gives_it_back() -> None:
    with service.Coordinator(store_only=True) as hub:
        store = service.Store.connect(hub.address)
        assert store.try_reserve("work") is None
        store.push("work", "shard")
        with pytest.raises(ZeroDivisionError), store.reserve("work") as item:
            assert store.queue_len("work") == 0
            raise ZeroDivisionError
        store.reserve("work", timeout=60).give_back()
        guard = store.reserve("work", timeout=60)
        with guard as item:
            assert item == guard.item == b"shard"
        with pytest.raises(service.AbortedError):
            guard.finish()
        assert store.try_reserve("work") is None
