"""A user's agent on a store of the kit's own. The agent itself is left as it is."""

from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import fields
from typing import Any

from treadle.runtime.config import Config
from treadle.runtime.core import Delegate, Runtime
from treadle.runtime.host import Call
from treadle.sessions import Store


async def twin_of(original: Runtime, store: Store, adapt: Callable[[Runtime], None]) -> Runtime:
    """A new runtime with the same tools and plugins. Each sub-agent that it calls gets one too.

    `adapt` may change a twin's config and hooks, which are its own copies.
    """
    original.check_open()
    await original.stack.start()
    given = {field.name: getattr(original.config, field.name) for field in fields(Config)}
    given.update(store=store, dispatcher=None)
    twin = Runtime(Config(**given))
    twin.stack, twin.tools, twin.hooks = original.stack, original.tools, copy(original.hooks)
    # Nobody is to be called about a test, and its approvals must not pass for real ones.
    twin.hooks.on_approval = twin.hooks.on_audit = ()
    adapt(twin)

    async def into_twins(call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
        if not isinstance(call.tool, Delegate):
            return await run()
        delegate = copy(call.tool)
        delegate.runtime = await twin_of(call.tool.runtime, store, adapt)
        return await delegate.execute(call.arguments, call.context)

    twin.hooks.around_call += (into_twins,)
    return twin
