"""Each principal's OAuth tokens, and the flow that gets them. No token enters a session's log."""

import asyncio
import os
import shutil
from hashlib import sha256
from pathlib import Path
from typing import Any

from mcp.client.oauth import (
    Challenge,
    FileOAuthStore,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthStore,
    UserAuth,
    authorize_in_browser,
)

from treadle.errors import ConfigError, ToolError
from treadle.plugins.kit import reserve
from treadle.plugins.mcp.remote import home

_LINK_SECONDS = 1800
_SESSION = "treadle"
"""The SDK ties a flow to one browser session. Here it is tied to the principal, in any browser."""


class Accounts:
    """Tokens by owner, which is a principal's id or, for runs that have none, `None`."""

    def __init__(
        self, tokens: str | os.PathLike[str] | OAuthStore | None, options: dict[str, Any]
    ) -> None:
        self._options: dict[str, Any] = {"client_name": "Treadle"} | options
        self._is_configured = bool(options)
        self._tokens = InMemoryOAuthStore() if tokens is None else tokens
        if isinstance(self._tokens, str | os.PathLike):
            self._tokens = Path(self._tokens).expanduser().absolute()
            reserve(self._tokens)
        try:
            self._app(None)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"MCP's `oauth`: {error}") from None

    def folder(self, owner: str | None) -> Path | None:
        """Where this owner's tokens are, and nobody else's, if they are on disk."""
        name = sha256((owner or "").encode()).hexdigest()
        return self._tokens / name if isinstance(self._tokens, Path) else None

    def auth(self, url: str, owner: str | None) -> UserAuth:
        return self._app(owner).auth(url, user_id=_user(owner))

    async def can_sign_in(self, url: str, challenge: str) -> bool:
        """Whether a server's 401 asks for OAuth, rather than for an API key."""
        if "resource_metadata" in challenge:
            return True
        try:
            issuer = (await self.auth(url, None).discover()).authorization_server
        except OAuthError:
            return False
        # With no metadata, the SDK guesses at endpoints. Only the app can know that they exist.
        return "response_types_supported" in issuer.model_dump() or self._is_configured

    async def finish(self, callback_url: str, owner: str | None) -> None:
        try:
            await self._app(owner).finish_authorization(
                callback_url, user_id=_user(owner), session_id=_SESSION
            )
        except OAuthError as error:
            raise ToolError(f"The sign-in failed: {error}") from None

    async def erase(self, urls: list[str], owner: str | None) -> None:
        for url in urls:
            await self.auth(url, owner).delete_tokens()
        if (folder := self.folder(owner)) and folder.exists():
            await asyncio.to_thread(shutil.rmtree, folder)

    def _app(self, owner: str | None) -> OAuthApp:
        folder = self.folder(owner)
        store: Any = FileOAuthStore(folder, encryption_key=None) if folder else self._tokens
        return OAuthApp(store=store, **self._options)


class SignIn:
    """One owner's sign-in to one server. It runs on the home loop."""

    def __init__(self, auth: UserAuth, challenge: Challenge | None) -> None:
        self._link: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.failure: ToolError | None = None
        """Why it came to nothing after the user had the link."""
        self.holder = home.hold(self._run(auth, challenge))

    async def link(self) -> str:
        return await asyncio.shield(self._link)

    async def _run(self, auth: UserAuth, challenge: Challenge | None) -> None:
        async def show(url: str) -> None:
            self._link.set_result(url)

        why = "it was stopped"
        try:
            if (await auth.get_settings()).redirect_uri:  # The app's own route finishes it.
                await show((await auth.start_authorization(challenge, session_id=_SESSION)).url)
            else:
                await authorize_in_browser(auth, challenge, open_url=show, timeout=_LINK_SECONDS)
        except OAuthError as error:
            why = str(error)
            if self._link.done() and error.reason != "expired":  # A stale link is just replaced.
                self.failure = ToolError(f"The sign-in failed: {why}")
        finally:
            if not self._link.done():
                self._link.set_exception(ToolError(f"Cannot sign in: {why}"))


def _user(owner: str | None) -> str:
    return owner or "(no principal)"
