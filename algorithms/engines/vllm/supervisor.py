"""Keep a vLLM server running with the policy's latest weights, and restart it if it dies.

The server's socket and weights are in a folder that only the user can enter. The ranks reach the server through a link
there, which exists only while the server has the latest weights.
"""

import contextlib
import errno
import logging
import re
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from algorithms.engines.vllm import process
from algorithms.engines.vllm.client import Client, Refused
from algorithms.engines.vllm.memory_files import MemoryFiles
from algorithms.engines.vllm.worker import LOAD_WEIGHTS
from algorithms.system.control import Control
from rewards.atomic_files import write_json
from rewards.errors import describe

log = logging.getLogger(__name__)

# The entries of the private folder.
SOCKET = "socket"
READY = "ready"  # a link to the socket, while the server has the latest weights
WEIGHTS = "weights"
LOST = "lost.json"  # why the server is not started again

ADAPTER_NAME = "policy"
ADAPTER_ID = 1  # vLLM numbers its adapters from 1
MAX_DEATHS = 3  # the server is given up once it has ended this often in one step
LOOK_SECONDS = 0.2  # between polls while waiting
PROBE_SECONDS = 2.0  # between health checks


class Supervisor:
    """Starts a vLLM server from a background thread, checks its health, restarts it and sends it weights."""

    def __init__(
        self, launch: process.Launch, folder: Path, startup_seconds: float, control: Control, *, has_adapter: bool
    ) -> None:
        self.launch = launch
        self.folder = folder
        self.startup_seconds = startup_seconds
        self.control = control
        self.has_adapter = has_adapter
        self.client = Client(folder / SOCKET, at_once=2)
        self.failure: str | None = None  # why the first start failed
        self._files: MemoryFiles | None = None
        self._deaths = 0
        self._is_up = self._knows_adapter = False
        self._lock = threading.Lock()  # guards the weight files and the record of what the server has loaded
        self._has_started = threading.Event()
        self._closing = threading.Event()
        self._is_broken = threading.Event()
        self._thread = threading.Thread(target=self._keep_running, daemon=True)
        self._thread.start()

    def wait_for_first_start(self, on_progress: Callable[[], None]) -> None:
        """Block until the server has started, its start has failed (see `failure`), or the run is asked to stop."""
        while not (self._has_started.wait(LOOK_SECONDS) or self.control.stop_reason):
            on_progress()

    def replace_weights(self, files: MemoryFiles) -> None:
        """Send new weights to the server. The caller keeps their files open until it has sent the next.

        Requests that are under way go on with the new weights. A server that is down gets them once it is back.
        """
        with self._lock:
            self._files = files
            self._deaths = 0
            if self._is_up:
                self._load()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.client.close()

    def _keep_running(self) -> None:
        """Run one server after another, until the run stops, the first start fails or too many die in one step."""
        while not self._closing.is_set():
            logged = self.launch.log.stat().st_size if self.launch.log.exists() else 0
            try:
                ending = self._run_once()
            except Exception as error:  # the ranks would wait for this thread for ever
                ending = f"could not be run ({describe(error)})"
            cause = f' after "{cause}"' if (cause := _first_error_in(self.launch.log, logged)) else ""
            if not self._has_started.is_set():
                self.failure = f"The vLLM server {ending} while starting{cause}. See {self.launch.log}."
                self._has_started.set()
                return
            self._deaths += 1
            if self._closing.is_set() or self.control.stop_reason or self._deaths >= MAX_DEATHS:
                lost = f"a vLLM server that ended {self._deaths} times in one step{cause}"
                reason = self.control.stop_reason or f"{lost} (see logs/{self.launch.log.name})"
                write_json(self.folder / LOST, reason, make_folder=False)
                return
            log.warning("The vLLM server %s%s, and is started again. See %s.", ending, cause, self.launch.log)
            self.control.ask_to_save()

    def _run_once(self) -> str:
        """Run one server until it exits, hangs, rejects weights or is closed, and return a phrase for how it ended."""
        (self.folder / SOCKET).unlink(missing_ok=True)
        self._is_broken.clear()
        server = self.launch.start()
        deadline = time.monotonic() + self.startup_seconds
        # The health check passes through the engine and each worker, so a hang in any of them holds it up.
        probe: Future[Any] | None = None
        asked = 0.0
        try:
            while server.poll() is None and not self._closing.wait(LOOK_SECONDS):
                if self._is_broken.is_set():
                    return "did not take the weights"
                if self._is_up:
                    # A server whose engine has died stops listening, but may wait for open requests for ever.
                    # A probe that could not connect proves nothing, since a busy server's queue may be full.
                    if (probe and probe.done() and isinstance(probe.exception(), Refused)) or not self._listens():
                        return "lost its engine"
                    if probe is None or (probe.done() and time.monotonic() > asked + PROBE_SECONDS):
                        probe = self._start_post("/collective_rpc", method="check_health")
                        asked = time.monotonic()
                    elif not probe.done() and time.monotonic() > asked + self.startup_seconds:
                        return f"did not answer for rollout.vllm.startup_seconds={self.startup_seconds:g}"
                elif self._listens():
                    self._take_into_use()
                elif time.monotonic() > deadline:
                    return f"ran out of rollout.vllm.startup_seconds={self.startup_seconds:g}"
            return f"exited with code {server.returncode}"
        finally:
            self._retire(server)

    def _listens(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(str(self.folder / SOCKET)) in (0, errno.EAGAIN)  # the latter if its queue is full

    def _take_into_use(self) -> None:
        with self._lock:
            self._is_up = True
            self._knows_adapter = False
            if self._files:
                self._load()
        self._has_started.set()

    def _retire(self, server: subprocess.Popen[bytes]) -> None:
        (self.folder / READY).unlink(missing_ok=True)
        process.end(server)
        with self._lock:
            self._is_up = False
            (self.folder / READY).unlink(missing_ok=True)

    def _load(self) -> None:
        """Pause the server, load the latest weights into it and mark it ready. On failure, mark it for a restart."""
        assert self._files
        path = str(self.folder / WEIGHTS)
        try:
            self._post("/pause?mode=keep&clear_cache=false")
            self._files.show_in(Path(path))
            if not self.has_adapter:
                self._post("/collective_rpc", method=LOAD_WEIGHTS, kwargs={"weights_path": path})
                self._post("/reset_encoder_cache")  # the workers have dropped their images' features
            elif self._knows_adapter:
                # vLLM reads a removed adapter again for its next pass. With load_inplace it would for every pass.
                self._post("/collective_rpc", method="remove_lora", args=[ADAPTER_ID])
            else:
                self._post("/v1/load_lora_adapter", lora_name=ADAPTER_NAME, lora_path=path)
                self._knows_adapter = True
            self._post("/resume")
        except (ConnectionError, Refused) as error:
            log.warning("The weights could not be sent to the vLLM server: %s", describe(error))
            (self.folder / READY).unlink(missing_ok=True)
            self._is_broken.set()
            return
        with contextlib.suppress(FileExistsError):
            (self.folder / READY).symlink_to(SOCKET)

    def _start_post(self, route: str, **body: Any) -> Future[Any]:
        return self.client.start(self.client.post(route, body))

    def _post(self, route: str, **body: Any) -> None:
        reply = self._start_post(route, **body)
        deadline = time.monotonic() + self.startup_seconds
        while not wait([reply], LOOK_SECONDS).done:
            is_given_up = time.monotonic() > deadline or self.control.stop_reason or self._closing.is_set()
            if is_given_up or not self._listens():
                reply.cancel()
                raise ConnectionError(f"{route} gave no answer")
        reply.result()


def _first_error_in(log_file: Path, start: int) -> str | None:
    """The first exception that a server has logged after byte `start` of its log. Later ones only follow from it."""
    text = log_file.read_bytes()[start:].decode(errors="replace") if log_file.exists() else ""
    _, _, after = text.partition("Traceback (most recent call last)")
    found = re.search(r"(?:^|[\])] )([\w.]*(?:Error|Exception)\b.*)", after, re.MULTILINE)  # after the line's prefix
    return found[1][:300] if found else None
