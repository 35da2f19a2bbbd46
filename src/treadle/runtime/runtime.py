"""What all the runs of one agent share."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from treadle.concurrency.callbacks import resolved, without
from treadle.concurrency.gate import Gate
from treadle.errors import ConfigError, unknown_name
from treadle.models import Model
from treadle.models.model import as_model
from treadle.prompts.render import Rendered, render_instructions
from treadle.runtime.access import grants, scope_problems
from treadle.runtime.config import Config
from treadle.runtime.hooks import Registrations
from treadle.runtime.output import TypedOutput
from treadle.sessions import Store, open_store
from treadle.sessions.stores.memory import MemoryStore
from treadle.tools import Tool
from treadle.types import HostedMCP, Principal, ToolSpec
from treadle.types.settings import Limits, RunOptions

_TEAM_HOOKS = (
    "policy",
    "around_turn",
    "around_request",
    "around_call",
    "on_stream",
    "on_approval",
    "on_audit",
    "passed_down",
)
_MAX_OWN_MODELS = 10_000


class Delegate(Tool):
    """A tool that is another agent."""

    composite = True

    @property
    def runtime(self) -> "Runtime":
        raise NotImplementedError


class Runtime:
    """An agent's config and registrations, and all that is derived from the two."""

    def __init__(self, config: Config[Any, Any], shared: Registrations) -> None:
        self.config = config
        self.shared = shared
        self.hooks = shared.hooks
        self.tools = shared.tools
        self.store = None if config.store is None else open_store(config.store)
        self.output = None if config.output in (None, str) else TypedOutput(config.output)
        self.instructions: Rendered | None = (
            None
            if callable(config.instructions)
            else render_instructions(config.instructions or "")
        )
        """`None` where they depend on the run."""
        self.lists_its_tools = self.instructions is not None
        """No turn brings tools of its own, so a scope that matches none is a mistake."""
        self.first_tools: list[Tool] = []
        """Those that it was built with, which its scopes must grant. Later ones are just hidden."""
        self.offers: dict[object, tuple[ToolSpec, ...]] = {}
        """Equal offers are one object, which the models layer then encodes once."""
        self.handoffs: list[Runtime] = []
        self.lead: Runtime | None = None
        """On a view of a team's member: the agent that the conversation was begun with."""
        self.silenced: tuple[str, ...] = ()
        """The kinds of hook and check that its team's members are not to use, as in a test."""
        self.own_models: dict[str, Any] = {}
        """The objects behind `InputQueued.own_model`, for turns that may go on. Oldest first."""
        self.closed = False
        self._models: dict[object, Model] = {}
        self._demanding: tuple[int, list[Tool]] = (-1, [])
        self._checked: set[object] = set()
        self._starting = Gate(1)

    def model(self, chosen: Any = None) -> Model:
        """The agent's model, or the one that a run has chosen."""
        chosen = chosen or self.config.model or (self.instructions and self.instructions.model)
        if not isinstance(chosen, str | None):
            return as_model(chosen)
        return self._models.get(chosen) or self._models.setdefault(chosen, as_model(chosen))

    def own_model(self, logged: str, brought: Any = None) -> Any:
        """The model that a run chose, if it is at hand. One that is `brought` is kept for later."""
        if not logged.startswith("#"):
            return brought or logged or None
        if brought:
            self.own_models[logged] = brought
            if len(self.own_models) > _MAX_OWN_MODELS:
                del self.own_models[next(iter(self.own_models))]
        return self.own_models.get(logged)

    @cached_property
    def counters(self) -> Store:
        """Where rate limits and `once_per` are counted, also for runs that have no session."""
        return self.store or MemoryStore()

    def reachable_tools(self) -> Iterator[Tool]:
        """Its own tools, and those of its sub-agents and of the agents that it hands off to."""
        return (tool for runtime in self._reachable(below=True) for tool in runtime.tools)

    async def member(self, name: str) -> "Runtime":
        """As `named`, once each agent that may list others with a function has done so."""
        for runtime in self._reachable():
            await runtime.start()
        return self.named(name)

    def named(self, name: str) -> "Runtime":
        """The agent of this name that handoffs lead to, under this one's rules, or this one."""
        if name == self.config.name:
            return self
        found = [it for it in self._reachable() if it.config.name == name]
        if len(found) > 1:  # The log has only the name.
            raise ConfigError(f"Two agents of a team are named {name!r}. Set `name`.")
        return self._leading(found[0]) if found else self

    def _reachable(self, *, below: bool = False) -> Iterator["Runtime"]:
        """This agent and its team and, if `below`, their sub-agents."""
        for runtime in (found := [self]):
            yield runtime
            tools = runtime.tools if below else ()
            others = [it.runtime for it in tools if isinstance(it, Delegate)]
            found += [it for it in dict.fromkeys(others + runtime.handoffs) if it not in found]

    def _leading(self, member: "Runtime") -> "Runtime":
        """A view of a member, with this agent's rights, limits and listeners beside its own."""
        lead, own, view = self.config, member.config, copy(member)
        hooks = {}
        for kind in _TEAM_HOOKS:
            theirs = () if kind in self.silenced else getattr(member.hooks, kind)
            hooks[kind] = tuple(dict.fromkeys((*getattr(self.hooks, kind), *theirs)))
        changes: dict[str, Any] = {}
        for name in Limits.__struct_fields__:
            changes[name] = min({getattr(lead, name), getattr(own, name)} - {None}, default=None)
        for name in ("check_input", "check_output", "check_result", "budgets"):
            theirs = () if name in self.silenced else getattr(own, name)
            changes[name] = list(dict.fromkeys((*getattr(lead, name), *theirs)))
        if lead.deps is not None or lead.deps_for:
            changes |= {"deps": lead.deps, "deps_for": lead.deps_for}
        changes |= {"model": own.model or lead.model, "refresh_principal": lead.refresh_principal}
        changes["output"] = own.output if member.output else lead.output
        view.config, view.hooks = replace(own, **changes), replace(member.hooks, **hooks)
        view.lead, view.store, view.counters = self, self.store, self.counters
        view.output, view.offers = member.output or self.output, {}
        return view

    def reachable_tool(self, name: str) -> Tool | None:
        return next((tool for tool in self.reachable_tools() if tool.name == name), None)

    def permits(self, principal: Principal | None, tool: Tool) -> bool:
        """Whether the run target, the agent's scopes and the principal's all allow a tool."""
        config = self.config
        return (
            (config.allowed_targets is None or tool.target in config.allowed_targets)
            and (config.scopes is None or grants(tuple(config.scopes), tool))
            and (principal is None or grants(tuple(principal.scopes), tool))
            and (self.lead is None or self.lead.permits(principal, tool))
        )

    async def start(self) -> None:
        """Run the `on_start` hooks that have not yet succeeded."""
        hooks = self.hooks
        if hooks.on_start:
            async with self._starting:
                while hooks.on_start:
                    hook = hooks.on_start[0]
                    await resolved(hook())
                    hooks.on_start = without(hooks.on_start, hook)

    def check_open(self) -> None:
        if self.closed:
            raise ConfigError("This agent has been closed. Open it again with `async with agent:`.")

    def check_scopes(self, principal: Principal | None) -> None:
        """Report every mistake in the agent's and the principal's scopes at once."""
        declared, held = self.config.scopes, principal.scopes if principal else ()
        complete = self.lists_its_tools and not self.hooks.on_start
        key = (held, self.tools.version, complete)
        limits = self.config.rate_limits
        if (declared is None and not held and not limits) or key in self._checked:
            return
        reachable = list(self.reachable_tools()) if complete else None
        if problems := scope_problems(declared, held, self.first_tools, reachable, limits):
            raise ConfigError("\n".join([f"Agent {self.config.name!r} cannot run:", *problems]))
        if len(self._checked) < 1024:
            self._checked.add(key)

    def check_tools(self, principal: Principal | None, attended: bool) -> None:
        """Raise for a run that lacks what a tool needs: a principal, or someone to approve it."""
        if self._demanding[0] != self.tools.version:
            found = [t for t in self.reachable_tools() if t.approval or t.needs_principal]
            self._demanding = self.tools.version, found
        for tool in self._demanding[1]:
            if tool.needs_principal and not principal:
                raise ConfigError(
                    f"The tool {tool.name!r} acts for a user. "
                    "Pass principal=, or use agent.bind(...)."
                )
            if tool.approval and not attended and self.permits(principal, tool):
                raise ConfigError(
                    f"The tool {tool.name!r} needs approval, and this run could never get it. "
                    "Give the run a session, or the agent an approver."
                )

    def check_forced(self, principal: Principal | None, chosen: Any, options: RunOptions) -> None:
        name, usable = options.force_tool, [it for it in self.tools if self.permits(principal, it)]
        # Instructions that are a function may bring the tool.
        if not name or self.instructions is None or any(it.name == name for it in usable):
            return
        settings = self.model(chosen).settings | self.instructions.settings
        hosted = (settings | self.config.settings | options.settings).hosted_tools or ()
        servers = [it for it in hosted if type(it) is HostedMCP]
        if not any(it.offers(name) for it in servers):
            known = [it.name for it in usable if not (it.granted and it.deferred)]
            known += [f"{it.name}.{tool}" for it in servers for tool in it.tools or ["TOOL"]]
            raise ConfigError(unknown_name("tool to force", name, known))

    def check_model(self, chosen: Any, options: RunOptions) -> None:
        if self.instructions is None:
            return  # They may bring a model of their own.
        model = self.model(chosen)
        capped = (options.limits.max_cost, self.config.max_cost) != (None, None)
        if (capped or self.config.budgets) and not model.has_price:
            limit = "max_cost" if capped else "A budget"
            raise ConfigError(
                f"{limit} cannot be kept, because {model.name!r} has no known price. "
                "Give it one: Model(..., pricing=Pricing(input=..., output=...))."
            )

    async def aclose(self) -> None:
        for model in (*self._models.values(), self.config.model):
            if isinstance(model, Model):
                await model.aclose()
        if self.store and self.store is not self.config.store:
            await self.store.aclose()
