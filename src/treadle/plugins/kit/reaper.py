"""Runs one program, and sees to it that nothing which the program started outlives it.

This is a process of its own, so that it can clean up after a host that was killed. Its arguments
are the host's process id, a socket that the host shuts to stop it (or ""), and the program.
It starts for every command, so it imports little.
"""

import os
import select
import sys
import time

assert sys.platform != "win32"
TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # `signal` adds only enums, which cost a quarter of the start-up.

_PR_SET_CHILD_SUBREAPER = 36
_SETTLING_SECONDS, _GRACE_SECONDS = 0.05, 0.5
_LINUX = sys.platform == "linux"


def main(host: int, lifeline: str, program: list[str]) -> int:
    lifelines = []
    if lifeline:  # The copy has a number that is low enough for `select`, and is not inherited.
        lifelines.append(os.dup(int(lifeline)))
        os.close(int(lifeline))
    if _LINUX:
        import ctypes

        # Orphans become our children, so neither `setsid` nor a double fork gets away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    child = start(program)
    os.closerange(0, 2)  # So that the host can tell when the program closes them.
    codes: dict[int, int] = {}
    # A fork of the host holds the socket open, so the host itself is watched too.
    while child not in codes and os.getppid() == host:
        ready = select.select([*lifelines, signals], [], [], 0.5)[0]
        if ready and (ready != [signals] or set(os.read(signals, 4096)) != {signal.SIGCHLD}):
            break
        codes.clear()
        reap(codes)
    end_all(child, codes)
    code = codes.get(child, -signal.SIGKILL)
    return 128 - code if code < 0 else code


def start(program: list[str]) -> int:
    """Run a program in a session of its own, which `posix_spawn` cannot do on conda's Python."""
    if child := os.fork():
        return child
    try:
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        os.execv(program[0], program)
    except OSError as error:
        print(f"Cannot run {program[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def reap(codes: dict[int, int]) -> bool:
    """Note the exit codes of the children that have ended. Return whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def end_all(child: int, codes: dict[int, int]) -> None:
    # After its command, a sandbox ends by itself. That spares a look at every process there is.
    settled = time.monotonic() + _SETTLING_SECONDS
    while child in codes and reap(codes) and time.monotonic() < settled:
        time.sleep(0.001)
    began = time.monotonic()
    if reap(codes):
        # Bubblewrap would take its whole sandbox down at once, with no time to tidy up.
        send(signal.SIGTERM, [pid for pid, name in tree(child).items() if name != b"bwrap"])
    # What runs as another user cannot be killed, so this does not wait for ever.
    while reap(codes) and (waited := time.monotonic() - began) < 10:
        if waited > _GRACE_SECONDS:
            send(signal.SIGKILL, list(tree(child)))
        time.sleep(0.002)
    if not _LINUX:
        send(signal.SIGKILL, [-child])


def tree(child: int) -> dict[int, bytes]:
    """The id and name of each descendant, parents first. Off Linux, the child's process group."""
    if not _LINUX:
        return {-child: b""}
    children: dict[int, dict[int, bytes]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                name, _, fields = file.read().partition(b"(")[2].rpartition(b")")
            children.setdefault(int(fields.split()[1]), {})[int(pid)] = name
        except (OSError, IndexError):
            continue  # It has just ended.
    found: dict[int, bytes] = {}
    parents = [os.getpid()]
    while parents:
        below = children.pop(parents.pop(), {})
        found |= below
        parents += below
    return found


def send(number: int, pids: list[int]) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
