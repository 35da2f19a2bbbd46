"""The `mcpServers` JSON, as the various clients save it."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from treadle.errors import ConfigError
from treadle.plugins.kit import is_key, reserve, unknown_name

_VARIABLE = re.compile(r"(?:\$\{(?:env:)?|\{env:)([\w:.-]+?)(?::-([^}]*))?\}")
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/|(/\*.*)", re.S)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")
_HEADER = re.compile(r"[!#-'*+.^-`|~\w-]+\n[ -~]*", re.ASCII)
_SECRET_NAME = re.compile(r"key|token|secret|pass|auth|credential|dsn|ur[il]", re.I)
SHORTEST_SECRET = 6
_UNNAMED = 'Give each MCP server a name: {"mcpServers": {"NAME": {...}}}.'
_KEYS = {
    **{key: key for key in ("command", "args", "env", "cwd", "url", "headers", "type")},
    **{key: key for key in ("disabled", "enabled")},
    **dict.fromkeys(("serverurl", "httpurl"), "url"),
    **dict.fromkeys(("transport", "transporttype"), "type"),
    **dict.fromkeys(("tools", "includetools", "enabledtools"), "include"),
    **dict.fromkeys(("excludetools", "disabledtools"), "exclude"),
    "environment": "env",
    "envfile": "env_file",
}


class Server(msgspec.Struct, kw_only=True):
    name: str
    type: str = ""
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    env_file: str = ""
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    include: list[str] = msgspec.field(default_factory=lambda: ["*"])
    exclude: list[str] = []
    secrets: list[str] = []
    """All that may be one, which errors and logs do not show."""
    keys: list[str] = []
    """Those that surely are, which even a result does not show."""

    def __repr__(self) -> str:
        return f"MCP server {self.name!r}"

    def scrub(self, text: str, *, keys_only: bool = False) -> str:
        """Servers and libraries quote what they were given."""
        for secret in self.keys if keys_only else self.secrets:
            text = text.replace(secret, "[hidden]")
        return text


def read_servers(
    source: str | os.PathLike[str] | Mapping[str, Any],
) -> tuple[list[Server], dict[str, str]]:
    """The servers, and why each entry that cannot be used is left out."""
    folder = Path.cwd()
    if isinstance(source, Mapping):
        document: Any = source
    elif not isinstance(source, str | os.PathLike) or re.match(r"https?:/|\s*\{", str(source)):
        raise ConfigError('MCP takes the path of a JSON file, or a dict such as {"docs": URL}.')
    else:
        path = Path(source).expanduser().absolute()
        reserve(path)
        document = _read_file(path)
        # The texts of some other JSON file must not be taken for commands.
        if _entries(document) is document and str in map(type, document.values()):
            raise ConfigError(f'{path} has no "mcpServers". Put the servers under that key.')
        # .vscode/mcp.json and .cursor/mcp.json speak of the project that holds them.
        folder = path.parents[1] if path.parent.name in (".vscode", ".cursor") else path.parent
    servers: dict[str, Server] = {}
    left_out: dict[str, str] = {}
    for name, entry in _entries(document).items():
        if not str(name).strip():
            raise ConfigError(_UNNAMED)
        try:
            server = _server(str(name), entry, folder)
        except (ConfigError, ValueError, OSError, RecursionError) as error:
            left_out[_name(str(name))] = f"MCP server {name!r}: {error}"
            continue
        if server and servers.setdefault(server.name, server) is not server:
            raise ConfigError(f"Two MCP servers are named {server.name!r}. Rename one.")
    if left_out and not servers:
        raise ConfigError("\n".join(left_out.values()))
    return list(servers.values()), left_out


def _name(written: str) -> str:
    """A dot in a name would let `tools:a.*` grant the tools of a server named `a.b`."""
    return re.sub(r"[^\w-]", "_", written.strip())


def _read_file(path: Path) -> Any:
    def blank(match: re.Match[str]) -> str:  # Errors keep their line and column.
        return match[0] if match.lastindex else re.sub(r"[^\n]", " ", match[0])

    try:
        text = _LAST_COMMA.sub(blank, _COMMENT.sub(blank, path.read_text(encoding="utf-8-sig")))
        return json.loads(text, object_pairs_hook=_once_each, parse_float=str)  # 3.10 is not 3.1.
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read MCP servers from {path} as UTF-8 JSON: {error}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice. Keep one.")
    return found


def _entries(document: Any) -> Mapping[Any, Any]:
    if not isinstance(document, Mapping) or _is_server(document):
        raise ConfigError(_UNNAMED)
    parts = {_plain(key): value for key, value in document.items()}
    for key in ("mcpservers", "servers", "mcp"):
        if not isinstance(inner := parts.get(key), Mapping):
            continue
        if not _is_server(inner):
            return _entries(inner) if key == "mcp" else inner
        if key != "mcp":  # That one is a likely name for a server.
            raise ConfigError(_UNNAMED)
    return document


def _is_server(value: Mapping[Any, Any]) -> bool:
    keys = {_KEYS.get(_plain(key)) for key, it in value.items() if not isinstance(it, Mapping)}
    return bool(keys & {"command", "url"})


def _plain(key: object) -> str:
    return re.sub(r"[\s_-]", "", str(key)).lower()


def _server(name: str, entry: Any, folder: Path) -> Server | None:
    fields = _fields(entry)
    off = msgspec.convert(fields.pop("disabled", False), bool, strict=False)
    if off or not msgspec.convert(fields.pop("enabled", True), bool, strict=False):
        return None
    if isinstance(words := fields.get("command"), list | tuple) and words:
        if not isinstance(args := fields.get("args", ()), list | tuple):
            raise ConfigError("its `args` must be a list.")
        fields |= {"command": words[0], "args": [*words[1:], *args]}
    used: dict[str, str] = {}
    fields = _expanded(fields, folder, used) | {"name": _name(name)}
    server = msgspec.convert(fields, Server)
    server.command, server.url = server.command.strip(), server.url.strip()
    if bool(server.command) == bool(server.url):
        raise ConfigError("give it either a `command` or a `url`.")
    if _plain(server.type) not in ("", "stdio", "local", "http", "streamablehttp", "remote", "sse"):
        raise ConfigError("its `type` is not supported. Use stdio, http or sse.")
    secrets = _settle_url(server) if server.url else _settle_command(server, folder)
    secrets += [value for key, value in (used | server.env).items() if _SECRET_NAME.search(key)]
    long_enough = {secret for secret in secrets if len(secret) >= SHORTEST_SECRET}
    server.secrets = sorted(long_enough, key=len, reverse=True)
    named = used | server.env | server.headers | dict(parse_qsl(urlsplit(server.url).query))
    bare = {name: value.rpartition(" ")[2] for name, value in named.items()}  # Without "Bearer"
    server.keys = [value for name, value in bare.items() if is_key(name, value)]
    return server


def _fields(entry: Any) -> dict[str, Any]:
    if isinstance(entry, str):
        return {"url" if re.match(r"\s*\w+://", entry) else "command": entry}
    if not isinstance(entry, Mapping):
        raise ConfigError("give it a URL, a command, or an object that has one of them.")
    # Other clients keep settings of their own here, so only a near miss is a mistake.
    for key in entry:
        if _plain(key) not in _KEYS and get_close_matches(_plain(key), _KEYS, cutoff=0.85):
            raise ConfigError(unknown_name("key", str(key), _KEYS))
    known = [(_KEYS.get(_plain(key)), value) for key, value in entry.items() if value is not None]
    return _once_each([(key, value) for key, value in known if key])


def _expanded(value: Any, folder: Path, used: dict[str, str]) -> Any:
    def variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name in ("workspaceFolder", "userHome"):
            return str(Path.home() if name == "userHome" else folder)
        if name not in os.environ and default is None:
            raise ConfigError(f"{match[0]} is not set. Name an environment variable that is.")
        used[name] = os.environ.get(name) or default or ""
        return used[name]

    if isinstance(value, Mapping):
        return {key: _expanded(it, folder, used) for key, it in value.items() if it is not None}
    if isinstance(value, list | tuple):
        return [_expanded(item, folder, used) for item in value]
    if isinstance(value, str):
        return _VARIABLE.sub(variable, value)
    if isinstance(value, int | float):
        return json.dumps(value)
    return None if value is None else str(value)


def _settle_command(server: Server, folder: Path) -> list[str]:
    server.cwd = str(folder / os.path.expanduser(server.cwd))
    program = os.path.expanduser(server.command)
    is_program = shutil.which(program) or os.path.exists(os.path.join(server.cwd, program))
    if not is_program and not server.args:
        program, *server.args = _words(program)
    server.command = os.path.expanduser(program)
    server.args = list(map(_at_home, server.args))
    server.env = {key: _at_home(value) for key, value in server.env.items()}
    _reserve_code(server)
    if server.env_file:
        from dotenv import dotenv_values

        reserve(folder / os.path.expanduser(server.env_file))
        with (folder / os.path.expanduser(server.env_file)).open(encoding="utf-8-sig") as file:
            saved = dotenv_values(stream=file)
        server.env = {key: it for key, it in saved.items() if it is not None} | server.env
    words = [program, server.cwd, *server.args, *server.env, *server.env.values()]
    if not program or b"\0" in os.fsencode("".join(words)) or "=" in "".join(server.env):
        raise ConfigError("its command is empty, a text holds NUL, or a name in `env` holds =.")
    flags = re.findall(r"^(-[\w-]+)[=\n](?!-)(.+)", "\n".join(server.args), re.M)
    passwords = re.findall(
        r"://[^:/\s]*:([^@/\s]+)@", " ".join([*server.args, *server.env.values()])
    )
    return passwords + [value for flag, value in flags if _SECRET_NAME.search(flag)]


def _at_home(word: str) -> str:
    """As a shell reads `~/notes`. The `~` of a version such as `~1.2` stays."""
    return os.path.expanduser(word) if word[:2] in ("~", "~/", "~\\") else word


def _words(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.sep == "\\":
        lexer.escape = ""
    return list(lexer)


def _settle_url(server: Server) -> list[str]:
    try:
        url = urlsplit(server.url)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:  # Its text can quote the password.
        is_valid = False
    if not is_valid:
        raise ConfigError("its `url` must have the form https://HOST/PATH.")
    server.headers = {name.strip(): value.strip() for name, value in server.headers.items()}
    secrets = [url.password or url.username or "", url.query]
    secrets += [value for _, value in parse_qsl(url.query)]
    secrets += [part for part in url.path.split("/") if len(part) >= 20]  # Some hosts' keys.
    for name, value in server.headers.items():
        if not _HEADER.fullmatch(f"{name}\n{value}"):
            raise ConfigError(f"the header {name.partition(':')[0]!r} must be one line of ASCII.")
        secrets += [value, value.rpartition(" ")[2]]
    return secrets


def _reserve_code(server: Server) -> None:
    """The next start runs a server's files unasked, so a model must not change them."""
    for path in (os.path.join(server.cwd, word) for word in (server.command, *server.args)):
        if os.path.isfile(path):
            reserve(path, kind="program")
            if path.endswith(".py"):
                reserve(os.path.dirname(path), kind="modules")
    if "-m" in server.args and "python" in os.path.basename(server.command):
        reserve(server.cwd, kind="modules")  # Python then imports from there first.
