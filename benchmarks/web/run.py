"""Load on one `treadle serve` process with SQLite: `python -m benchmarks.web.run`.

This process plays both the provider and the clients, so a delta's lag is read off one clock:
from the provider's write to the client's read. The last line is JSON. It needs Linux's /proc.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.web.browsing import chromium, say
from tests.web.hosting import serving
from treadle import Agent, Principal, ScriptedModel

RATE = 20
MODEL = "gpt-4o"  # It has a list price, so the server loads the price list as it would in use.
# The window is wide enough that the long session is not compacted.
AGENT = f"from treadle import *\nagent = Agent(Model({MODEL!r}, context_window=2_000_000))"
WORDS = "the order was charged twice because checkout retried without a key and so we refund it"


def sentence(rng):
    words = rng.choices(WORDS.split(), k=rng.randint(6, 16))
    words[2] = rng.choice(["{}", "**{}**", "`{}`"]).format(words[2])
    return " ".join(words).capitalize() + "."


SHAPES = {
    "prose": lambda rng: " ".join(sentence(rng) for _ in range(4)) + "\n\n",
    "list": lambda rng: f"- {sentence(rng)}\n",
    "code": lambda rng: f"total = charge(order, {rng.randint(1, 999)})  # {rng.choice(WORDS)}\n",
}


def reply_text(shape, length, seed):
    rng, text = random.Random(seed), "```python\n" if shape == "code" else ""
    while len(text) < length:
        if shape == "mixed":
            prose, items, code = (SHAPES[name] for name in SHAPES)
            text += f"{prose(rng)}{items(rng)}{items(rng)}\n```python\n{code(rng)}```\n\n"
        else:
            text += SHAPES[shape](rng)
    return text[: length - 1] + "."


class Provider:
    """Streams the reply that a message names, at 20 deltas a second."""

    def __init__(self):
        self.replies = {}

    def plan(self, text, size):
        key, written = f"reply {len(self.replies)}", deque()
        self.replies[key] = text, size, written
        return key, written

    async def handle(self, request):
        text, size, written = self.replies[(await request.json())["messages"][-1]["content"]]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        def event(delta, finish=None, **more):
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            return f"data: {json.dumps({'model': MODEL, 'choices': choices, **more})}\n\n".encode()

        began = time.monotonic()
        for number, at in enumerate(range(0, len(text), size)):
            await asyncio.sleep(began + number / RATE - time.monotonic())
            written.append((min(at + size, len(text)), time.monotonic()))
            await response.write(event({"content": text[at : at + size]}))
        usage = {"prompt_tokens": 20, "completion_tokens": len(text) // 4}
        await response.write(event({}, "stop", usage=usage) + b"data: [DONE]\n\n")
        return response


async def chat(http, provider, text, size, delay=0.0):
    """Give each delta's lag, the bytes received, and whether all text came, in order."""
    await asyncio.sleep(delay)
    key, written = provider.plan(text, size)
    async with http.post("/api/sessions", json={"text": key}) as response:
        session = (await response.json())["session"]
    lags, received, shown, faithful = [], 0, "", True
    async with http.get(f"/api/sessions/{session}/events") as response:
        async for line in response.content:
            received += len(line)
            if not line.startswith(b"data: "):
                continue
            patch, now = json.loads(line[6:]), time.monotonic()
            change = patch.get("text", {})
            shown = change.get("set") or shown + change.get("add", "")
            for _, message in patch.get("messages", ()):
                shown = message["text"] if message["role"] == "assistant" else shown
            faithful &= text.startswith(shown)
            while written and written[0][0] <= len(shown):
                lags.append(now - written.popleft()[1])
            if patch.get("phase") in ("complete", "error"):
                break
    return lags, received, faithful and shown == text


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def many_chats(http, provider, pid, chats, seconds):
    size = 5
    texts = [reply_text("mixed", seconds * RATE * size, seed) for seed in range(chats)]
    load, cpu, began = os.getloadavg()[0], cpu_seconds(pid), time.monotonic()
    done = await asyncio.gather(
        *(chat(http, provider, text, size, 2 * n / chats) for n, text in enumerate(texts))
    )
    cpu, took = cpu_seconds(pid) - cpu, time.monotonic() - began
    lags = [lag for own, _, _ in done for lag in own]
    percentiles = statistics.quantiles(lags, n=100)
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return {
        "chats": chats,
        "deltas": len(lags),
        "chats_with_lost_text": sum(not whole for _, _, whole in done),
        "lag_p50_ms": round(percentiles[49] * 1000),
        "lag_p99_ms": round(percentiles[98] * 1000),
        "lag_max_ms": round(max(lags) * 1000),
        "peak_mb": round(int(peak) * 1024 / 1e6),
        "cores_used": round(cpu / took, 2),
        "cpu_us_per_delta": round(cpu / len(lags) * 1e6),
        "load_before": round(load, 1),
        "load_after": round(os.getloadavg()[0], 1),
    }


async def bytes_per_character(http, provider):
    cases = [(shape, length) for shape in SHAPES for length in (2000, 8000, 32000)]
    done = await asyncio.gather(*(chat(http, provider, reply_text(*c, 0), 80) for c in cases))
    assert all(whole for _, _, whole in done)
    return {f"{s} {n}": round(own[1] / n, 1) for (s, n), own in zip(cases, done, strict=True)}


async def write_long_session(store, messages):
    model = ScriptedModel(*(reply_text("mixed", 800, seed) for seed in range(messages // 2)))
    async with Agent(model, store=store) as agent:
        for number in range(messages // 2):
            await agent.run(f"Question {number}", session="long", principal=Principal("owner"))


async def long_session(provider, link):
    """Open it in Chromium, and time the frames that are drawn while a reply streams."""
    async with chromium() as browser:
        page = await browser.new_page()
        began = time.monotonic()
        await page.goto(link.replace("#", "?session=long#"))
        await page.wait_for_selector(".assistant:last-child")
        opened = time.monotonic() - began
        await say(page, provider.plan(reply_text("mixed", 2000, 0), 20)[0])
        await page.wait_for_selector("#draft .markdown p")
        gaps = await page.evaluate("""async () => {
            const gaps = [], next = () => new Promise(requestAnimationFrame);
            for (let last = await next(); gaps.length < 200; last += gaps.at(-1)) {
                gaps.push(await next() - last);
            }
            return gaps;
        }""")
        await page.wait_for_selector("body[data-phase=complete]")
    p95 = statistics.quantiles(gaps, n=20)[18]
    return {"open_ms": round(opened * 1000), "frame_p95_ms": round(p95)}


async def main(chats, seconds, only_load):
    provider = Provider()
    runner = web.ServerRunner(web.Server(provider.handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench.py").write_text(AGENT)
        store, base_url = f"{folder}/chats.db", f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        options = ("--port", 0, "--store", store, "--base-url", base_url)
        async with serving("bench:agent", *options, cwd=folder) as (server, link):
            url, token = link.split("/#token=")
            async with aiohttp.ClientSession(
                url,
                headers={"authorization": f"Bearer {token}"},
                connector=aiohttp.TCPConnector(limit=0),
                raise_for_status=True,
                read_bufsize=2**20,
            ) as http:
                await chat(http, provider, "A first reply loads the price list.", 5)
                report = await many_chats(http, provider, server.pid, chats, seconds)
                if not only_load:
                    report["bytes_per_character"] = await bytes_per_character(http, provider)
                    await write_long_session(store, 1000)
                    report["session_of_1000"] = await long_session(provider, link)
    await runner.cleanup()
    print(json.dumps(report))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=200)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--only-load", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
