"""A real PostgreSQL server on loopback, which a test can stop, start and restart.

Import the `postgres` and `postgres_url` fixtures, and mark the test `needs("initdb")`.
"""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg
import pytest

PASSWORD = "hunter2-treadle"


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    """Use it with `with`. `database()` makes an empty database, and returns its URL."""

    def __init__(self, **settings):
        self._settings = {"shared_buffers": "32MB", "max_connections": 200} | settings
        self._folder = Path(tempfile.mkdtemp(prefix="treadle-postgres-"))
        self._process = None
        self._as = {"cwd": self._folder}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self._folder, "nobody")
            self._as |= {"user": "nobody", "group": self._nobodys_group(), "extra_groups": []}
        self.port = _free_port()

    @staticmethod
    def _nobodys_group():
        import pwd

        return pwd.getpwnam("nobody").pw_gid

    def __enter__(self):
        try:
            (self._folder / "password").write_text(PASSWORD)
            (self._folder / "password").chmod(0o644)
            options = "-D data -U treadle --pwfile password -A scram-sha-256 -E UTF8 --no-locale -N"
            command = [shutil.which("initdb"), *options.split()]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def url(self, database="postgres"):
        return f"postgresql://treadle:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def schema(self):
        """As `database`, but much quicker: the URL of an empty schema."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}&application_name={name}"

    @contextlib.contextmanager
    def pooler(self, mode="transaction", size=3):
        """The URL of an empty database, behind a PgBouncer with `size` connections to it."""
        name, port = self.database().rpartition("/")[2], _free_port()
        (self._folder / "users").write_text(f'"treadle" "{PASSWORD}"\n')
        (self._folder / "pooler.ini").write_text(
            f"[databases]\n{name} = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = users\npool_mode = {mode}\n"
            f"default_pool_size = {size}\nserver_round_robin = 1\n"
        )
        url = f"postgresql://treadle:{PASSWORD}@127.0.0.1:{port}/{name}"
        with subprocess.Popen([shutil.which("pgbouncer"), "-q", "pooler.ini"], **self._as) as child:
            try:
                while psycopg.pq.PGconn.ping(url.encode()) != psycopg.pq.Ping.OK:
                    assert child.poll() is None, "PgBouncer did not start."
                    time.sleep(0.02)
                yield url
            finally:
                child.kill()

    def start(self):
        """Start the server unless it runs, and return once it takes connections."""
        if self._process:
            return
        place = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (self._settings | place).items()]
        log = self._folder / "log"
        with log.open("ab") as output:
            command = [shutil.which("postgres"), "-D", "data", *options]
            self._process = subprocess.Popen(command, stdout=output, stderr=output, **self._as)
        deadline = time.monotonic() + 60
        while psycopg.pq.PGconn.ping(self.url().encode()) != psycopg.pq.Ping.OK:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")
            time.sleep(0.02)

    def stop(self, *, crash=False):
        """With `crash`, it writes no checkpoint, and has to recover when it starts."""
        if process := self._process:
            self._process = None
            process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            process.wait(60)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()


@functools.cache
def _shared():
    server = Postgres(fsync="off").__enter__()
    atexit.register(server.__exit__)
    return server


@pytest.fixture
def postgres():
    """The one server of this test process. If a test leaves it stopped, the next starts it."""
    server = _shared()
    server.start()
    return server


@pytest.fixture
def postgres_url():
    """The URL of an empty store."""
    server = _shared()
    server.start()
    return server.schema()
