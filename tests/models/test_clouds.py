"""Signing in to each cloud with its own library. Every credential is made up, and every
address that is reached is a loopback server's. Where a library would search, it is replaced."""

import asyncio
import json
import socket
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer as WebServer
from azure.core.credentials import AccessToken
from botocore.credentials import Credentials, RefreshableCredentials
from botocore.session import Session
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2 import service_account

from tests.models.conversations import ADD, ask
from tests.support.bedrock import Bedrock
from tests.support.server import Call, Fail, Server
from treadle import Agent, ConfigError, Model, ModelError, ToolSpec
from treadle.models.http.clouds import AzureEndpoint, BedrockEndpoint, VertexEndpoint
from treadle.models.http.sign_in import AwsAuth, AzureAuth, GoogleAuth

ARN = "arn:aws:bedrock:eu-west-3:123456789012:application-inference-profile/a1"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    def resolve(host, *rest, real=socket.getaddrinfo, **named):
        assert host == "127.0.0.1"
        return real(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    yield
    for endpoint in (AzureEndpoint, BedrockEndpoint, VertexEndpoint):
        endpoint.default_auth.cache_clear()


def aws_session(key="AKIDMADEUP", region="eu-west-3"):
    session = Session()
    session.set_credentials(key, f"secret-of-{key}", f"token-of-{key}")
    session.set_config_variable("region", region)
    return session


class Entra:
    """A credential as azure-core defines one."""

    def __init__(self, life=3600):
        self.life, self.asked, self.open = life, [], threading.Event()
        self.open.set()

    def get_token(self, *scopes):
        assert threading.current_thread() is not threading.main_thread()
        self.asked.append(scopes)
        self.open.wait()
        if not self.life:
            raise OSError("Entra is down.")
        return AccessToken(f"entra-{len(self.asked)}", int(time.time() + self.life))


def azure(server, name="gpt-6.2-sol", **options):
    return Model(f"azure:{name}", base_url=server.url.removesuffix("/v1"), **options)


async def address(model):
    url, _ = await model.backend.address_and_key()
    return url


@pytest.mark.parametrize("name", ["us.amazon.nova-pro-v1:0", ARN])
async def test_a_signature_holds_for_the_request_that_arrives(name):
    session = aws_session()
    async with Bedrock("Hi", credentials=session.get_credentials()) as server:
        assert (await server.model(name, auth=AwsAuth(session)).complete(ask())).text == "Hi"
    assert server.requests[0][0]["X-Amz-Security-Token"] == "token-of-AKIDMADEUP"


async def test_botocore_renews_credentials_off_the_loop():
    def renew():
        assert threading.current_thread() is not threading.main_thread()
        later = datetime.now(UTC) + timedelta(hours=1)
        return {"access_key": "B", "secret_key": "b", "token": "t", "expiry_time": str(later)}

    session = aws_session()
    session._credentials = RefreshableCredentials("A", "a", "t", datetime.now(UTC), renew, "test")
    async with Bedrock("Hi", credentials=Credentials("B", "b")) as server:
        await server.model(auth=AwsAuth(session)).complete(ask())
    assert not server.refused


async def test_default_aws_credentials_are_found_again_once_when_they_expire(monkeypatch):
    sessions = [aws_session(key) for key in ("OLD", "NEW", "STILL")]
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    monkeypatch.setattr("botocore.session.Session", iter(sessions).__next__)
    async with Bedrock(default="Hi", credentials=sessions[1].get_credentials()) as server:
        await asyncio.gather(*(server.model().complete(ask()) for _ in range(10)))
        server.credentials, server.refused = Credentials("X", "x"), []
        with pytest.raises(ModelError, match="403: The security token"):
            await server.model().complete(ask())
    assert len(server.refused) == 2


async def test_bedrocks_key_and_region(monkeypatch):
    monkeypatch.setattr("botocore.session.Session", lambda: aws_session(region="ap-south-1"))
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up")
    found = await Model("bedrock:m").backend.address_and_key()
    assert found == ("https://bedrock-runtime.ap-south-1.amazonaws.com", "made-up")
    monkeypatch.setenv("AWS_REGION", "us-east-2")
    assert ".eu-west-3." in await address(Model("bedrock:m", auth=AwsAuth(aws_session())))
    monkeypatch.setitem(sys.modules, "botocore.session", None)  # A key needs no library.
    assert ".us-east-2." in await address(Model("bedrock:m"))
    monkeypatch.setenv("AWS_REGION", "a.example/")
    with pytest.raises(ConfigError, match="not the name of a region"):
        await address(Model("bedrock:m"))


async def test_a_request_is_signed_for_the_region_in_its_address():
    url = "https://vpce-0a1-b2.bedrock-runtime.us-gov-west-1.vpce.amazonaws.com/model/m/converse"
    signed = await AwsAuth(aws_session()).sign("POST", url, {}, b"{}")
    assert "/us-gov-west-1/bedrock/" in signed["Authorization"]


@pytest.fixture
async def google():
    """A service account, whose tokens come from a loopback server."""
    issued = []

    async def issue(request):
        issued.append(await request.post())
        return web.json_response({"access_token": f"ya29.{len(issued)}", "expires_in": 3600})

    app = web.Application()
    app.router.add_post("/token", issue)
    async with WebServer(app, host="127.0.0.1") as server:
        key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
        info = {"client_email": "a@shop.example", "private_key": key, "project_id": "shop"}
        info["token_uri"] = str(server.make_url("/token"))
        yield service_account.Credentials.from_service_account_info(info)


async def test_vertex_serves_gemini_and_claude_and_renews_a_refused_token(google):
    def add(a: int, b: int) -> int:
        return a + b

    auth, step = GoogleAuth(google), Call("add", {"a": 1, "b": 2})
    async with Server(step, "3", Fail(401), step, "3") as server:
        for name in ("gemini-3.5-flash", "claude-sonnet-4-5@20250929"):
            model = Model(f"vertex:{name}", base_url=server.url.removesuffix("/v1"), auth=auth)
            assert (await Agent(model, tools=[add]).run("Add.")).cost > 0
    gemini, claude = server.requests[1], server.requests[-1]
    place = "/projects/shop/locations/global/publishers"
    method = "streamGenerateContent?alt=sse"
    assert gemini.url == f"/v1beta1{place}/google/models/gemini-3.5-flash:{method}"
    assert claude.url == f"/v1{place}/anthropic/models/{name}:streamRawPredict"
    tokens = [seen.headers["Authorization"] for seen in (gemini, claude)]
    assert tokens == ["Bearer ya29.1", "Bearer ya29.2"]
    assert claude.body["anthropic_version"] == "vertex-2023-10-16"
    assert not claude.body.keys() & {"model", "cache_control"}
    assert claude.body["messages"][-1]["content"][-1]["cache_control"] == {"type": "ephemeral"}


async def test_googles_defaults_give_the_project_or_a_clear_error(google, monkeypatch):
    monkeypatch.setattr("google.auth.default", lambda scopes: (google, "found"))
    assert "/projects/found/" in await address(Model("vertex:gemini-3.5-flash"))
    with pytest.raises(ConfigError, match="GOOGLE_CLOUD_PROJECT"):
        await address(Model("vertex:gemini-3.5-flash", api_key="ya29.x"))

    def absent(scopes):
        raise DefaultCredentialsError("None were found.")

    monkeypatch.setattr("google.auth.default", absent)
    VertexEndpoint.default_auth.cache_clear()
    with pytest.raises(ConfigError, match="Vertex AI needs credentials"):
        await address(Model("vertex:gemini-3.5-flash"))


@pytest.mark.parametrize(
    ("location", "host"),
    [("global", "aiplatform"), ("eu", "aiplatform.eu.rep"), ("us-east5", "us-east5-aiplatform")],
)
def test_a_location_has_its_own_host(location, host, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", location)
    sent = Model("vertex:gemini-3.5-flash", web_search=True).prepare(ask(tools=(ADD,)))
    assert sent.url.startswith(f"https://{host}.googleapis.com/v1beta1/projects/shop/")
    assert f"/locations/{location}/" in sent.url
    assert "toolConfig" not in sent.body


async def test_many_runs_on_several_loops_share_one_token_and_one_renewal(monkeypatch):
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", lambda: entra)
    entra = Entra()

    def answer(seen):
        return "Hi" if seen.headers["Authorization"] == "Bearer entra-2" else Fail(401)

    with Server(default=answer) as server:
        runs = [azure(server).complete(ask()) for _ in range(40)]
        runs += [asyncio.to_thread(Agent(azure(server)).run_sync, "Hi") for _ in range(3)]
        assert {each.text for each in await asyncio.gather(*runs)} == {"Hi"}
    assert entra.asked == [("https://ai.azure.com/.default",)] * 2
    assert "api-key" not in server.requests[0].headers


async def test_a_token_is_renewed_before_it_expires_and_a_401_only_once():
    entra = Entra(life=60)
    async with Server("One", "Two", default=Fail(401, "Bad entra-4")) as server:
        model = azure(server, auth=AzureAuth(entra))
        assert [(await model.complete(ask())).text for _ in range(2)] == ["One", "Two"]
        with pytest.raises(ModelError, match=r"401 \(check auth\): Bad \[key\]"):
            await model.complete(ask())
    assert len(entra.asked) == len(server.requests) == 4


async def test_waiters_share_a_failure_and_outlive_one_that_is_cancelled():
    auth = AzureAuth(entra := Entra(life=0))
    entra.open.clear()
    first, *others = [asyncio.create_task(auth.token()) for _ in range(20)]
    await asyncio.sleep(0)
    first.cancel()
    entra.open.set()
    errors = await asyncio.gather(*others, return_exceptions=True)
    assert {str(error) for error in errors} == {"Signing in failed: Entra is down."}
    entra.life = 3600
    assert await auth.token() == {"Authorization": "Bearer entra-2"}


async def test_default_credentials_that_fail_are_looked_for_again(monkeypatch):
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", iter([Entra(0), Entra()]).__next__)
    auth = AzureAuth()
    with pytest.raises(ModelError, match="Entra is down"):
        await auth.token()
    assert await auth.token() == {"Authorization": "Bearer entra-1"}


async def test_a_default_sign_in_does_not_follow_a_change_of_host(monkeypatch):
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", Entra)
    async with Server() as own, Server("Hi") as other:
        await azure(own).replace(base_url=other.url).complete(ask())
    assert "Authorization" not in other.requests[0].headers


@pytest.mark.parametrize(
    ("name", "key", "header"),
    [
        ("azure:gpt-6.2-sol", "eyJh.eyJi.c2ln", "Authorization"),
        ("azure:claude-sonnet-5-6", "0a1b", "x-api-key"),
        ("vertex:gemini-3.5-flash", "AIzaMadeUp", "x-goog-api-key"),
        ("vertex:claude-sonnet-5-6", "ya29.made-up", "Authorization"),
    ],
)
async def test_a_key_and_a_token_each_go_in_their_own_header(name, key, header):
    async with Server("Hi") as server:
        await Model(name, base_url=server.url, api_key=lambda: key).complete(ask())
    assert [name for name, value in server.requests[0].headers.items() if key in value] == [header]


@pytest.mark.parametrize(
    ("cloud", "module", "key"),
    [
        ("bedrock", "botocore.session", "AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex", "google.auth", "api_key"),
        ("azure", "azure.identity", "AZURE_OPENAI_API_KEY"),
    ],
)
async def test_with_no_key_and_no_library_both_are_named(cloud, module, key, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    async with Server() as server:
        with pytest.raises(ConfigError, match=rf"treadle\[{cloud}\].*{key}"):
            await Model(f"{cloud}:m", base_url=server.url).complete(ask())


@pytest.mark.parametrize("path", ["", "/openai/v1/", "/anthropic", "/anthropic/v1/messages"])
def test_claude_on_azure_has_its_own_address(path, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"https://shop.services.ai.azure.com{path}")
    url = Model("azure:Claude-Opus-5-6").prepare(ask()).url
    assert url == "https://shop.services.ai.azure.com/anthropic/v1/messages"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("azure:claude-opus-5-6", {"base_url": "https://shop.services.ai.azure.com"}),
        ("vertex:claude-opus-5-6", {}),
        ("bedrock:global.anthropic.claude-opus-5-6", {}),
        ("claude-opus-5-6", {"base_url": "https://llm.example/v1", "protocol": "anthropic"}),
    ],
)
def test_a_models_rules_follow_it_to_any_host(name, options):
    model = Model(name, temperature=0.3, thinking="off", **options)
    odd = ToolSpec("find", "Find.", {"type": "object", "properties": {"$top": {"type": "string"}}})
    sent = json.dumps(model.prepare(ask(tools=(ADD, odd), forced_tool="add")).body)
    assert '"effort": "low"' in sent
    assert not [word for word in ("temperature", "hoice", "disabled", '"$top":') if word in sent]
