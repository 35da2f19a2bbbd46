import subprocess
import sys

USERS_TESTS = """
import contextlib
from treadle import Agent

agent = Agent("claude-sonnet-5-6", name="desk")

def test_scripted(fake_models):
    fake_models.script("Hi", agent=agent)
    assert agent.run_sync("Hello").text == "Hi"

def test_swallowed(fake_models):
    with contextlib.suppress(Exception):
        agent.run_sync("Hello")

def test_unused(fake_models):
    fake_models.script("Never")
"""


def test_a_wrong_script_fails_the_users_test(tmp_path):
    (tmp_path / "test_desk.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed" in shown and "error" not in shown.splitlines()[-1]
    assert "Nothing is scripted for agent 'desk'" in shown
    assert "1 unused, from 'Never'" in shown


def test_the_plugin_loads_nothing_else_and_the_kit_needs_no_pytest():
    def loaded(code):
        command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
        return subprocess.check_output(command, text=True).split()

    modules = loaded("import treadle.testing.pytest_plugin")
    assert len([name for name in modules if name.startswith("treadle")]) == 3
    assert "pytest" not in loaded("from treadle.testing import *")


async def test_the_fixture_works_in_async_tests(fake_models):
    from treadle import Agent

    fake_models.script("Hi")
    assert (await Agent("gpt-5").run("Hello")).text == "Hi"
