"""vLLM servers on GPUs of their own on each node. The node's first rank runs them, and all its ranks ask them."""

import asyncio
import base64
import collections
import contextlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from algorithms.config.job import Job
from algorithms.engines.vllm import process
from algorithms.engines.vllm.backend import Sampled, VllmRequest
from algorithms.engines.vllm.client import Client, Refused
from algorithms.engines.vllm.images import VllmImages
from algorithms.engines.vllm.memory_files import MemoryFiles
from algorithms.engines.vllm.supervisor import ADAPTER_NAME, LOST, READY, SOCKET, Supervisor
from algorithms.engines.vllm.weights import adapter_weights, merged_weights
from algorithms.models.actor import Actor
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from rewards.atomic_files import read_json
from rewards.errors import RunError

RETRY_SECONDS = 1.0
MAX_SERVER_ERRORS = 30  # for one request. A server whose engine has died gives them for a few seconds, and then exits


class Server:
    """A rank's connection to its node's vLLM servers. The node's first rank also runs them and sends them weights."""

    def __init__(self, actor: Actor, job: Job, ranks: DistributedContext, control: Control) -> None:
        """Start the servers in the background, if this is the node's first rank, and connect to them."""
        rollout = actor.recipe.rollout
        self.actor = actor
        self.job = job
        self.ranks = ranks
        self.control = control
        self.loaded_version = -1
        self.has_adapter = bool(process.served_lora_rank(actor))
        self.at_once = job.sizes.generation_batch * (1 + rollout.max_staleness)  # this rank's open requests
        self._images = VllmImages(actor)
        self._files = MemoryFiles()
        self._server_of: dict[int, int] = {}  # by the origin of a request
        cores = process.give_up_cores(ranks, rollout.vllm.server_gpus) if job.on_gpu else []
        count = job.sizes.vllm_replicas if ranks.local_rank == 0 else 0
        # Not in TMPDIR: a socket's path may have only 107 bytes.
        own = [Path(tempfile.mkdtemp(prefix="rl-launch-vllm-", dir="/tmp")) for _ in range(count)]
        self.folders = ranks.gather(own)[ranks.rank - ranks.local_rank]
        if not all(folder.is_dir() for folder in self.folders):
            raise RunError(
                "The ranks of a node must share /tmp to reach their vLLM server. Bind it in hardware.wrapper."
            )
        self.clients = [Client(folder / READY, self.at_once) for folder in self.folders]
        self.supervisors = [self._start(process.Replica(number, count), cores) for number in range(count)]

    def _start(self, replica: process.Replica, cores: Sequence[int]) -> Supervisor:
        """Start one of the node's servers, on its share of `cores`."""
        actor = self.actor
        folder = self.folders[replica.number]
        cores = replica.share(cores)
        sequences = self.at_once * process.ranks_on_this_node()  # whole groups go to one server, so its share varies
        name = f"vllm-{self.ranks.rank}-{replica.number}.log" if replica.number else f"vllm-{self.ranks.rank}.log"
        launch = process.Launch(
            command=process.command(actor, folder / SOCKET, replica.of, sequences),
            environment=process.environment(actor, folder, cores, replica),
            cores=cores,
            log=self.job.folder / "logs" / name,
        )
        seconds = actor.recipe.rollout.vllm.startup_seconds
        return Supervisor(launch, folder, seconds, self.control, has_adapter=self.has_adapter)

    @contextlib.contextmanager
    def serving(self, policy_version: int) -> Iterator[None]:
        if self.loaded_version != policy_version:
            self._send_weights()
            self.loaded_version = policy_version
        yield

    def _send_weights(self) -> None:
        """Give the servers the policy's adapters or its merged weights. Every rank calls this."""
        weights = (adapter_weights if self.has_adapter else merged_weights)(self.actor.policy)
        heartbeat = self.control.heartbeat
        if self.supervisors:
            files = MemoryFiles()
            if self.has_adapter:
                config = self.actor.policy.model.peft_config["default"].to_dict()
                files.add("adapter_config.json", json.dumps(config, default=sorted).encode())
            files.add_weights(
                "adapter_model.safetensors" if self.has_adapter else "model.safetensors", weights, heartbeat
            )
            for supervisor in self.supervisors:
                supervisor.wait_for_first_start(heartbeat)
            with ThreadPoolExecutor(len(self.supervisors)) as threads:
                list(threads.map(lambda supervisor: supervisor.replace_weights(files), self.supervisors))
            self._files.close()
            self._files = files
        elif self.actor.sharded_over:  # the first rank needs this one's slices
            collections.deque(weights, maxlen=0)
        self._server_of = {}
        own = [supervisor.failure for supervisor in self.supervisors if not self.control.stop_reason]
        for failures in self.ranks.gather(own):
            if failure := next(filter(None, failures), None):
                raise RunError(failure)

    def submit(self, request: VllmRequest) -> Future[Sampled]:
        """Send a server one HTTP request for this completion alone, since a request has only one seed.

        Prompts take turns among the node's servers, and all that follows from a prompt stays with its server.
        """
        next_in_turn = (len(self._server_of) + self.ranks.local_rank) % len(self.clients)
        server = self._server_of.setdefault(request.origin, next_in_turn)
        return self.clients[server].start(self._ask(server, request))

    def advance(self) -> bool:
        """Return False, since the servers sample without the caller's thread."""
        return False

    async def _ask(self, server: int, request: VllmRequest) -> Sampled:
        """Repeat a request until that server answers. If it never will, ask the run to stop, so that it saves."""
        model = ADAPTER_NAME if self.has_adapter else process.MODEL_NAME
        ids, digests = self._images.split(request.prompt)
        body: dict[str, Any] = {"model": model, "token_ids": ids, "sampling_params": request.options}
        if digests:
            parts = [{"type": "image_url", "url": self._images.data_url(one), "uuid": one} for one in digests]
            body |= {"content_parts": parts, "return_token_ids": True}
        errors = 0
        while True:
            try:
                body["cache_salt"] = f"step {self.loaded_version}"  # no prefix may come from the cache of older weights
                answer = await self.clients[server].post("/inference/v1/generate", body)
                if digests:
                    self._images.check(request.prompt, answer["prompt_token_ids"])
                return _sampled_in(answer["choices"][0])
            except Refused as error:
                if error.status < 500 or (errors := errors + 1) == MAX_SERVER_ERRORS:
                    self.control.ask_to_stop(
                        f"a vLLM server that refuses a request with {' '.join(str(error).split())}"
                    )
            except ConnectionError:
                errors = 0
                if reason := read_json(self.folders[server] / LOST):
                    self.control.ask_to_stop(reason)
            await asyncio.sleep(RETRY_SECONDS)

    def close(self) -> None:
        for client in self.clients:
            client.close()
        for supervisor in self.supervisors:
            supervisor.close()
            shutil.rmtree(supervisor.folder, ignore_errors=True)
        self._files.close()


def _sampled_in(choice: dict[str, Any]) -> Sampled:
    """The tokens in a server's answer, with their log-probs and any routing, which comes as a .npy file in base64."""
    encoded = choice.get("routed_experts")
    routes = np.load(io.BytesIO(base64.b64decode(encoded))) if encoded else None
    return Sampled(choice["token_ids"], [one["logprob"] for one in choice["logprobs"]["content"]], routes)
