"""`treadle mcp`."""

from typing import Annotated

from cyclopts import Parameter

from treadle.cli.launches import Launch, Launches
from treadle.cli.options import AgentName, AgentOptions, NotBlank, user
from treadle.runtime import Host
from treadle.types.principal import OPERATOR, Principal


async def mcp(
    agent: AgentName,
    /,
    *,
    principal: NotBlank = None,
    scope: Annotated[tuple[str, ...], Parameter(show_default=False)] = ("tools:*",),
    options: AgentOptions = AgentOptions(),
) -> None:
    """Serve an agent's tools over MCP, on standard input and output.

    Args:
        principal: Who the calls act for. By default local:USER.
        scope: Offer only what this grants, such as tools:read. It may be repeated.
    """
    from treadle.mcp_server import serve_stdio

    launch, loaded = Launch.of(agent, options), options.load(agent)
    launches = Launches(loaded.store)

    def remember(host: Host) -> None:
        """Save the launch, so that `treadle approvals` finds the agent and its folder."""
        host.on_approval(lambda request: launches.put(request.session, launch))

    loaded.load(remember)
    async with loaded:
        claims = {} if principal else {OPERATOR: True}
        await serve_stdio(loaded, Principal(principal or f"local:{user()}", scope, claims))
