"""A real PostgreSQL on loopback, started by deploy/'s own script and with its secrets."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import psycopg

from ringyard.local.process import PortClaims
from tests.support.waiting import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"


def _programs() -> Path:
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert found, "PostgreSQL is missing; `make test` installs it"
    return Path(found).resolve().parent


class PostgreSQL:
    def __init__(self, folder: Path, port: int) -> None:
        self._folder, self._port, self._schemas = folder, port, count()
        self._process = None
        self._user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
        subprocess.run([DEPLOY / "make-secrets.sh", folder / "secrets"], check=True, stdout=subprocess.DEVNULL)
        shutil.copy(DEPLOY / "postgresql" / "start.sh", folder)
        for path in (folder, *folder.rglob("*")) if self._user else ():
            shutil.chown(path, self._user)
        self.password = (folder / "secrets/postgresql/password").read_text().strip()
        self.service_file = folder / "secrets/replica/pg_service.conf"
        # The certificate names the host `postgresql`, which `hostaddr` keeps from being looked up.
        options = f"hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={folder}/secrets/ca.crt"
        self.url = f"postgresql://ringyard:{self.password}@postgresql:{port}/ringyard?{options}"

    def start(self) -> None:
        folder = self._folder
        environment = {
            "PATH": f"{_programs()}:{os.defpath}",
            "TMPDIR": str(folder),
            "POSTGRESQL_DATA": str(folder),
            "POSTGRESQL_SECRETS": str(folder / "secrets/postgresql"),
        }
        command = ["sh", "start.sh", "-c", "listen_addresses=127.0.0.1", "-p", str(self._port), "-c", "fsync=off"]
        with (folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, env=environment, user=self._user, stdout=log, stderr=log
            )
        eventually(self._answers, 120)

    def crash(self) -> None:
        """Without a checkpoint, and without a word to its clients."""
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(30)

    def empty_database(self) -> str:
        """The URL of a new schema."""
        name = f"test{next(self._schemas)}"
        with psycopg.connect(self.url) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url}&options=-csearch_path%3D{name}"

    def _answers(self) -> bool:
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True


@contextmanager
def running_postgresql():
    # Not under pytest's folder, which the server's user may not enter.
    with tempfile.TemporaryDirectory(prefix="ringyard-postgresql-") as folder, closing(PortClaims()) as ports:
        server = PostgreSQL(Path(folder), ports.claim())
        try:
            server.start()
            yield server
        finally:
            server.crash()
