"""`treadle serve` and the React example, as real processes."""

import asyncio
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from tests.support.node import node_env, node_modules
from tests.support.server import Answer, Call, Server
from tests.web.browsing import say
from tests.web.hosting import User, hosted, serving
from treadle import ToolCall
from treadle.models import register_model

DESK = '''
from treadle import Agent, tool

@tool(approval=True)
def refund(cents: int) -> str:
    """Send money back."""
    with open("ledger", "a") as ledger:
        print(cents, file=ledger)
    return "Refunded."

agent = Agent("test-model", tools=[refund], store="desk.db")
'''
PLAIN_APP = """
from treadle import Agent, ScriptedModel
from treadle.web import create_app

app = create_app(Agent(ScriptedModel("Hello."), store="memory"), anonymous=True)
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
async def test_serve_prints_a_link_whose_token_is_needed_and_stops_cleanly(stop, tmp_path):
    async with serving("echo", "--port", 0, cwd=tmp_path) as (process, link):
        url, token = link.split("/#token=")
        assert url.startswith("http://127.0.0.1:") and len(token) >= 32
        async with User(url, token) as owner, User(url, token[:-1]) as stranger:
            assert (await stranger.get("/sessions")).status_code == 401
            assert (await owner.get("/sessions", headers={"host": "a.test"})).status_code == 421
            session = await owner.start("Hello")
            async with owner.watch(session) as view:
                await view.until(lambda: view.phase == "complete")
                assert (await owner.get(f"/sessions/{session}/steps/1")).is_success
                process.send_signal(stop)
                assert await process.communicate() == (b"", b"")
    assert "Hello" in view.texts[-1]


async def test_plain_uvicorn_does_not_wait_for_an_open_page_at_shutdown(tmp_path):
    (tmp_path / "desk.py").write_text(PLAIN_APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        command = [sys.executable, "-m", "uvicorn", "desk:app", "--fd", str(fd)]
        process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, pass_fds=[fd])
    try:
        async with User(f"http://127.0.0.1:{port}") as user, user.watch(await user.start()):
            process.terminate()
            await asyncio.wait_for(process.wait(), 20)
    finally:
        if process.returncode is None:
            process.kill()


async def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with serving("echo", "--port", taken.getsockname()[1]) as (process, _):
            assert b"another --port" in await process.stderr.read()
            assert await process.wait() == 1


@pytest.mark.needs("chromium")
async def test_the_page_outlives_restarts_in_an_approval_and_in_a_reply(page, tmp_path):
    (tmp_path / "desk.py").write_text(DESK)
    script = [Call("refund", {"cents": 5}), Answer("Half a reply", fault="hang"), "Sent back."]
    async with Server(*script) as provider:
        options = ("desk:agent", "--base-url", provider.url, "--token", "a+b&c")
        async with serving(*options, "--port", 0, cwd=tmp_path) as (_, link):
            await page.goto(link)
            await say(page, "Refund me")
            await expect(page.get_by_role("button", name="Approve")).to_be_visible()
        await expect(page.locator("#banner")).to_contain_text("Reconnecting")

        options += ("--port", urlsplit(link).port)
        async with serving(*options, cwd=tmp_path):
            await expect(page.locator("#banner")).to_be_hidden()
            await page.get_by_role("button", name="Approve").click()
            await expect(page.locator("#draft")).to_contain_text("Half a reply")

        async with serving(*options, cwd=tmp_path):
            await expect(page.locator(".assistant .markdown")).to_have_text(["Sent back."])
    assert (tmp_path / "ledger").read_text() == "5\n"


@pytest.mark.needs("chromium", "npm")
async def test_the_react_example_works(page, model, tmp_path, monkeypatch, request):
    example = Path(__file__).parents[2] / "examples/react"
    folder = shutil.copytree(example, tmp_path / "react", ignore=shutil.ignore_patterns("node_*"))
    (folder / "node_modules").symlink_to(await asyncio.to_thread(node_modules))
    npm = shutil.which("npm", path=node_env()["PATH"])
    command = [npm, "run", "build", "--no-update-notifier"]
    subprocess.run(command, cwd=folder, env=node_env(), check=True, capture_output=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TREADLE_MODEL", "puppet")
    request.addfinalizer(register_model("puppet", model))
    server = runpy.run_path(str(folder / "server.py"))

    model.reply(ToolCall("1", "local_time", {}))
    model.reply(ToolCall("2", "book_table", {"guests": 2, "time": "19:00"}))
    async with server["agent"], hosted(server["app"]) as url:
        await page.goto(url)
        await say(page, "A table, please")
        await page.get_by_role("button", name="Approve").click()
        model.say("See you")
        await expect(page.get_by_text("See you")).to_be_visible()
        model.reply(" at **seven**.")
        await expect(page.locator("strong")).to_have_text("seven")
    assert "GMT" in model.requests[1].messages[-1].parts[0].text
