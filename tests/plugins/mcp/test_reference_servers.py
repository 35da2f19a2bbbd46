import json

import pytest

from tests.plugins.mcp.peers import call
from tests.support.node import node_env, node_modules
from tests.support.server import Call
from treadle import Image, OutputDelta

pytestmark = pytest.mark.needs("npm")


def reference(name, *arguments, **env):
    script = node_modules() / "@modelcontextprotocol" / name / "dist/index.js"
    env["PATH"] = node_env()["PATH"]
    return {"command": "node", "args": [script, *arguments], "env": env}


async def test_the_filesystem_server(connect, model, tmp_path):
    folder = tmp_path / "shared"
    folder.mkdir()
    (tmp_path / "outside.txt").write_text("private")
    (folder / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    note = str(folder / "note.txt")
    agent = connect(
        {"files": reference("server-filesystem", folder)},
        Call("files.write_file", {"path": note, "content": "héllo"}),
        Call("files.read_text_file", {"path": note}),
        Call("files.read_media_file", {"path": str(folder / "dot.png")}),
        Call("files.read_text_file", {"path": str(tmp_path / "outside.txt")}),
        Call("files.read_text_file", {"head": 1}),
    )
    calls = (await agent.run("Take a note")).calls
    assert [it.outcome for it in calls] == ["ok", "ok", "ok", "unknown", "invalid"]
    assert calls[1].text == (folder / "note.txt").read_text("utf-8") == "héllo"
    assert calls[2].content == (Image(b"\x89PNG\r\n\x1a\n"),)
    assert model.requests[-1].media == 1


async def test_the_everything_server(connect, monkeypatch):
    monkeypatch.setenv("HOSTS_OWN_SECRET", "private")
    monkeypatch.setenv("SHARED", "named")
    slow = Call("all.trigger-long-running-operation", {"duration": 0.3, "steps": 3})
    agent = connect({"all": reference("server-everything", GIVEN="${SHARED}")}, slow)
    async with agent.stream("Work") as run:
        progress = [event.text async for event in run if isinstance(event, OutputDelta)]
    assert progress[:2] == ["1/3\n", "2/3\n"]
    assert "5" in (await call(agent, "all.get-sum", a=2, b=3)).text
    assert Image in map(type, (await call(agent, "all.get-tiny-image")).content)
    weather = await call(agent, "all.get-structured-content", location="Chicago")
    assert "temperature" in json.loads(weather.text)
    assert "](demo://resource/" in (await call(agent, "all.get-resource-links")).text
    assert "blob" in (await call(agent, "all.get-resource-reference", resourceType="Blob")).text
    env = json.loads((await call(agent, "all.get-env")).text)
    assert env["GIVEN"] == "named" and not {"HOSTS_OWN_SECRET", "SHARED"} & env.keys()


async def test_the_everything_servers_form_resources_and_prompts(connect):
    agent = connect({"all": reference("server-everything")}, resources=True, prompts=True)
    session = agent.session("a")
    (request,) = (await session.call("all.trigger-elicitation-request")).pending
    done = await session.answer(request.id, "name='Ada L' integer=7 check=true")
    assert (done.calls[-1].outcome, "Ada L" in done.calls[-1].text) == ("ok", True)
    first = json.loads((await call(agent, "all.list_resources")).content[0].text)["resources"][0]
    assert (await call(agent, "all.read_resource", uri=first["uri"])).outcome == "ok"
    asked = {"name": "args-prompt", "arguments": {"city": "Lyon"}}
    assert "Lyon" in (await agent.call("all.get_prompt", asked)).calls[0].text
