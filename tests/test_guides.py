"""The tutorial and the Django recipe work as written: their files are saved, and really run."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.support.server import Call, Server
from tests.test_docs import FENCED, ROOT


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The server that any agent with no model of its own reaches, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TREADLE_MODEL", "scripted")
    (presets := Path(os.environ["XDG_CONFIG_HOME"], "treadle/models.toml")).parent.mkdir(
        parents=True
    )
    with Server() as server:
        presets.write_text(f'[scripted]\nmodel = "small"\nbase_url = "{server.url}"')
        yield server


def follow(page):
    """Add each titled block to its file as a reader comes to it, and yield each command."""
    for kind, text in FENCED.findall((ROOT / "docs" / page).read_text()):
        if title := re.fullmatch(r'python title="(.*)"', kind):
            (path := Path(title[1])).parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.write(text)
        elif kind == "sh":
            yield from text.splitlines()


def shell(command):
    return subprocess.run(command, shell=True, input="", capture_output=True, text=True)


def serves(command):
    """Whether a command that runs until it is stopped becomes ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command.split(), "--port", str(port)]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/readyz"):
                    return True
                time.sleep(0.05)
        finally:
            process.terminate()
    return False


def test_the_tutorial(model):
    model.script += [Call("find_order", {"order_id": "1042"}), "Shipped.", "It cost $49."]
    model.script += [Call("refund", {"order_id": "1042"}), "It is refunded."]
    request, codes, paid = "", [], []
    for command in follow("tutorial.md"):
        if command.startswith(("treadle serve", "treadle worker")):
            assert serves(command), command
            continue
        done = shell(command.replace("REQUEST", request))
        assert done.returncode in (0, 3), (command, done.stdout, done.stderr)
        if "approvals list" in command:
            request = re.search(r"\b[0-9a-f]{24}\b", done.stdout)[0]
            paid.append(Path("refunds.txt").exists() and Path("refunds.txt").read_text())
        codes.append(done.returncode)
    assert codes.count(3) == 3  # The refund waits once, and the return twice.
    assert paid == [False, "1042 4900\n"]
    assert Path("refunds.txt").read_text() == "1042 4900\n1043 2500\n"
    assert not model.script


PROJECT = """
import json
import django
from celery import Celery
from django.conf import settings
from django.core.management import call_command

settings.configure(
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    TREADLE_STORE="support.db",
)
django.setup()
call_command("migrate", verbosity=0)
Celery().conf.update(task_always_eager=True, task_eager_propagates=True)

from django.contrib.auth.models import User
from support.tasks import answer, approve

ada = User.objects.create(username="ada", email="old@example.com")
first, redelivered = (answer.delay(ada.pk, 7, "I have moved.").get() for _ in range(2))
before = User.objects.get().email
text = approve.delay(ada.pk, first["requests"][0], "grace").get()
print(json.dumps([first == redelivered, before, text, User.objects.get().email]))
"""


def test_the_django_and_celery_recipe(model):
    model.script += [Call("change_email", {"address": "new@example.com"}), "Done."]
    assert not list(follow("recipes.md"))
    done = subprocess.run([sys.executable, "-c", PROJECT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [True, "old@example.com", "Done.", "new@example.com"]
