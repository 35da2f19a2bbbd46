import asyncio
import json

import pytest
from fastapi import FastAPI, Request
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from tests.support.server import Call, Fail, Server
from treadle import Agent, ModelError, Principal, ScriptedModel, tool
from treadle.plugins import Compaction, Tracing
from treadle.routes import expose, route_tools
from treadle.testing import fake_models, tool_call

PAY = Call("pay", {"iban": "DE-1", "password": "hunter2", "cents": 5})


@tool(redact=["iban"], redact_result=["email"])
def pay(iban: str, password: str, cents: int):
    """Send money."""
    if cents < 0:
        raise RuntimeError("db-secret")
    return {"iban": iban, "email": "a@example.com", "receipt": "R-77"}


def traced(content=False):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return Tracing(content, provider), exporter.get_finished_spans


async def spans_of(*script, content=False, tools=(pay,), **options):
    tracing, spans = traced(content)
    async with (
        Server(*script) as server,
        Agent(server.model(temperature=0.5), tools=tools, plugins=[tracing], **options) as agent,
    ):
        session = "s" if agent.store else None
        await agent.run("Pay Bob", principal=Principal("alice", ["tools:*"]), session=session)
    return spans()


def everything(spans):
    return "".join(span.to_json() for span in spans)


async def test_a_run_is_one_tree_under_the_conventions_with_no_content():
    first, call, second, run = spans = await spans_of(PAY, "Paid Bob.", name="desk")
    assert [span.name for span in spans] == [
        "chat test-model",
        "execute_tool pay",
        "chat test-model",
        "invoke_agent desk",
    ]
    assert {span.parent.span_id for span in spans[:3]} == {run.context.span_id}
    assert (first.kind, first.attributes["server.address"]) == (SpanKind.CLIENT, "127.0.0.1")
    assert first.attributes["gen_ai.request.temperature"] == 0.5
    assert first.attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert call.attributes["gen_ai.tool.name"] == "pay"
    tokens = [span.attributes["gen_ai.usage.input_tokens"] for span in (first, second, run)]
    assert tokens[0] + tokens[1] == tokens[2] > 0
    for word in ("Bob", "DE-1", "hunter2", "R-77"):
        assert word not in everything(spans)


async def test_content_is_recorded_on_request_redacted_and_under_known_names():
    spans = await spans_of(PAY, "Paid Bob.", content=True, instructions="Be brief.")
    arguments = json.loads(spans[1].attributes["gen_ai.tool.call.arguments"])
    assert arguments == {"cents": 5, "iban": "[redacted]", "password": "[redacted]"}
    sent = json.loads(spans[2].attributes["gen_ai.input.messages"])
    kinds = [part["type"] for message in sent for part in message["parts"]]
    assert kinds == ["text", "tool_call", "tool_call_response"]
    text = everything(spans)
    assert all(word in text for word in ("Pay Bob", "Paid Bob", "R-77", "Be brief"))
    assert not any(word in text for word in ("DE-1", "hunter2", "a@example.com"))
    used = {key for span in spans for key in span.attributes if key.startswith("gen_ai.")}
    assert not used - {it for it in vars(gen_ai_attributes).values() if isinstance(it, str)}


async def test_failed_and_refused_calls_have_one_span_each_without_the_exceptions_text():
    failing = Call("pay", PAY.arguments | {"cents": -1})
    spans = await spans_of([failing, Call("pay", {})], "Sorry.", content=True)
    calls = [span for span in spans if span.name == "execute_tool pay"]
    assert [span.attributes["error.type"] for span in calls] == ["RuntimeError", "invalid"]
    assert {span.status.status_code for span in calls} == {StatusCode.ERROR}
    assert "db-secret" not in everything(spans)


async def test_a_turn_that_waits_is_no_error():
    gated = tool(lambda: None, name="gated", approval=True)
    *_, run = await spans_of(Call("gated", {}), tools=[gated], store="memory")
    assert (run.attributes["treadle.status"], run.status.is_ok) == ("waiting", True)


async def test_runs_at_once_keep_their_own_traces_also_when_they_fail():
    tracing, spans = traced()
    async with (
        Server(default=Fail(400)) as server,
        Agent(server.model(), plugins=[tracing]) as agent,
    ):

        async def run():
            with pytest.raises(ModelError):
                await agent.run("Hi")

        await asyncio.gather(*(run() for _ in range(10)))
    pairs = {(span.context.trace_id, span.attributes["gen_ai.conversation.id"]) for span in spans()}
    assert (len(spans()), len(pairs)) == (20, 10)
    assert {span.attributes["error.type"] for span in spans()} == {"ModelError"}
    assert all("gen_ai.provider.name" in span.attributes for span in spans())


async def test_a_sampler_sees_the_model_and_its_server():
    seen = {}

    class Sampler(StaticSampler):
        def should_sample(self, parent, trace_id, name, kind, attributes, *more):
            seen[name] = set(attributes)
            return super().should_sample(parent, trace_id, name, kind, attributes, *more)

    tracing = Tracing(tracer_provider=TracerProvider(Sampler(Decision.DROP)))
    async with Server("Hello.") as server, Agent(server.model(), plugins=[tracing]) as agent:
        await agent.run("Hi")
    wanted = {"gen_ai.provider.name", "gen_ai.request.model", "server.address", "server.port"}
    assert wanted < seen["chat test-model"]


async def test_a_route_is_told_the_span_that_called_it():
    app, seen = FastAPI(), []

    @app.get("/ping")
    @expose()
    async def ping(request: Request):
        seen.append(request.headers["traceparent"])

    spans = await spans_of(Call("ping", {}), "Done.", tools=route_tools(app))
    assert f"{spans[1].context.span_id:016x}" in seen[0]


async def test_a_sub_agents_spans_nest_under_its_call():
    tracing, spans = traced()
    with fake_models({"lead": [tool_call("helper", task="Go"), "Done."], "helper": ["Did it."]}):
        helper = Agent("claude-sonnet-5-6", name="helper", plugins=[tracing])
        await Agent("claude-sonnet-5-6", name="lead", tools=[helper], plugins=[tracing]).run("Hi")
    named = {span.name: span for span in spans()}
    call = named["execute_tool helper"]
    assert named["invoke_agent helper"].parent.span_id == call.context.span_id


async def test_a_summary_has_a_span_and_a_compaction_shows_no_hidden_field():
    tracing, spans = traced(content=True)
    compaction = Compaction(model=ScriptedModel('{"task": ["Pay."]}'))
    async with Server(PAY, default="Paid. " * 300) as server:
        agent = Agent(server.model(), tools=[pay], plugins=[tracing, compaction], store="memory")
        for _ in range(4):
            await agent.run("Pay Bob", session="s")
        assert await compaction.compact(agent.session("s"))
        await agent.run("Thanks", session="s")
    (summary,) = [span for span in spans() if "treadle.purpose" in span.attributes]
    assert summary.name == f"chat {compaction.model.name}"
    assert "DE-1" in server.requests[-1].turns[0][1]
    assert "DE-1" not in everything(spans())


async def test_an_agent_that_a_tool_runs_is_in_its_callers_trace():
    tracing, spans = traced()
    inner = Agent("claude-sonnet-5-6", name="inner")

    async def extract() -> str:
        return (await inner.run("Go")).text

    with fake_models([tool_call(extract), "Found.", "Done."]):
        await Agent("claude-sonnet-5-6", tools=[extract], plugins=[tracing]).run("Hi")
    named = {span.name: span for span in spans()}
    assert named["invoke_agent inner"].parent == named["execute_tool extract"].context
    assert sum(span.name.startswith("chat") for span in spans()) == 3
