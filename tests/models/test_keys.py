"""A secret reaches its own host, and nothing else."""

import pytest

from tests.models.conversations import ask
from tests.support.server import Fail, Server, Verbatim
from treadle import ConfigError, Model, ModelError, call

SECRET = "sk-" + "hidden" * 3


def everything_in(error):
    """What a crash reporter finds: it may follow a context that a traceback leaves out."""
    return "" if error is None else f"{error!r} {everything_in(error.__context__)}"


@pytest.mark.parametrize("step", [Fail(404, f"No {SECRET}."), Verbatim("data: {", then="drop")])
@pytest.mark.parametrize("place", ["header", "query"])
async def test_no_key_is_in_an_error_or_its_chain(place, step):
    async with Server(step) as server:
        given = {"api_key": SECRET, "base_url": server.url}
        options = given if place == "header" else {"base_url": f"{server.url}?code={SECRET}"}
        model = Model("m", max_retries=0, **options)
        with pytest.raises(ModelError) as caught:
            await model.complete(ask())
    assert caught.value.__context__ is None
    assert SECRET not in f"{caught.value!r} {model.ref} {model.prepare(ask())}"


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": f"https://ann:{SECRET}/x@a.test/v1"},
        {"base_url": f"ann:{SECRET}@a.test/v1"},
        {"provider": "azure"},
        {"provider": "openai", "api_key_env": SECRET},
    ],
)
def test_a_misplaced_secret_is_refused_without_being_quoted(options, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"https://ann:{SECRET}@a.test")
    with pytest.raises(ConfigError) as caught:
        Model("m", **options)
    assert SECRET not in everything_in(caught.value)


@pytest.mark.parametrize("proxy", ["socks5://ann:{}@127.0.0.1:1", "http://ann:{}/x@127.0.0.1:1"])
async def test_a_wrong_proxy_is_named_without_its_password(proxy):
    async with Server() as server:
        with pytest.raises(ConfigError, match="proxy") as caught:
            await server.model(proxy=proxy.format(SECRET)).complete(ask())
    assert SECRET not in everything_in(caught.value)


def test_a_key_from_the_environment_never_goes_to_a_remote_host_in_the_clear():
    assert Model("m", base_url="https://ollama.com/v1").ref.provider == "ollama"
    assert Model("m", base_url="http://ollama.com/v1").ref.provider == ""


def test_an_azure_endpoint_keeps_its_query():
    model = Model("m", base_url="https://a.openai.azure.com/?api-version=preview")
    assert model.prepare(ask()).url.endswith(".com/openai/v1/responses?api-version=preview")


async def test_a_new_key_variable_replaces_the_old_key(monkeypatch):
    monkeypatch.setenv("OTHER_KEY", SECRET)
    async with Server("Hi", key=SECRET) as server:
        model = server.model(api_key="old").replace(base_url=server.url, api_key_env="OTHER_KEY")
        assert (await model.complete(ask())).text == "Hi"


async def test_a_call_that_names_only_a_provider_gets_its_default_model(monkeypatch):
    monkeypatch.setenv("TREADLE_MODEL", "anthropic:claude-opus-5-6")
    async with Server("Hi") as server:
        await call("Hello", provider="deepseek", base_url=server.url, api_key=SECRET)
    assert server.requests[0].body["model"] == "deepseek-flash"
