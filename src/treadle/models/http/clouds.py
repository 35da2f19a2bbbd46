"""Each cloud's address, and how it is signed in to when no key is given."""

import asyncio
import os
import re
from functools import cache

from treadle.errors import ConfigError
from treadle.models.http.endpoint import Endpoint
from treadle.models.http.sign_in import AwsAuth, AzureAuth, GoogleAuth


def _filled(url: str, name: str, value: str | None) -> str:
    """The address with a blank such as `{region}` filled, by nothing that could redirect it."""
    if not (value := (value or "").strip()) or f"{{{name}}}" not in url:
        return url
    if not re.fullmatch(r"[\w.:-]+" if name == "project" else r"[\w-]+", value):
        raise ConfigError(f"{value!r} is not the name of a {name}.")
    return url.replace(f"{{{name}}}", value)


class BedrockEndpoint(Endpoint):
    default_auth = staticmethod(cache(AwsAuth))

    async def address_and_key(self) -> tuple[str, str]:
        url, key = await super().address_and_key()
        auth = self.auth if isinstance(self.auth, AwsAuth) else self.default_auth()
        region = await asyncio.to_thread(auth.region) if "{region}" in url else None
        return _filled(url, "region", region), key


class VertexEndpoint(Endpoint):
    default_auth = staticmethod(cache(GoogleAuth))

    async def address_and_key(self) -> tuple[str, str]:
        url, key = await super().address_and_key()
        if "{project}" in self._url(url) and isinstance(self.auth, GoogleAuth):
            await self.auth.token()
            url = _filled(url, "project", self.auth.project)
        if "{project}" in self._url(url):
            raise ConfigError("Vertex AI needs a project. Set GOOGLE_CLOUD_PROJECT.")
        return url, key

    def _url(self, base_url: str) -> str:
        place = os.environ.get("GOOGLE_CLOUD_LOCATION", "").strip() or "global"
        hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
        url = base_url.replace("{host}", hosts.get(place, "{location}-aiplatform"))
        maker = {"gemini": "/publishers/google"}.get(self.target.protocol, "")
        url = url.replace("{version}", "v1beta1" if maker else "v1") + maker
        url = _filled(url, "project", os.environ.get("GOOGLE_CLOUD_PROJECT"))
        return super()._url(_filled(url, "location", place))

    def _key_headers(self, key: str) -> dict[str, str]:
        is_api_key = key.startswith(("AIza", "AQ."))  # Anything else is an access token.
        return {"x-goog-api-key": key} if is_api_key else {"Authorization": f"Bearer {key}"}


class AzureEndpoint(Endpoint):
    default_auth = staticmethod(cache(AzureAuth))

    def _url(self, base_url: str) -> str:
        if self.target.protocol == "anthropic":  # One resource serves GPT and Claude.
            base_url = re.sub(r"/(openai|anthropic)(/v1(/messages)?)?$", "/anthropic/v1", base_url)
        return super()._url(base_url)

    def _key_headers(self, key: str) -> dict[str, str]:
        if key.startswith("eyJ") and key.count(".") == 2:  # An Entra token is a JWT.
            return {"Authorization": f"Bearer {key}"}
        return {"x-api-key" if self.target.protocol == "anthropic" else "api-key": key}
