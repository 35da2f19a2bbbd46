import asyncio
import gc
import tracemalloc

import pytest

from treadle import Agent, Image, ModelAdapter
from treadle.runtime.session import runners


class Quiet(ModelAdapter):
    async def stream(self, request):
        yield "Seen."


@pytest.mark.parametrize("at_once", [False, True])
async def test_idle_sessions_are_kept_only_up_to_a_size(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(runners, "_KEPT_BYTES", 1_000_000)
    async with Agent(Quiet(), store=tmp_path / "log.db") as agent:

        async def run(n):
            await agent.run(["Look", Image(bytes([n]) * 400_000)], session=f"s{n}")

        await run(99)
        tracemalloc.start()
        try:
            if at_once:
                await asyncio.gather(*map(run, range(30)))
            for n in range(0 if at_once else 30):
                await run(n)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held < 4_000_000
        assert len((await agent.session("s0").state()).history) == 2
