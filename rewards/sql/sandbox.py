"""Run untrusted SQL: read-only, in parallel, and within limits of time, rows and memory."""

import contextlib
import json
import queue
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from rewards.config import SqlConfig
from rewards.sql import sandbox_process
from rewards.sql.metrics import Rows


class Query(NamedTuple):
    database: str
    sql: str


@dataclass(frozen=True)
class Result:
    rows: Rows | None = None
    error: str | None = None  # why there are no rows

    @property
    def timed_out(self) -> bool:
        return (self.error or "").startswith(sandbox_process.TOO_SLOW)

    @classmethod
    def from_json(cls, reply: dict[str, Any]) -> "Result":
        rows = reply.get("rows")
        return cls(None if rows is None else [tuple(row) for row in rows], reply.get("error"))


class SandboxError(Exception):
    """The database or the sandbox failed, so nothing is known about the query."""


class Sandbox:
    def __init__(self, config: SqlConfig) -> None:
        self.workers = config.workers
        self.limits = {name: getattr(config, name) for name in ("timeout_seconds", "max_rows", "max_memory_mb")}
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        weakref.finalize(self, _close_all, self._idle)

    def run(self, queries: Sequence[Query]) -> list[Result]:
        """The result of each query. Equal queries, which a group is full of, run once."""
        distinct = list(dict.fromkeys(queries))
        with ThreadPoolExecutor(self.workers) as threads:
            results = dict(zip(distinct, threads.map(self._run_one, distinct), strict=True))
        return [results[query] for query in queries]

    def _run_one(self, query: Query) -> Result:
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            command = [sys.executable, "-I", "-S", sandbox_process.__file__]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(query._asdict() | self.limits).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        if not line.endswith(b"\n"):
            process.communicate()
            if process.returncode == -signal.SIGALRM:
                return Result(error=f"{sandbox_process.TOO_SLOW} {self.limits['timeout_seconds']:g} s")
            raise SandboxError(f"the SQL process ended with code {process.returncode}")
        self._idle.put(process)
        reply = json.loads(line)
        if "broken" in reply:
            raise SandboxError(f"cannot read the database {query.database}: {reply['broken']}")
        return Result.from_json(reply)


def _close_all(idle: queue.SimpleQueue[subprocess.Popen[bytes]]) -> None:
    while not idle.empty():
        idle.get().communicate()
