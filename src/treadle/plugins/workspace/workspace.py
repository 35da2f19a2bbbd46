"""The `Workspace`: which folder a call works in, and how long that is kept."""

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from treadle.errors import ConfigError, ToolError
from treadle.plugins.kit import (
    OPERATOR,
    PRIVATE,
    Private,
    call_maybe_async,
    note_kept,
    open_record,
    reserve,
    uninterrupted,
)
from treadle.plugins.workspace.executor import Executor
from treadle.plugins.workspace.gate import Gate
from treadle.plugins.workspace.mirror import size_of
from treadle.plugins.workspace.own import OwnFolder
from treadle.plugins.workspace.survey import Survey
from treadle.runtime import Host, Session, Turn
from treadle.sessions import SessionState, Store
from treadle.tools import Context
from treadle.types import PluginEvent, Principal

_users: dict[Path, str] = {}
"""Whose each folder is. It spans this process's agents, which may have no store."""


class Workspace:
    """Where `Shell` and `Files` work. Give both the same one.

    Args:
        folder: The folder to work in or, with `per`, the one that each workspace starts from.
        per: Give each session, or each principal, a workspace of its own. `folder` stays as it is.
        shared: Let different principals use `folder` itself. Otherwise it is the first one's.
        owner: The id of the principal whose `folder` is from now on, with the files in it.
        home: Where the workspaces of `per` are kept. By default it is in Treadle's data folder.
        private: Files that hold secrets, as in .gitignore. By default .env files and keys.
        disk: The most bytes that a workspace may hold, for commands to work in it.
        executor: Runs the commands elsewhere. The file tools then act there too.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        per: Literal["session", "principal"] | None = None,
        shared: bool = False,
        owner: str | None = None,
        home: str | os.PathLike[str] | None = None,
        private: Sequence[str] = PRIVATE,
        disk: int = 10_000_000_000,
        executor: Executor | None = None,
    ) -> None:
        from platformdirs import user_data_path

        self.folder = Path(folder).expanduser().resolve()
        if not (executor or self.folder.is_dir()):
            raise ConfigError(f"There is no folder {self.folder}. Create the workspace first.")
        if per not in (None, "session", "principal"):
            raise ConfigError(f'Workspace: `per` is "session" or "principal", not {per!r}.')
        if not isinstance(shared, bool) or (shared and per):
            raise ConfigError("Workspace: `shared` is True or False, and does not go with `per`.")
        if owner is not None and (shared or per or not isinstance(owner, str)):
            raise ConfigError("Workspace: `owner` is a principal's id, with no `per` or `shared`.")
        if home is not None and (executor or not per):
            raise ConfigError("Workspace: `home` needs `per`, and no executor.")
        if not (isinstance(disk, int) and disk > 0):
            raise ConfigError(f"Workspace: `disk` is a positive number of bytes, not {disk!r}.")
        self.per, self.shared, self.disk, self.executor = per, shared, disk, executor
        self.private = Private(private)
        self._given_to = None if owner is None else _digest("principal", owner)
        data = user_data_path("treadle", appauthor=False)
        usual = data / "workspaces" / _digest(str(self.folder))
        self._home = Path(home or usual).expanduser().resolve()
        config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "treadle")
        reserve(data, config, self._home)
        self.gate = partial(Gate, self.folder, self.private, Survey(self.folder, self.private))
        """Makes the judge of the folder, as it is now."""
        self._turns: Counter[str] = Counter()

    async def of(self, owner: Session[Any] | Principal | str) -> OwnFolder:
        """The workspace of a session, or of a principal or its id."""
        if not self.per or self.executor:
            raise ConfigError("Only a Workspace with `per`, and no executor, keeps folders.")
        if isinstance(owner, Session):
            return self._own(self._name(await owner.state()))
        if self.per == "session":
            raise ConfigError("These workspaces belong to sessions. Give agent.session(id).")
        return self._own(_digest("principal", owner if isinstance(owner, str) else owner.id))

    def setup(self, host: Host) -> None:
        """`Shell` and `Files` call this."""
        if self.per and not self.executor:
            host.around_turn(self._tidy_around)

    def own_gate(self, path: Path) -> Gate:
        """The judge of an owner's folder, from which this program imports nothing."""
        return Gate(self.folder, self.private, None, copy=path, guard_imports=False)

    def require_room(self) -> None:
        """Refuse a folder that is too large to be copied."""
        if size_of(self.folder, self.disk) > self.disk:
            raise ToolError(
                f"{self.folder} holds more than {self.disk:,} bytes, and commands work on a copy "
                "of it. The user can choose a smaller folder, or raise Workspace(disk=...)."
            )

    async def enter(self, context: Context) -> str:
        """The name of the caller's own workspace, which is ready and logged; or "" for `folder`."""
        turn = Turn.of(context).lineage[-1]  # A sub-agent shares its parent's workspace.
        if not self.per:
            if (user := context.principal) and not (self.shared or user.claims.get(OPERATOR)):
                await self._require_only_user(turn.shared_store, _digest("principal", user.id))
            return ""
        name = self._name(turn.state)
        home = None if self.executor else self._own(name).home
        owned = self.per == "principal" and _owner(turn.state)
        record = {"name": name, "per": "principal" if owned else "session"}
        record |= {"path": str(home)} if home else {}
        # Logged first, so that no folder is ever kept that the log does not name.
        if turn.state.plugin_data.get("workspace") != record:
            if home and (owned or turn.caller.can_wait):
                session = None if owned else turn.session
                await note_kept(turn.shared_store, _owner(turn.state), home, session=session)
            await turn.record(PluginEvent("workspace", record))
        if home and not home.exists():
            await uninterrupted(call_maybe_async(self._seed, name))
        return name

    def path_of(self, name: str) -> Path:
        """The folder that `enter` named."""
        return self._own(name).path if name else self.folder

    async def _require_only_user(self, store: Store, user: str) -> None:
        """The record has no owner, since the files stay when their principal is erased."""
        if self.folder not in _users or self._given_to not in (None, _users[self.folder]):
            record = await open_record(store, "workspace", _digest(str(self.folder)))
            event = PluginEvent("user", self._given_to or user)
            await record.append_if(lambda state: [] if state.plugin_data else [event])
            if self._given_to not in (None, record.state.plugin_data["user"]):
                await record.append([event], durable=True)
            if self._given_to or self.folder not in _users:
                _users[self.folder] = record.state.plugin_data["user"]
        if _users[self.folder] != user:
            raise ToolError(
                "This workspace is another user's. The app can give each user their own, with "
                'Workspace(folder, per="principal"), hand this one over, with owner=, or let all '
                "use it, with shared=True."
            )

    def _own(self, name: str) -> OwnFolder:
        return OwnFolder(self._home / name, self.own_gate)

    def _name(self, state: SessionState) -> str:
        if self.per == "principal" and (owner := _owner(state)):
            return _digest("principal", owner)
        # Not the session's id, which another store may use too, or a later session.
        return _digest("session", state.started.id if state.started else "")

    def _seed(self, name: str) -> None:
        self.require_room()
        self._own(name).seed(self.gate(), self.disk)

    async def _tidy_around(self, turn: Turn, run: Callable[[], Awaitable[None]]) -> None:
        """Remove the workspace of a run with no session, once that has ended."""
        top = turn.lineage[-1]
        if top.caller.can_wait or (self.per == "principal" and _owner(top.state)):
            return await run()
        name = self._name(top.state)
        self._turns[name] += 1
        try:
            await run()
        finally:
            self._turns[name] -= 1
            if not self._turns[name]:
                del self._turns[name]
                await uninterrupted(self._own(name).remove())


def as_workspace(
    plugin: str, given: str | os.PathLike[str] | Workspace, private: Sequence[str], **more: Any
) -> Workspace:
    """The workspace that a plugin's own arguments describe."""
    if not isinstance(given, Workspace):
        try:
            return Workspace(given, private=private, **more)
        except ConfigError as error:
            raise ConfigError(f"{plugin}: {error}") from None
    if private != PRIVATE or any(more.values()):
        raise ConfigError(f"{plugin}: give `private`, `shared` and `executor` to the Workspace.")
    return given


def _owner(state: SessionState) -> str | None:
    return state.started.owner if state.started else None


def _digest(*words: str) -> str:
    return sha256(ascii(words).encode()).hexdigest()[:32]
