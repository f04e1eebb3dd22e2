"""The one agent that a process has for its frameworks, which is also the program's own if that makes one."""

import logging
import os
from collections.abc import Mapping
from datetime import timedelta

from ._native import Agent, _share_agent

# Where the agent has connected, if a variable or a URL said so.
_address: str | None = None
# The process that has it.
_pid: int | None = None


def agent_in_use() -> Agent | None:
    """The agent that `process_agent` has returned in this process, if any."""
    return _share_agent() if _pid == os.getpid() else None


def process_agent(connect_timeout: timedelta | None = None, overrides: Mapping[str, str] | None = None) -> Agent:
    """Connects if need be, as though the environment had `overrides`. From then on, a failure ends the process."""
    global _address, _pid
    usual = os.environ.get("COORDINATOR_ADDRESS")
    address = (overrides or {}).get("COORDINATOR_ADDRESS", usual)
    agent = _share_agent()
    if agent is None:
        agent = Agent.connect_from_env(overrides=overrides, connect_timeout=connect_timeout)
        _share_agent()
        _address = address
    if address not in (_address, usual):
        raise ValueError(f"this process is already {agent.task} of another job, so it cannot join the one at {address}")
    if _pid is None and "COORDINATOR_STOP_GRACE" in os.environ:
        _leave_root_cause_to_run(agent)
    _pid = os.getpid()
    agent.check()
    return agent


def _leave_root_cause_to_run(agent: Agent) -> None:
    """Every rank would log it, and `coordinator run` says it once."""
    start = f"{agent.task}: "

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno != logging.ERROR or not record.getMessage().startswith(start)

    logging.getLogger("coordination_service").addFilter(is_news)
