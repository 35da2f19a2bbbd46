import os
import sys
from pathlib import Path
from textwrap import dedent
from types import ModuleType

import pytest

from treadle import Agent, ConfigError, ScriptedModel, Settings, load_agent

GREETER = """
    from dataclasses import dataclass
    from pathlib import Path

    @dataclass
    class Retry:
        times: int = 1

    def greeter(host, *, word: str = "hi", notes: Path | None = None, retry: Retry | None = None,
                count: int = 1, callback: object = None):
        host.provide("greeter", {"word": word, "notes": notes, "retry": retry, "count": count})
"""


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes files, and returns the path of the first."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def write(files):
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return tmp_path / next(iter(files))

    return write


async def tool_names(agent):
    return [tool.name for tool in await agent.available_tools() if not tool.deferred]


def problem(reference):
    with pytest.raises(ConfigError) as raised:
        load_agent(reference)
    return str(raised.value)


async def test_only_the_public_functions_defined_in_tools_py_are_tools(write):
    tools = """
        import functools
        import os
        from dataclasses import dataclass
        from os.path import join

        from treadle import Tool, tool

        from .shared import *
        from .shared import borrowed, plain

        @dataclass
        class Order:
            id: int

        class Lookup(Tool):
            def run(self, id: int): ...

        def own(order: Order): ...
        def _private(): ...

        @functools.cache
        def cached(x: int): ...

        gated = tool(plain, name="gated", approval=True)
        alias, remove = own, os.remove
    """
    shared = """
        from treadle import tool
        def plain(): ...
        def starred(): ...
        @tool
        def borrowed(): ...
    """
    write({"a/tools.py": tools, "a/shared.py": shared})
    assert await tool_names(load_agent("a")) == ["lookup", "own", "cached", "gated"]


async def test_two_agents_each_have_their_own_tools_py(write):
    write(
        {
            "a/tools.py": "def one(): ...",
            "b/tools.py": "def two(): ...\ndef no(): ...\n__all__ = ['two']",
        }
    )
    assert [await tool_names(load_agent(name)) for name in "ab"] == [["one"], ["two"]]


async def test_a_folder_as_people_save_it(write):
    def saved(text):
        return b"\xef\xbb\xbf" + text.replace("\n", " \t\r\n").encode()

    write(
        {
            "a/System.MD": saved("\nBe kind.\n"),
            "a/tools.py": saved("def one(): ...\n"),
            "a/.env": saved("DESK_NAME=front\nDESK_STEPS=3\n"),
            "a/Treadle.yaml": saved(
                "\nname: ${DESK_NAME}\n\nmax_steps: ${DESK_STEPS}\ntools: [tools.py]\n"
            ),
            "a/skills/tea/SKILL.md": "---\nname: tea\ndescription: Make tea.\n---\nBoil water.",
        }
    )
    os.environ["DESK_STEPS"] = "7"
    agent = load_agent("a", model=(model := ScriptedModel("Hi.")))
    await agent.run("Hello")
    assert (agent.name, agent.max_steps) == ("front", 7)
    assert model.requests[0].system.startswith("Be kind.\n\n")
    assert "Make tea." in model.requests[0].system
    assert model.requests[0].tools[0].name == "one"


def test_nothing_is_loaded_from_the_current_folder_unless_it_is_named(write):
    boom = "raise RuntimeError('loaded')"
    write({"tools.py": boom, "echo/tools.py": boom, ".env": "STRAY=1", "root/mine/system.md": "Hi"})
    write({"mine/tools.py": boom})
    os.environ["TOOLS_ROOT"] = "root"
    assert (load_agent("echo").name, load_agent("mine").instructions) == ("echo", "Hi")
    assert "STRAY" not in os.environ
    assert "loaded" in problem("./mine")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import json\njson.loads('{')", ["line 2", "json.loads('{')", "JSONDecodeError"]),
        ("\n\ndef f(:", ["line 3", "def f(:", "SyntaxError"]),
        ("import missing_thing", ["line 1", "missing_thing"]),
        ("raise SystemExit(4)", ["line 1", "SystemExit"]),
        ("\ndef f(*names): ...", ["line 2", "'names'"]),
        ("import socket\ndef f(s: socket.socket): ...", ["line 2", "parameter 's'"]),
    ],
)
def test_an_error_in_tools_py_shows_the_users_own_line(write, source, expected):
    write({"a/tools.py": source})
    message = problem("a")
    assert all(part in message for part in ["tools.py", *expected]), message
    assert message.count("File ") <= 1


@pytest.mark.parametrize("reference", ["{0}:agent", "{0}:make", "{0}.py:agent", "{0}.py"])
async def test_an_agent_in_python_can_be_given_another_model_and_store(write, tmp_path, reference):
    module = f"app_{abs(hash(reference))}"
    source = "from treadle import Agent\nagent = Agent('gpt-5', name='app')\nmake = lambda: agent"
    write({f"{module}.py": source})
    model = ScriptedModel("Hi.")
    async with load_agent(reference.format(module), model=model, store="logs/") as agent:
        assert (await agent.run("Hello", session="s")).text == "Hi."
    assert list((tmp_path / "logs").glob("*.jsonl"))


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("ecko", "Did you mean 'echo'?"),
        ("", "Unknown agent"),
        ("plain", "is not an agent"),
        ("gone.yml", "Cannot read"),
        ("plain/ap.py", "Did you mean 'app.py'?"),
        ("plain/app.py:numbr", "Did you mean 'number'?"),
        ("plain/app.py:number", "Name an Agent"),
        ("no_such_module:agent", "no_such_module is neither installed nor in"),
        ("latin", "not UTF-8"),
    ],
)
def test_a_reference_that_leads_nowhere_says_why(write, reference, expected):
    write({"plain/app.py": "number = 3", "latin/system.md": b"caf\xe9"})
    assert expected in problem(reference)


async def test_a_stack_file_sets_fields_and_configures_plugins(write, tmp_path):
    stack = """
        name: no
        description: Costs $${PRICE} at 12:30, ${UNSET_THING:-mostly}.
        model: {name: "ollama:small", thinking: off, stop: END, pricing: {input: 1, output: 2}}
        store: logs/
        max_cost: 1e-1
        max_steps:
        tool_timeout: null
        settings: {temperature: 0.5}
        scopes: [tools:read]
        tools:
          - more.py:extra
        plugins:
          - user.py
          - greeter.py:
              word: 010
              notes: notes.txt
              retry: {times: "${UNSET_THING:-4}"}
          - todos:
          - audit: audit.jsonl
    """
    user = """
        class User:
            needs = ["greeter"]
            def setup(self, host):
                host.provide("word", host.service("greeter")["word"])
    """
    more = "from treadle import tool\n@tool(read_only=True)\ndef extra(): ...\ndef other(): ..."
    write({"a/desk.yml": stack, "a/greeter.py": GREETER, "a/user.py": user, "a/more.py": more})
    async with load_agent("a/desk.yml") as agent:
        assert (agent.name, agent.description) == ("no", "Costs ${PRICE} at 12:30, mostly.")
        assert (agent.max_cost, agent.settings) == (0.1, Settings(temperature=0.5))
        assert agent.model.settings == Settings(thinking="off", stop=("END",))
        assert Path(agent.store) == tmp_path / "a/logs"
        assert (agent.max_steps, agent.tool_timeout) == (100, None)
        greeter = agent.services["greeter"]
        assert (greeter["notes"], greeter["retry"].times) == (tmp_path / "a/notes.txt", 4)
        assert agent.services["word"] == "010"
        assert await tool_names(agent) == ["extra", "write_todos"]
    assert (tmp_path / "a/audit.jsonl").exists()


async def test_a_setting_that_takes_code_names_it(write):
    code = """
        from dataclasses import dataclass

        @dataclass
        class Answer:
            total: int

        def never(*_): return "Never."
        def is_long(turn): return len(turn.progress.replies) > 1 or "Try again."
    """
    stack = """
        output: code.py:Answer
        policies: [code.py:never]
        plugins:
          - completion: code.py:is_long
          - compaction: {preset: early, model: "ollama:small"}
    """
    write({"stack.yml": stack, "code.py": code})
    agent = load_agent("stack.yml", model=ScriptedModel('{"total": 1}', '{"total": 2}'))
    assert (await agent.run("Sum")).output.total == 2
    assert [policy() for policy in agent.policies] == ["Never."]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A=1\n\nKEY sk-hidden\n", "line 3 is not"),
        ("KEY:sk-hidden", "line 1 is not"),
        ("A=a\0b", "null byte"),
    ],
)
def test_a_mistake_in_an_env_file_is_named(write, monkeypatch, text, expected):
    monkeypatch.undo()  # Only the real environment refuses a NUL.
    folder = write({"a/.env": text, "a/system.md": "Hi."}).parent
    said = problem(folder)
    assert ".env: " in said
    assert (expected in said, "sk-hidden" in said) == (True, False)


def test_a_stack_file_names_installed_plugins(write, tmp_path):
    write(
        {
            "site/acme-1.dist-info/METADATA": "Name: acme\nVersion: 1",
            "site/acme-1.dist-info/entry_points.txt": "[treadle.plugins]\nacme = acme:greeter",
            "site/acme.py": GREETER,
            "stack.yml": "plugins: [{acme: yo}]",
        }
    )
    sys.path.append(str(tmp_path / "site"))
    assert load_agent("stack.yml").services["greeter"]["word"] == "yo"


BOMB = "deps:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ("max_step: 3", ["'max_step'", "Did you mean 'max_steps'?"]),
        ("max_steps: many", ["`max_steps` should be an integer"]),
        ("settings: {temprature: 1}", ["`settings.temprature` is not a known", "temperature"]),
        ("model: {name: gpt-5, base_ulr: x}", ["model: ", "Did you mean 'base_url'?"]),
        ("model: {base_url: 'http://127.0.0.1/v1'}", ["model: ", "`name`"]),
        ("approver: true", ["`approver` takes a Python object"]),
        ("plugins: [todo]", ["Did you mean 'todos'?"]),
        ("plugins: [greeter]", ["Did you mean 'greeter.py'?"]),
        ("plugins: [files]", ["plugins: files: ", "`workspace`"]),
        ("plugins: [greeter.py: {wrod: x}]", ["greeter.py: ", "Did you mean 'word'?"]),
        ("plugins: [greeter.py: {count: x}]", ["`count` should be an integer"]),
        ("plugins: [greeter.py: {retry: {time: 1}}]", ["`retry.time` is not a known", "times"]),
        ("plugins:\n- greeter.py:\n  word: x", ["indented beneath it"]),
        ("plugins: [two.py]", ["two.py:a or two.py:b"]),
        ("plugins: [two.py:a, two.py:b]", ["a needs 'b'; b needs 'a'", "cycle"]),
        ("plugins: [broken.py]", ["line 2", "ZeroDivisionError"]),
        ("name: ${UNSET_THING}", ["`name` uses ${UNSET_THING}"]),
        ("max_cost: ${EMPTY_THING}", ["`max_cost` uses ${EMPTY_THING}, which is empty"]),
        ("name: ${UNSET_THING-desk}", ["${UNSET_THING:-default}"]),
        ("scopes:\n# - tools:read", ["`scopes` is blank"]),
        ("instructions: prompt.md", ["not a file"]),
        ("name: a\n\nname: b", ["line 3", "'name'"]),
        ("name: a\ndescription: Use when: x", ["line 2"]),
        ("name: !!python/object/apply:os.getcwd []", ["is not YAML"]),
        ("name:\xa0a\nmax_steps: 3", ["Line 1 has a no-break space"]),
        ("- todos", ["keys and their values"]),
        ("deps: &a [*a]", ["holds itself"]),
        pytest.param("deps: " + "[" * 2000, ["nests too deeply"], id="deep"),
        pytest.param(BOMB, ["over 100,000 values"], id="aliases"),
    ],
)
def test_a_mistake_in_a_stack_file_is_named(write, stack, expected):
    two = """
        from treadle import plugin
        @plugin(needs=["b"])
        def a(host): host.provide("a", 1)
        @plugin(needs=["a"])
        def b(host): host.provide("b", 1)
    """
    os.environ["EMPTY_THING"] = ""
    files = {"greeter.py": GREETER, "two.py": two, "broken.py": "def broken(host):\n    1 / 0"}
    path = write({"stack.yml": stack} | files)
    message = problem(path)
    assert all(part in message for part in [str(path), *expected]), message


TEAM = """
    from treadle import Agent, ScriptedModel

    heard = []

    def watched(name, *tools):
        plugin = lambda host: host.on_dispose(lambda: heard.append(name))
        model = ScriptedModel(*["Hi."] * 9)
        return Agent(model, name=name, tools=tools, plugins=[plugin], deps=heard)

    child = watched("child", watched("grandchild"))
    gated = watched("gated").as_tool(approval=True)
    __all__ = ["child", "gated"]
"""


@pytest.mark.parametrize("reference", ["a", "a/team.yml"])
async def test_closing_a_loaded_agent_closes_the_sub_agents_that_it_built(write, reference):
    write({"a/tools.py": TEAM, "a/team.yml": "tools: [tools.py]"})
    first, second = load_agent(reference), load_agent("a")
    child = first.tools[0]
    await first.aclose()
    assert (child.deps, (await child.run("Hello")).text) == ([], "Hi.")  # The second has it too.
    await second.aclose()
    assert sorted(child.deps) == ["child", "gated", "grandchild"]
    for again in (lambda: first, lambda: load_agent(reference)):
        async with again():
            assert (await child.tools[0].run("Hello")).text == "Hi."
    assert sorted(child.deps) == sorted(["child", "gated", "grandchild"] * 3)


async def test_a_sub_agent_of_the_programs_own_stays_open(write, monkeypatch):
    shop = ModuleType("shop")
    shop.billing = Agent(ScriptedModel("Hi."), name="billing")
    monkeypatch.setitem(sys.modules, "shop", shop)
    await load_agent(write({"stack.yml": "tools: [shop:billing]"})).aclose()
    assert (await shop.billing.run("Hello")).text == "Hi."


def test_an_agent_never_gets_the_value_in_another_agents_env_file(write):
    for name, key in {"a": "sk-one", "b": "sk-two", "c": "sk-one"}.items():
        write({f"{name}/.env": f"DESK_KEY={key}", f"{name}/treadle.yml": "deps: ${DESK_KEY}"})
    assert [load_agent(name).deps for name in "ac"] == ["sk-one", "sk-one"]
    said = problem("b")
    assert ("DESK_KEY has another value in" in said, "sk-" in said) == (True, False)
    write({"a/.env": "DESK_KEY=sk-new"})
    assert load_agent("a").deps == "sk-new"
    os.environ["DESK_KEY"] = "sk-given"
    assert [load_agent(name).deps for name in "ab"] == ["sk-given", "sk-given"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tools.py", "import {0}"),
        ("tools.py", "def find():\n    from {0} import find"),
        ("tools.py", "from . import between"),
        ("treadle.yml", "tools: [{0}:find]"),
    ],
)
def test_an_agent_never_gets_another_agents_module(write, tmp_path, file, text):
    module = f"orders_{abs(hash(text))}"
    for name in "ab":
        write({f"{name}/{file}": text.format(module), f"{name}/{module}.py": "def find(): ..."})
        write({f"{name}/between.py": f"import {module}"})
    write({"c/tools.py": f"from . import {module}", f"c/{module}.py": ""})
    load_agent("a")
    assert f"would be {tmp_path / 'a' / module}.py" in problem("b")
    load_agent("c")


@pytest.mark.parametrize("plugin", ["files", "shell"])
@pytest.mark.parametrize("workspace", [".", "${PWD}"])
async def test_a_model_cannot_rewrite_its_own_agent_unasked(write, plugin, workspace):
    stack = f"plugins:\n- {plugin}:\n    workspace: {workspace}\n"
    write({"a/treadle.yml": stack, "a/work/notes.txt": ""})
    assert "this agent's own files" in problem("a")
    for safe in (f"{stack}    approval: true", stack.replace(f" {workspace}", " work")):
        write({"a/treadle.yml": safe})
        await load_agent("a").aclose()


def test_text_that_looks_like_a_number_is_kept_as_it_was_typed(write):
    stack = "name: +4915112345\ndescription: 2024_01\nmax_total_tokens: 1_000_000"
    agent = load_agent(write({"stack.yml": stack}))
    assert (agent.name, agent.description) == ("+4915112345", "2024_01")
    assert agent.max_total_tokens == 1_000_000
