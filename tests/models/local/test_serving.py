"""Download, conversion and serving, with a tiny model of random weights on a loopback hub."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode

from treadle import ConfigError, Model, call
from treadle.models.local import serve
from treadle.models.local.convert import convert

WIDTH, WINDOW = 64, 512


def checkpoint(model_type="llama"):
    """The files of a one-layer model, by name."""
    tokens = ["<|im_end|>", *bytes_to_unicode().values(), "ab"]
    layer = "model.layers.0"
    shapes = {"model.embed_tokens": (len(tokens), WIDTH), "model.norm": (WIDTH,)}
    shapes |= {f"{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    header, data = {}, b""
    for name, shape in shapes.items():
        start = len(data)
        data += np.random.default_rng(start).normal(0, 0.1, shape).astype("<f2").tobytes()
        header[f"{name}.weight"] = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [start, len(data)],
        }
    described = {
        "config.json": {
            "model_type": model_type,
            "max_position_embeddings": WINDOW,
            "eos_token_id": 0,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
        },
        "tokenizer.json": {
            "added_tokens": [{"id": 0, "content": tokens[0], "special": True}],
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
            "model": {"vocab": {token: at for at, token in enumerate(tokens)}, "merges": ["a b"]},
        },
    }
    files = {name: json.dumps(content).encode() for name, content in described.items()}
    head = json.dumps(header).encode()
    return files | {"model.safetensors": len(head).to_bytes(8, "little") + head + data}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    for name, content in checkpoint().items():
        (folder / name).write_bytes(content)
    convert(folder, folder / "tiny.gguf", iter)
    return folder / "tiny.gguf"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as the one repository, acme/tiny."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if path == "/api/models/acme/tiny/tree/main":
            listing = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
            body = json.dumps(listing).encode()
        elif path.startswith("/acme/tiny/resolve/") and name in files:
            body = files[name]
            self.server.fetched += [name] if self.command == "GET" else []
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched = checkpoint(), []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


PROGRAM = """
import asyncio, sys, treadle
try:
    print(asyncio.run(treadle.call("Hi", sys.argv[1], max_tokens=1)).usage.output_tokens)
except treadle.ConfigError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def ask(hub, tmp_path):
    """Start a program that asks a model for one token."""
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "HF_HOME"), str(tmp_path))
    env = os.environ | home | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda name: subprocess.Popen([sys.executable, "-c", PROGRAM, name], env=env, **pipes)


def test_processes_that_start_together_download_once_and_exit_cleanly(ask, hub, tmp_path):
    programs = [ask("local:acme/tiny") for _ in range(2)]
    said = sorted(program.communicate() for program in programs)
    assert [program.returncode for program in programs] == [0, 0], said
    assert [out for out, _ in said] == ["1\n", "1\n"]
    assert hub.fetched.count("model.safetensors") == 1
    assert not list(tmp_path.rglob("*.safetensors"))

    hub.files = {}
    assert ask("local:acme/tiny").communicate() == ("1\n", "")


def test_a_damaged_download_is_not_kept(ask, hub):
    whole = hub.files["model.safetensors"]
    hub.files["model.safetensors"] = whole[:-1000]
    assert ask("local:acme/tiny").communicate()[1].splitlines()[-1].startswith("Cannot")
    hub.files["model.safetensors"] = whole
    assert ask("local:acme/tiny").communicate()[0] == "1\n"


@pytest.mark.parametrize(("variant", "file"), [("", "t-Q4_K_M.gguf"), (":f16", "t-F16.gguf")])
def test_one_file_is_chosen_from_a_repository_of_ggufs(ask, hub, tiny, variant, file):
    names = ["mmproj-F16.gguf", "t-BF16.gguf", "t-F16.gguf", "t-Q4_K_M.gguf", "t-Q8_0.gguf"]
    hub.files = dict.fromkeys(names, tiny.read_bytes())
    assert ask(f"local:acme/tiny{variant}").communicate()[0] == "1\n"
    assert hub.fetched == [file]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("acme/other", "Cannot download acme/other from http://127.0.0.1"),
        ("acme/tiny", "converts only SmolLM"),
        ("acme/tiny:Q2", "Its GGUF files: none"),
    ],
)
def test_a_repository_that_cannot_be_used_is_named_before_its_weights_are_fetched(
    ask, hub, name, words
):
    hub.files = checkpoint("mamba")
    _, error = ask(f"local:{name}").communicate()
    assert words in error
    assert "Traceback" not in error
    assert "model.safetensors" not in hub.fetched


async def test_a_model_starts_once_even_if_its_first_caller_gives_up(tiny):
    first = asyncio.ensure_future(serve(str(tiny), 256))
    await asyncio.sleep(0)
    first.cancel()
    elsewhere = asyncio.to_thread(asyncio.run, serve(str(tiny), 256))
    one, other = await asyncio.gather(serve(str(tiny), 256), elsewhere)
    assert one is other
    assert one.context_window == 256


async def test_the_window_is_no_more_than_the_model_was_trained_on(tiny):
    model = Model(f"local:{tiny}")
    await call("Hi", model, max_tokens=1)
    assert (await serve(str(tiny))).context_window == WINDOW


async def test_the_server_needs_its_key_and_offers_no_page(tiny):
    server = await serve(str(tiny))
    assert server.base_url.startswith("http://127.0.0.1:")
    assert server.api_key not in repr(server)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    async with aiohttp.ClientSession(headers={"Origin": "https://site.example"}) as client:
        refused = await client.post(f"{server.base_url}/chat/completions", json=body)
        page = await client.get(server.base_url.removesuffix("v1"))
    assert refused.status == 401
    assert not refused.headers.get("Access-Control-Allow-Origin")
    assert page.status != 200


async def test_a_missing_or_broken_file_is_named_and_can_be_mended(tiny, tmp_path):
    file = tmp_path / "My Model.GGUF"
    with pytest.raises(ConfigError, match=r"no model file at .*My Model"):
        await serve(str(file))
    file.write_bytes(tiny.read_bytes()[:-1000])
    with pytest.raises(ConfigError, match=r"cannot load .*My Model"):
        await serve(str(file))
    file.write_bytes(tiny.read_bytes())
    assert await serve(str(file))


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"treadle\[local\]"):
        await serve("any.gguf")
