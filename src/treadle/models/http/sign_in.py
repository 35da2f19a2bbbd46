"""Credentials that expire. Each cloud's library finds and renews its own, off the event loop."""

import os
import re
import time
from abc import abstractmethod
from collections.abc import Mapping
from datetime import UTC
from inspect import iscoroutinefunction
from typing import Any

from treadle.concurrency.threads import Job, Pool, Worker
from treadle.errors import ConfigError, ModelError, needs_extra
from treadle.models.http.auth import Auth

Headers = Mapping[str, str]
_MARGIN = 120  # A token is renewed this many seconds before it expires.


class CloudAuth(Auth):
    """Holds a token, and renews it once for all the requests that wait, on any event loop."""

    _key = "api_key="

    def __init__(self, credentials: Any = None) -> None:
        self._given = self._source = credentials
        self._outcome: Any = None
        self._fetches, self._until = 0, 0.0
        self._has_failed = False
        self._thread = Pool(Worker, 1)

    @abstractmethod
    def _fetch(self) -> tuple[Any, float]:
        """A token, and the time until which it serves. With no `_source`, find the default."""

    async def token(self) -> Any:
        """The token in hand, or the next one."""
        if time.time() >= self._until:
            asked_after = self._fetches
            await self._thread.run(Job(lambda _: self._renew(asked_after), writes=False))
        if isinstance(outcome := self._outcome, ConfigError):
            raise ConfigError(f"{outcome} Or give a key, with {self._key}.") from outcome
        if isinstance(outcome, Exception):
            raise ModelError(f"Signing in failed: {outcome}", retryable=True) from outcome
        return outcome

    def _renew(self, asked_after: int) -> None:
        if self._fetches == asked_after:  # Otherwise a request ahead in the line has done it.
            if self._has_failed:  # Defaults are found again: a person may have signed in anew.
                self._source = self._given
            try:
                self._outcome, self._until = self._fetch()
            except Exception as error:
                self._outcome = error
            self._has_failed = isinstance(self._outcome, Exception)
            self._fetches += 1

    async def sign(self, method: str, url: str, headers: Headers, body: bytes) -> Headers:
        return dict(await self.token())

    def refused(self, headers: Headers) -> None:
        # A late refusal of an older token must not discard its successor.
        if time.time() < self._until and self._is_in(headers):
            self._has_failed, self._until = True, 0

    def _is_in(self, headers: Headers) -> bool:
        return bool(self._outcome.items() <= headers.items())


class AwsAuth(CloudAuth):
    """Signs with SigV4, as the boto3 or botocore session that it is given, or the default one."""

    service = "bedrock"
    _key = "AWS_BEARER_TOKEN_BEDROCK"

    def region(self) -> str:
        """The given session's, else `AWS_REGION`, else botocore's. It may read files."""
        named = os.environ.get("AWS_REGION", "").strip()
        if self._given or not named:
            session = self._session()
            own = getattr(session, "_session", session)  # boto3 wraps botocore's.
            named = own.get_config_variable("region") or named
        if not named:
            raise ConfigError("Bedrock needs a region. Set AWS_REGION.")
        return named

    def _session(self) -> Any:
        with needs_extra("bedrock"):
            from botocore.session import Session
        self._source = session = self._source or Session()
        return session

    def _fetch(self) -> tuple[Any, float]:
        if (credentials := self._session().get_credentials()) is None:
            raise ConfigError("Bedrock needs AWS credentials.")
        # Asked for them, botocore renews credentials that have under ten minutes left.
        return credentials.get_frozen_credentials(), time.time() + 60

    async def sign(self, method: str, url: str, headers: Headers, body: bytes) -> Headers:
        credentials = await self.token()
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        in_host = re.match(r"https://[^/]*?\.([a-z]+(-[a-z]+)+-\d+)\.", url)
        request = AWSRequest(method, url, dict(headers), body)
        region = in_host[1] if in_host else self.region()
        SigV4Auth(credentials, self.service, region).add_auth(request)
        return dict(request.headers)

    def _is_in(self, headers: Headers) -> bool:
        return f"={self._outcome.access_key}/" in headers.get("Authorization", "")


class GoogleAuth(CloudAuth):
    """Sends the token of the google-auth credentials that it is given, or of the default ones."""

    project: str | None = None
    """That of the credentials, once they have given a token."""

    def _fetch(self) -> tuple[Any, float]:
        with needs_extra("vertex"):
            from google.auth import credentials, default, exceptions
            from google.auth.transport.requests import Request
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        if self._source is None:
            try:
                self._source, self.project = default(scopes)
            except exceptions.DefaultCredentialsError as error:
                raise ConfigError(f"Vertex AI needs credentials. {error}") from None
        source = self._source = credentials.with_scopes_if_required(self._source, scopes)  # type: ignore[no-untyped-call]
        self.project = self.project or getattr(source, "project_id", None)
        if self._has_failed or not source.valid:
            source.refresh(Request())
        source.apply(headers := dict[str, str]())
        expiry = source.expiry.replace(tzinfo=UTC).timestamp() if source.expiry else float("inf")
        return headers, expiry - _MARGIN


class AzureAuth(CloudAuth):
    """Sends the Entra token of the sync credential that it is given, or of the default one."""

    scope = "https://ai.azure.com/.default"
    _key = "AZURE_OPENAI_API_KEY"

    def _fetch(self) -> tuple[Any, float]:
        if self._source is None:
            with needs_extra("azure"):
                from azure.identity import DefaultAzureCredential
            self._source = DefaultAzureCredential()
        if iscoroutinefunction(self._source.get_token):
            raise ConfigError(
                "AzureAuth takes a sync credential, which it calls in a thread. Import "
                f"{type(self._source).__name__} from azure.identity, not from azure.identity.aio."
            )
        token = self._source.get_token(self.scope)
        return {"Authorization": f"Bearer {token.token}"}, token.expires_on - _MARGIN
