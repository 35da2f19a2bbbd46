"""What a sandbox is shown of the machine outside the workspace, and what is hidden in that."""

import os
import sys
from collections.abc import Iterator, Sequence
from glob import glob
from pathlib import Path

from treadle.plugins.kit import reserved

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
_APPS = ("/usr/src", "/usr/app", "/usr/local/app")  # Where images keep an app and its secrets.
# Not all of /etc, which holds keys and passwords that the host's user may be able to read.
_SETTINGS = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf"),
    *("localtime", "os-release", "mime.types", "protocols", "services", "fonts", "java*"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "crypto-policies"),
)


def shown(folders: Sequence[Path], readable: Sequence[Path]) -> dict[Path, Path]:
    """The real path of each read-only mount. What lies in one of `folders` is in its copy."""
    mounts: dict[Path, Path] = {}
    settings = [path for pattern in _SETTINGS for path in glob(f"/etc/{pattern}")]
    for path in (*map(Path, (*_SYSTEM, *settings)), *sorted([*_python(), *readable])):
        real = path.resolve()
        is_inside = any(path.is_relative_to(it) or real.is_relative_to(it) for it in folders)
        is_shown = any(map(path.is_relative_to, mounts)) and not any(
            map(path.is_relative_to, _APPS)
        )
        if real.exists() and not (is_inside or is_shown):
            mounts[path] = real
    return mounts


def mount_options(mounts: dict[Path, Path], folders: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Bubblewrap's options for before those folders are mounted, and for after.

    Treadle's own files are covered wherever one of those mounts would show them.
    """
    before, after = [], []
    for path, real in mounts.items():
        before += ["--ro-bind-try", str(real), str(path)]
        own = {*(it.resolve() for it in reserved("hidden", real)), *map(Path, _APPS)}
        for inner in sorted(it for it in own if real in it.parents and own.isdisjoint(it.parents)):
            place = path / inner.relative_to(real)
            if any(map(place.is_relative_to, folders)):
                continue
            if os.path.isdir(inner):
                before += ["--tmpfs", str(place)]
                after += ["--remount-ro", str(place)]
            elif os.path.exists(inner):
                before += ["--ro-bind", os.devnull, str(place)]
    return before, after


def _python() -> Iterator[Path]:
    """The Python that runs this program, with its packages."""
    executable = Path(sys.executable)
    base = executable.parent / executable.readlink() if executable.is_symlink() else executable
    for prefix in sorted({Path(sys.prefix), Path(sys.base_prefix), base.parent.parent}):
        yield from (prefix / part for part in ("bin", "lib", "lib64", "pyvenv.cfg"))
