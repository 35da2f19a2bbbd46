"""What the check does to a cluster."""

import asyncio
import signal
import time
from collections import Counter

FROZEN_SECONDS = 14
OUTAGE_SECONDS = 12
"""Both are longer than a claim's lease, which is 10 s."""


class Faults:
    """Each strikes a worker that is inside a call, so that there is something to take over."""

    def __init__(self, cluster, workers, agent, ledger):
        self._cluster = cluster
        self._workers = workers
        self._agent = agent
        self._ledger = ledger
        self.struck = []
        """The process and the time of each kill and freeze."""
        self.done = Counter()
        self.no_zombie = asyncio.Event()
        """No worker that was taken over may yet finish a call."""
        self.no_zombie.set()

    async def inflict(self, seconds, kills):
        async def at(share, fault):
            await asyncio.sleep(share * seconds)
            await fault()
            self.done[fault.__name__] += 1

        plan = [((n + 0.3) / kills * 0.9, self.kill) for n in range(kills)]
        plan += [(0.25, self.freeze), (0.85, self.restart_postgres)]
        await asyncio.gather(*(at(share, fault) for share, fault in plan))

    async def kill(self):
        (await self._victim()).kill()
        self._workers += await self._cluster.workers(1, self._agent)

    async def freeze(self):
        worker = await self._victim()
        worker.process.send_signal(signal.SIGSTOP)
        self.no_zombie.clear()
        await asyncio.sleep(FROZEN_SECONDS)
        worker.process.send_signal(signal.SIGCONT)
        await worker.ready()
        await asyncio.sleep(2)
        self._workers.append(worker)
        self.no_zombie.set()

    async def restart_postgres(self, seconds=2):
        await asyncio.to_thread(self._cluster.postgres.stop, crash=True)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self._cluster.postgres.start)

    async def outage(self, sessions, resend):
        """Stop PostgreSQL for longer than the lease, while each session's first call is slow.

        No process dies. Another replica gets each client's `resend`, and may take the turn over
        while its worker is still in the call.
        """
        self._ledger.stalled.touch()
        self.no_zombie.clear()
        async with asyncio.timeout(120):
            while set(sessions) - {it.session for it in self._ledger.lines() if it.what == "begin"}:
                await asyncio.sleep(0.1)
        resends = asyncio.gather(*map(resend, sessions))
        await asyncio.sleep(0.5)
        await self.restart_postgres(OUTAGE_SECONDS)
        await asyncio.sleep(4)
        self._ledger.stalled.unlink()
        await asyncio.sleep(2)
        self.no_zombie.set()
        await resends
        self.done["outage"] += 1

    async def _victim(self):
        seen = len(self._ledger.lines())
        async with asyncio.timeout(60):
            while True:
                acting = {line.pid for line in self._ledger.lines()[seen:] if line.what == "effect"}
                seen = len(self._ledger.lines())
                if worker := next((it for it in self._workers if it.pid in acting), None):
                    self._workers.remove(worker)
                    self.struck.append((worker.pid, time.time()))
                    return worker
                await asyncio.sleep(0.02)
