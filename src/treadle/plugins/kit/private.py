"""What in a workspace is not the model's to touch: secrets, and code that this program imports."""

import os
import re
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from unicodedata import normalize

from treadle.errors import ConfigError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

PRIVATE = (
    *(".env", ".env.*", "*.env", "!*.env/"),  # A folder of that name is a virtual environment.
    *(".envrc", ".netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials", "*.tfstate"),
    *("*.tfstate.backup", "*.tfvars", "*.tfvars.json", ".dev.vars", ".dev.vars.*"),
    *("credentials.json", "client_secret*.json", "secrets.*", ".secrets", ".htpasswd"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.ppk", "*.kdbx"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "**/.ssh/*"),
    *("**/.git/config", "**/.aws/credentials", "**/.docker/config.json", "**/.kube/config"),
    *(".svn/", ".hg/", ".bzr/", ".jj/"),  # They hold every private file that was ever committed.
    *("!*.example", "!*.sample", "!*.template", "!*.pub"),
    # Installed packages cannot do without these.
    *("!cacert.pem", "!**/site-packages/**/secrets.*", "!**/node_modules/**/secrets.*"),
)
# What editors and people put around the name of a copy: `.env~`, `#.env#`, `.id_rsa.swp`.
_COPY = re.compile(r"#(.+)#|(.+?)(?:\.~\d+~|~|\.(?:bak|backup|old|orig|save|tmp|sw[a-p]|un~))")
_KEY = re.compile(rb'(\A\W{0,8}|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY')


class Private:
    """Files whose text must reach neither a provider nor the log. Patterns are as in .gitignore."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        if patterns == PRIVATE:  # These are sound, and compiling them would slow every start.
            return
        try:
            if isinstance(patterns, str) or not all(map(str.strip, patterns)):
                raise ValueError(patterns)
            self.names("")
        except (ValueError, TypeError, re.error):
            raise ConfigError(
                f"`private` takes a list such as ['.env', 'secrets/'], not {patterns!r}."
            ) from None

    def names(self, path: str) -> bool:
        """Whether it covers that path from the workspace's root, or what that is a backup of."""
        path = _plain(os.path.normpath(path))
        if self._spec.match_file(path):
            return True
        folder, _, name = path.replace(os.sep, "/").rpartition("/")
        if not (copy := _COPY.fullmatch(name)):
            return False
        original = copy[1] or copy[2]
        names = (original, original.removeprefix("."))  # Vim hides its swap files with a dot.
        return any(self._spec.match_file(f"{folder}/{it}") for it in names)

    def finds_key(self, path: str, head: bytes) -> bool:
        """Whether a file that begins so is a private key, which may go by any name.

        Only a `!` pattern of the user's own lets one through, as for the keys of a test.
        """
        if not (self.patterns and b"PRIVATE KEY" in head and _KEY.search(head)):
            return False
        match = self._spec.check_file(_plain(path))
        return match.index is None or match.include or self.patterns[match.index] in PRIVATE

    @cached_property
    def _spec(self) -> "GitIgnoreSpec":
        from pathspec import GitIgnoreSpec

        lines = [re.sub(r"^\./", "/", _plain(pattern)) for pattern in self.patterns]
        return GitIgnoreSpec.from_lines(lines, backend="re2")


def importable_in(workspace: Path) -> list[Path]:
    """The folders of `sys.path` in a workspace, except those of a Python that is installed there.

    A module that is put in one may be run by this program's next import.
    """
    prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
    installed = [prefix for prefix in prefixes if workspace in prefix.parents]
    return [
        folder
        for folder in map(Path, map(os.path.realpath, sys.path))
        if folder.is_relative_to(workspace) and not any(map(folder.is_relative_to, installed))
    ]


def _plain(text: str) -> str:
    """Patterns match only whole characters, and not across lines."""
    return normalize("NFC", text.casefold()).encode(errors="replace").decode().replace("\n", " ")
