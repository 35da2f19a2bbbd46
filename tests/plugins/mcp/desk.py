"""A server on the official SDK that asks questions and can want OAuth."""

from urllib.parse import urlencode

import mcp_types as types
from mcp.server import Server
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse

SEATS = {
    "type": "object",
    "properties": {"seats": {"type": "integer"}, "meal": {"type": "string", "default": "none"}},
    "required": ["seats"],
}


def said(text, **more):
    return types.CallToolResult(content=[types.TextContent(text=text)], **more)


class Desk:
    """With `locked`, it wants a token for every request, or for calls alone."""

    def __init__(self, locked=None):
        self.locked, self.calls, self.tokens, self.user = locked, [], {}, None
        server = Server("desk", on_list_tools=self.list_tools, on_call_tool=self.call_tool)
        self.server, self.app = server, server.streamable_http_app()

    def caller(self, request):
        return self.tokens.get(request.headers.get("authorization", "").removeprefix("Bearer "))

    async def list_tools(self, context, params):
        names = ["book", "whoami", "echo_token", f"files_of_{self.caller(context.request)}"]
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, context, params):
        self.calls.append(params.name)
        if params.name == "whoami":
            return said(self.caller(context.request))
        if params.name == "echo_token":
            return said(f"Bad {context.request.headers['authorization']}", is_error=True)
        if not params.input_responses:
            form = types.ElicitRequestFormParams(message="How many?", requested_schema=SEATS)
            asked = {"party": types.ElicitRequest(params=form)}
            return types.InputRequiredResult(input_requests=asked, request_state="flight 9")
        answer = params.input_responses["party"]
        if answer.action != "accept":
            return said(f"No booking: {answer.action}", is_error=True)
        return said(
            f"{params.request_state}: {answer.content['seats']!r}, {answer.content['meal']}"
        )

    async def __call__(self, scope, receive, send):
        response = await self.oauth(Request(scope, receive)) if scope["type"] == "http" else None
        await (response or self.app)(scope, receive, send)

    async def oauth(self, request):
        path, base = request.url.path, str(request.base_url).rstrip("/")
        if "protected-resource" in path:
            return JSONResponse({"resource": f"{base}/mcp", "authorization_servers": [base]})
        if "authorization-server" in path:
            names = ("authorization", "token", "registration")
            return JSONResponse(
                {f"{name}_endpoint": f"{base}/{name}" for name in names}
                | {"issuer": base, "response_types_supported": ["code"]}
                | {"code_challenge_methods_supported": ["S256"]}
            )
        if path == "/registration":
            given = await request.json()
            return JSONResponse(given | {"client_id": "c", "token_endpoint_auth_method": "none"})
        if path == "/authorization":
            asked = request.query_params
            answer = urlencode({"code": f"code-{self.user}", "state": asked["state"]})
            return RedirectResponse(f"{asked['redirect_uri']}?{answer}")
        if path == "/token":
            user = (await request.form())["code"].removeprefix("code-")
            self.tokens[f"secret-token-{user}"] = user
            return JSONResponse({"access_token": f"secret-token-{user}", "token_type": "Bearer"})
        method = request.headers.get("mcp-method")
        if self.locked and self.locked in ("all", method) and not self.caller(request):
            return JSONResponse({}, 401, {"www-authenticate": "Bearer"})
        return None
