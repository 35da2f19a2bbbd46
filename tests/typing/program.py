"""A user's program. A checker must fault each line marked `wrong`, and no other."""

from dataclasses import dataclass
from typing import Literal, assert_type

from treadle import Agent, Context, Flow, Image, Workflow, tool


@dataclass
class Approve:
    why: str


@dataclass
class Reject:
    why: str


class Database: ...


@tool(read_only=True)
def look_up(order: int, context: Context[Database]) -> str:
    return str(context.deps)


async def main() -> None:
    plain = Agent("m", tools=[look_up, main])
    assert_type((await plain.run("Hi")).output, str)
    assert_type(plain.run_sync(["Look:", Image(b"")]).output, str)
    assert_type((await Agent("m", output=Approve).run("Hi")).output, Approve)
    assert_type((await Agent("m", output=list[int]).session("s").run("Hi")).output, list[int])
    assert_type((await Agent("m", output=Approve | Reject).run("Hi")).output, Approve | Reject)
    assert_type((await Agent(output=Literal["a", "b"]).run("Hi")).output, Literal["a", "b"])

    await plain.run("Hi", deps=Database())

    desk = Agent("m", tools=[look_up, plain], deps=Database())
    await desk.run("Hi", deps=Database())
    await desk.run("Hi", deps="a database")  # wrong
    desk.session("s", deps=3)  # wrong
    Agent[str, Database]("m", deps=3)  # wrong
    await plain.run(123)  # wrong
    Agent("m", tools=[42])  # wrong
    Agent("m", max_step=3)  # wrong
    plain.max_steps = 3  # wrong


async def count(order: int) -> list[int]:
    return [order]


def judge(order: int) -> Approve | Reject:
    return Approve(str(order))


async def review(flow: Flow[Database], order: int) -> Approve:
    assert_type(flow.deps, Database)
    assert_type(await flow.call(count, order), list[int])
    assert_type(await flow.retry(3).call(judge, order=order), Approve | Reject)
    assert_type(await flow.call(look_up, order=order), str)
    assert_type((await flow.run(Agent("m", output=Reject), "Hi")).output, Reject)
    assert_type((await flow.run(Workflow(review), order)).output, Approve)
    assert_type(await flow.ask("Why?"), str)
    assert_type(await flow.ask("Well?", Approve | Reject), Approve | Reject)
    await flow.sleep("a day")  # wrong
    return await flow.receive("verdict", Approve)


async def reviews() -> None:
    workflow = Workflow(review)
    assert_type(workflow.run_sync(7).output, Approve)
    assert_type((await workflow.session("s").signal("verdict", Approve("Fine"))).output, Approve)
    Workflow(judge)  # wrong
