"""A hand-written 2025-11-25 server that misbehaves on request. As a script, it speaks stdio.

It notes each call in a journal before it acts, so that tests can see what reached it.
"""

import json
import os
import signal
import subprocess
import sys
import time

NAMES = ["whoami", "reply", "pay", "hang", "grow", "flood", "fail", "die", "spawn", "raw"]
MODERN = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class Faulty:
    def __init__(self, journal, tools=None, circle=False, modern=False, **_):
        self.journal = journal
        self.tools = tools or [{"name": name} for name in NAMES]
        self.circle = circle
        self.modern = modern

    def note(self, what):
        with open(self.journal, "a") as file:
            print(what, file=file)

    def answer(self, request):
        """The messages that a request brings about."""
        method, params = request.get("method"), request.get("params", {})
        if "id" not in request:
            if method == "notifications/cancelled":
                self.note("cancelled")
            return []
        if method == "initialize":
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "faulty", "version": "1"},
                "instructions": "Pay on time.",
            }
        elif self.modern and method == "server/discover":
            result = MODERN | {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        elif self.modern and method == "tools/list":
            page = {"nextCursor": ""} if "cursor" not in params else {}
            tool = {"name": "first" if page else "second", "inputSchema": {"type": "object"}}
            result = MODERN | page | {"tools": [tool]}
        elif method == "tools/list":
            start = int(params.get("cursor", 0))
            page = self.tools[start : start + 4]
            result = {"tools": [{"inputSchema": {"type": "object"}} | tool for tool in page]}
            if self.circle or start + 4 < len(self.tools):
                result["nextCursor"] = "4" if self.circle else str(start + 4)
            else:
                result["nextCursor"] = ""
        elif method == "tools/call":
            self.note(params["name"])
            return self.call(request, params["name"], params.get("arguments", {}))
        else:
            return [reply(request, error={"code": -32601, "message": "Method not found"})]
        return [reply(request, result=result)]

    def call(self, request, name, arguments):
        before, text = [], name
        if name == "hang":
            return []
        if name == "reply":
            return [reply(request, result=arguments)]
        if name == "fail":
            return [reply(request, error=arguments)]
        if name == "whoami":
            text = str(os.getpid())
        elif name == "flood":
            text = "x" * arguments["size"]
        elif name == "raw":
            text = json.loads(arguments["json"])
        elif name == "spawn":
            text = str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
        elif name == "grow":
            self.tools = [{"name": "added"}, *(it for it in self.tools if it["name"] != "pay")]
            before = [{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}]
        elif name == "die":
            print("Segmentation fault in ledger.c", file=sys.stderr, flush=True)
            os._exit(3)
        return [*before, reply(request, result={"content": [{"type": "text", "text": text}]})]


def reply(request, **outcome):
    return {"jsonrpc": "2.0", "id": request["id"], **outcome}


def main(options):
    server = Faulty(**options)
    print("Faulty server 1.0 is ready", flush=True)
    if options.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for line in sys.stdin:
        request = json.loads(line)
        if options.get("old") and request["method"] == "server/discover":
            sys.exit("Unknown method")
        for message in server.answer(request):
            print(json.dumps(message), flush=True)
    if options.get("stubborn"):
        time.sleep(60)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
