"""Files that hold secrets, which would go to the model's provider and into the log."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from treadle.errors import ConfigError

PRIVATE = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".pgpass"),
    *("*.pem", "*.key", "*.tfstate", "id_rsa", "id_ecdsa", "id_ed25519", ".ssh/*"),
    *(".git-credentials", ".git/config", ".aws/credentials", ".docker/config.json", ".kube/config"),
)
_SAMPLES = (".example", ".sample", ".template", ".pub")
_KEY = re.compile(rb'(\A\W{0,8}|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY')


class Private:
    def __init__(self, patterns: Sequence[str]) -> None:
        if isinstance(patterns, str) or not all(PurePath(it).parts for it in patterns):
            raise ConfigError(f"Files: `private` takes a list such as ['.env'], not {patterns!r}.")
        self._patterns = [pattern.lower() for pattern in patterns]

    def names(self, path: str) -> bool:
        plain = PurePath(path.lower())
        return plain.suffix not in _SAMPLES and any(map(plain.match, self._patterns))

    def holds_key(self, head: bytes) -> bool:
        """A private key goes by any name, as does the JSON of a service account."""
        return bool(self._patterns and b"PRIVATE KEY" in head and _KEY.search(head))
