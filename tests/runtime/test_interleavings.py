"""Whatever users, operators and crashes do, history stays sendable and no effect repeats."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.server import PROTOCOLS, check
from treadle import (
    NOT_DONE,
    Agent,
    ApprovalClosed,
    ConfigError,
    Context,
    Model,
    ModelError,
    Reasoning,
    SessionBusy,
    Store,
    StoreError,
    ToolCall,
    Turn,
    open_store,
    tool,
)

MODELS = {name: Model("m", protocol=name, base_url="http://127.0.0.1:9/v1") for name in PROTOCOLS}
calls = st.builds(
    ToolCall,
    id=st.sampled_from(["a", "b"]),
    name=st.sampled_from(["pay", "refund", "look", "clerk", "gone"]),
    arguments=st.sampled_from([{"task": "1"}, {"task": "2"}, None]),
)
replies = st.lists(st.just("Text.") | st.just(Reasoning("Hm.")) | calls, max_size=4)


class Process(Store):
    """One process's view of a disk. Once it has crashed, it can write nothing."""

    def __init__(self, disk):
        super().__init__()
        self.disk, self.claims, self.crashed = disk, [], False

    async def append(self, *arguments, **options):
        await asyncio.sleep(0)
        if self.crashed:
            raise StoreError("Crashed.")
        return await self.disk.append(*arguments, **options)

    async def claim(self, session):
        if self.crashed:
            raise StoreError("Crashed.")
        self.claims.append(await self.disk.claim(session))
        return self.claims[-1]

    async def crash(self):
        self.crashed = True
        for claim in filter(None, self.claims):
            await self.disk.release(claim)

    def read(self, *arguments):
        return self.disk.read(*arguments)

    def release(self, claim):
        return self.disk.release(claim)

    def sessions(self, **wanted):
        return self.disk.sessions(**wanted)

    delete = take = None


class Conversation(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.disk, self.id = open_store("memory"), "first"
        self.script, self.faults, self.runs = [], [], Counter()
        self.sent, self.heard, self.numbers = [], "", count()
        self.given_up, self.resolved, self.answers_lost = [], set(), 0
        self.unanswered = defaultdict(dict)
        """By session and call, the effects whose answer was lost."""
        self.start()

    def start(self):
        async def work(task: str, context: Context) -> str:
            self.runs[context.call_id] += 1
            turn = Turn.of(context)
            call, unanswered = (
                turn.progress.open[context.call_id],
                self.unanswered[turn.lineage[-1].session],
            )
            still_open = [it for id, it in unanswered.items() if id not in self.resolved]
            if (call.call.name, task) in still_open and not call.approvals:
                self.faults.append(("repeated unasked", call))
            for _ in range(5):
                await asyncio.sleep(0)
            if self.answers_lost:
                self.answers_lost -= 1
                unanswered[call.id] = (call.call.name, task)
                raise ConnectionResetError
            return "ok"

        tools = [tool(work, name="pay"), tool(work, name="refund", approval=True)]
        tools.append(tool(lambda task="": "seen", name="look", read_only=True))
        self.process = Process(self.disk)
        clerk = Agent(self, name="clerk", tools=tools)
        self.agent = Agent(self, tools=[*tools, clerk], store=self.process)

    async def stream(self, request):
        for protocol, model in MODELS.items():
            try:
                check(protocol, json.loads(json.dumps(model.prepare(request).body)))
            except AssertionError as refusal:
                self.faults.append((protocol, refusal, request.messages))
        if request.agent == "agent":
            self.heard = " ".join(message.text for message in request.messages)
        for piece in self.script.pop(0) if self.script else ["Done."]:
            await asyncio.sleep(0)
            if isinstance(piece, Exception):
                raise piece
            yield piece

    @property
    def session(self):
        return self.agent.session(self.id)

    def do(self, work, ticks=0):
        async def and_wait():
            result = await work
            for _ in range(ticks):
                await asyncio.sleep(0)
            return result

        return self.runner.run(and_wait())

    @rule(
        how=st.sampled_from(["send", "steer"]),
        script=st.lists(replies, max_size=3),
        ticks=st.integers(0, 60),
    )
    def say(self, how, script, ticks):
        self.script += script
        self.sent.append(f"<{next(self.numbers)}>")
        self.do(getattr(self.session, how)(self.sent[-1], id=self.sent[-1]), ticks)

    @rule(script=st.lists(replies, max_size=3), ticks=st.integers(0, 90), again=st.booleans())
    def give_up(self, script, ticks, again):
        async def run_for_a_while(text):
            running = asyncio.create_task(self.session.run(text, id=text))
            for _ in range(ticks):
                await asyncio.sleep(0)
            running.cancel()
            with suppress(asyncio.CancelledError, ModelError):
                await running

        self.script += script
        if not (again and self.given_up):
            self.given_up.append(f"<{next(self.numbers)}>")
        self.do(run_for_a_while(self.given_up[-1]))

    @rule(given_up=st.booleans(), place=st.sampled_from([0, -1]), ticks=st.integers(0, 60))
    def resend(self, given_up, place, ticks):
        if texts := self.given_up if given_up else self.sent:
            self.sent.append(text := texts[place])
            self.do(self.session.send(text, id=text), ticks)

    @rule(call=calls, retry=calls, ticks=st.integers(0, 150))
    def lose_an_answer(self, call, retry, ticks):
        self.answers_lost += 1
        pay = ToolCall("a", "pay", {"task": "1"})
        self.say("send", [[pay, call], [retry], [pay]], ticks)

    @rule(done=st.booleans(), place=st.sampled_from([0, -1]), ticks=st.integers(0, 30))
    def resolve(self, done, place, ticks):
        async def resolve():
            state = await self.session.state()
            running = state.turn.open.values() if state.turn else ()
            if ids := [*state.unknown, *(call.id for call in running if call.started)]:
                with suppress(ConfigError, SessionBusy):  # It has just ended, or it still runs.
                    await self.session.resolve(ids[place], "ok" if done else NOT_DONE)
                    self.resolved.add(ids[place])
                    if not done:
                        self.runs[ids[place]] -= 1

        self.do(resolve(), ticks)

    @rule()
    def fail(self):
        self.script.append(["Half", ModelError("Down.")])

    @rule(ticks=st.integers(0, 30))
    def cancel(self, ticks):
        self.do(self.session.cancel(), ticks)

    @rule(approved=st.booleans(), place=st.sampled_from([0, -1]), ticks=st.integers(0, 30))
    def decide(self, approved, place, ticks):
        if pending := self.do(self.session.pending()):
            with suppress(ApprovalClosed):
                self.do(self.session.decide(pending[place].id, approved, go_on=True), ticks)

    @rule(resume=st.booleans())
    def crash(self, resume):
        self.do(self.process.crash())
        self.do(self.agent.aclose(grace=0))
        self.start()
        if resume:
            self.do(self.session.work())

    @precondition(lambda self: self.sent)
    @rule(whole=st.booleans())
    def fork(self, whole):
        turns = len(self.do(self.session.state()).turns)
        unanswered = dict(self.unanswered[self.id])
        self.id = self.do(self.session.fork(None if whole else turns // 2)).id
        self.unanswered[self.id] = unanswered
        assert self.do(self.session.pending()) == []
        self.sent = []

    @invariant()
    def history_is_valid_and_no_call_has_run_twice(self):
        assert self.faults == []
        assert max(self.runs.values(), default=0) <= 1

    def teardown(self):
        try:
            self.script.clear()
            self.do(self.process.crash())
            self.do(self.agent.aclose(grace=0))
            self.start()
            assert self.do(self.session.run("The end.")).status == "completed"
            assert [text for text in self.sent if self.heard.count(text) != 1] == []
            self.history_is_valid_and_no_call_has_run_twice()
        finally:
            self.runner.close()


TestConversation = Conversation.TestCase
TestConversation.settings = settings(max_examples=150, stateful_step_count=25)
