"""The sub-agents that loading an agent has built, which close with it."""

from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from treadle.agent.agent import Agent
from treadle.runtime import Host, Plugin
from treadle.runtime.core import Delegate, Runtime

_owners: WeakKeyDictionary[Runtime, WeakSet[Host]] = WeakKeyDictionary()
"""A file is imported once, so all the agents that were loaded from it share its sub-agents."""


def owner_of(serials: range) -> Plugin:
    """A plugin that owns the sub-agents with these serial numbers, and those of earlier loads."""

    def sub_agents(host: Host) -> None:
        for tool in host.service("agent").runtime.reachable_tools():
            agent = tool.runtime.config if isinstance(tool, Delegate) else None
            if isinstance(agent, Agent) and (agent.serial in serials or agent.runtime in _owners):
                owners = _owners.setdefault(agent.runtime, WeakSet())
                if host not in owners:
                    owners.add(host)
                    agent._open_again()
                    host.on_dispose(partial(_let_go, agent, host))

    return sub_agents


async def _let_go(agent: Agent[object], host: Host) -> None:
    owners = _owners[agent.runtime]
    owners.discard(host)
    if not owners:
        await agent.aclose()
