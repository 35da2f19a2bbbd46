"""The client that the official conformance suite runs: an agent that calls the server's tools."""

import json
from urllib.request import urlopen

from treadle import Agent, Model
from treadle.plugins import MCP


def example(schema):
    kinds = {"string": "a", "number": 2, "integer": 2, "object": {}, "array": []}
    fields = schema.get("properties", {})
    return {name: kinds.get(fields[name].get("type")) for name in schema.get("required", ())}


async def main(url, context):
    auth = {}
    if "client_secret" in context:
        from mcp.client.oauth import ClientCredentialsAuth

        # A real client knows its issuer. The suite's is on a port that only the server can tell.
        with urlopen(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")) as metadata:
            (issuer,) = json.load(metadata)["authorization_servers"]
        client = {key: context[key] for key in ("client_id", "client_secret")}
        auth["s"] = ClientCredentialsAuth(url, issuer=issuer, scopes=[], **client)
    async with Agent(Model("unused", base_url=url), plugins=[MCP({"s": url}, auth=auth)]) as agent:
        tools = {it.name[2:]: it for it in await agent.available_tools() if it.name[:2] == "s."}
        arguments = {name: example(tool.spec.parameters) for name, tool in tools.items()}
        if focal := tools.pop("json_schema_2020_12_tool", None):
            arguments["json_schema_echo"] = {"schema": focal.spec.parameters}
        calls = [{"name": name, "arguments": arguments[name]} for name in tools]
        for call in context.get("toolCalls", calls):
            print((await agent.call(f"s.{call['name']}", call["arguments"])).calls[0].text)
