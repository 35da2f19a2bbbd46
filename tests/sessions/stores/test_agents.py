"""What an agent's users see when its store is in trouble, or shared."""

import asyncio
import signal
from contextlib import aclosing

import pytest

from tests.support.server import Call, Server, Verbatim
from tests.support.stores import heard, kinds, output, process, separate, tell
from treadle import Agent, CallResolved, StoreError, TextDelta
from treadle.sessions.follow import follow
from treadle.sessions.stores.postgres import PostgresStore


@kinds("jsonl", "sqlite")
async def test_on_a_full_disk_no_tool_starts_and_the_error_says_why(where):
    with Server(Call("refund", {}), default="Done.") as server:
        body = f"""
            import resource, signal
            from treadle import Agent, Model, StoreError, tool
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

            def room(size):
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

            @tool(approval=lambda *_, **__: room(1))  # The disk fills just before the call.
            def refund():
                print("refunded")

            agent = Agent(Model("m", base_url={server.url!r}), tools=[refund], store=where)
            try:
                await agent.run("Refund it", session="s")
            except StoreError as error:
                print(error)
            room(resource.RLIM_INFINITY)
            print((await agent.run("Hello?", session="s")).text)
        """
        with process(where, body) as child:
            error, answer = output(child).splitlines()
    assert "disk has room" in error
    assert answer == "Done."


@kinds("postgres")
async def test_with_the_database_down_no_tool_starts_and_the_turn_goes_on_after(where, postgres):
    refunds = []

    def refund():
        refunds.append(1)

    def stop_the_database(_):
        postgres.stop()
        return Call("refund", {})

    async with Server(stop_the_database, Call("refund", {}), "Done.") as server:
        store = PostgresStore(where, patience=0.2, lease=1)
        agent = Agent(server.model(), tools=[refund], store=store)
        with pytest.raises(StoreError, match="out of reach"):
            await agent.run("Refund it", session="s")
        assert not refunds
        postgres.start()
        assert (await agent.session("s").resume()).text == "Done."
        await agent.aclose()
    assert refunds == [1]


@kinds("postgres")
async def test_a_writer_that_thaws_after_a_takeover_starts_nothing_new(where):
    effects = []

    def first():
        effects.append("first")

    def second():
        effects.append("second")

    with Server([Call("first", {}), Call("second", {})], default="Done.") as server:
        body = f"""
            import signal
            from treadle import Agent, Model, SessionBusy
            from treadle.sessions.stores.postgres import PostgresStore

            def first():
                print("first")
                os.kill(os.getpid(), signal.SIGSTOP)
                input()

            def second():
                print("second")

            model, writer = Model("m", base_url={server.url!r}), PostgresStore(where, lease=0.5)
            agent = Agent(model, tools=[first, second], store=writer)
            try:
                print((await agent.run("Go", session="s")).text)
            except SessionBusy:
                print("superseded")
        """
        with process(where, body) as child:
            assert heard(child) == "first"
            agent = Agent(server.model(), tools=[first, second], store=where)
            assert (await agent.session("s").resume()).text == "Done."
            events = await agent.session("s").events()
            child.send_signal(signal.SIGCONT)
            tell(child)
            # It meets either the end of its turn in the log first, or the refusal of an append.
            assert output(child) in ("Done.", "superseded")
        late = await agent.session("s").events(len(events))
        assert {type(event) for event in late} <= {CallResolved}  # The result of its first call.
        await agent.aclose()
    assert effects == ["second"]


@kinds("postgres")
async def test_a_reply_is_followed_on_a_second_replica_and_cancelled_on_a_third(where):
    chunk = 'data: {"choices": [{"index": 0, "delta": {"content": "Let me see"}}]}\n\n'
    async with Server(Verbatim(chunk, then="hang")) as server:
        runner, canceller = (Agent(server.model(), store=separate(where)) for _ in range(2))
        run = asyncio.ensure_future(runner.run("Hello", session="s"))
        async with asyncio.timeout(30), aclosing(follow(separate(where), "s")) as events:
            delta = await anext(event async for event in events if type(event) is TextDelta)
        await canceller.session("s").cancel()
        assert (delta.text, (await run).status) == ("Let me see", "cancelled")
        await asyncio.gather(runner.aclose(), canceller.aclose())
