"""The client that the official conformance suite runs: an agent that calls the server's tools."""

import json
import time
from urllib.request import urlopen

import aiohttp
import jwt
from mcp.client import oauth

from treadle import Agent, Model
from treadle.plugins import MCP

CLIENT_DOCUMENT = "https://conformance-test.local/client-metadata.json"  # Named, never fetched.


def example(schema):
    kinds = {"string": "a", "number": 2, "integer": 2, "object": {}, "array": []}
    fields = schema.get("properties", {})
    return {name: kinds.get(fields[name].get("type")) for name in schema.get("required", ())}


def issuer_of(url):
    """A real client knows its issuer. The suite's is on a port that only the server can tell."""
    with urlopen(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")) as metadata:
        return json.load(metadata)["authorization_servers"][0]


def settings_for(scenario, url, context):
    """What an operator would configure, given the credentials that a scenario hands out."""

    async def signed(audience):
        claims = dict.fromkeys(("iss", "sub"), context["client_id"])
        claims |= {"aud": audience, "exp": time.time() + 60, "jti": str(time.time())}
        return jwt.encode(claims, context["private_key_pem"], context["signing_algorithm"])

    async def workload(_):
        return context["valid_jwt"]

    async def exchanged(grant):
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": context["idp_id_token"],
            "client_id": context["idp_client_id"],
            "audience": grant.issuer,
            "resource": grant.resource,
        }
        async with aiohttp.request("POST", context["idp_token_endpoint"], data=form) as response:
            return (await response.json())["access_token"]

    if scenario == "auth/basic-cimd":  # Its issuer does not name itself in the callback.
        return oauth.ServerSettings(allow_fixed_redirect_uri=True)
    if "client_id" not in context:
        return None
    client = oauth.RegisteredClient(
        issuer=issuer_of(url),
        client_id=context["client_id"],
        client_secret=context.get("client_secret"),
        assertion_provider=signed if "private_key_pem" in context else None,
    )
    grant = {
        "auth/client-credentials-basic": oauth.client_credentials,
        "auth/client-credentials-jwt": oauth.client_credentials,
        "auth/wif-jwt-bearer": oauth.jwt_bearer(workload),
        "auth/enterprise-managed-authorization": oauth.jwt_bearer(exchanged),
    }.get(scenario)
    return oauth.ServerSettings(client=client, grant=grant, scopes=[] if grant else None)


async def call(agent, name, arguments):
    """Call a tool as a user who follows each link, and accepts each form."""
    session = agent.session()
    result = await session.call(name, arguments)
    while result.pending:
        request = result.pending[0]
        if link := request.arguments.get("url"):
            async with aiohttp.request("GET", link) as page:
                await page.read()
        result = await session.answer(request.id, "yes")
    print(name, result.calls[-1].text)


async def main(scenario, url, context):
    options = {"client_metadata_url": CLIENT_DOCUMENT}
    if settings := settings_for(scenario, url, context):
        options["server_settings"] = {url: settings}
    servers = MCP({"s": url}, oauth=options)
    async with Agent(Model("unused", base_url=url), plugins=[servers]) as agent:
        tools = {it.name[2:]: it for it in await agent.available_tools() if it.name[:2] == "s."}
        if "sign_in" in tools:
            await call(agent, "s.sign_in", {})
            return await call(agent, "s.test-tool", {})
        arguments = {name: example(tool.spec.parameters) for name, tool in tools.items()}
        if focal := tools.pop("json_schema_2020_12_tool", None):
            arguments["json_schema_echo"] = {"schema": focal.spec.parameters}
        calls = [{"name": name, "arguments": arguments[name]} for name in tools]
        for wanted in context.get("toolCalls", calls):
            await call(agent, f"s.{wanted['name']}", wanted["arguments"])
