"""Start and end the process of a vLLM server, and choose its command line, GPUs and CPU cores."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import torch

from algorithms.engines.vllm.backend import ON_CPUS, model_options
from algorithms.models.actor import Actor
from algorithms.system.distributed import DistributedContext

T = TypeVar("T")

MODEL_NAME = "base"
MOST_SEQUENCES = 1024  # that a server decodes at once, as vLLM itself allows on its largest GPUs
CACHE_BYTES_ON_CPUS = 2**30
_OF_THE_RANKS = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_OF_THE_RANKS |= {"PYTORCH_ALLOC_CONF"}  # vLLM's GPUs cannot share expandable segments
_SET_PARENT_DEATH_SIGNAL = 1  # for Linux's prctl


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class Replica(NamedTuple):
    """One of the vLLM servers among which a node's serving GPUs and their cores are divided."""

    number: int = 0
    of: int = 1

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This server's consecutive share of the GPUs or cores."""
        return items[len(items) * self.number // self.of : len(items) * (self.number + 1) // self.of]


def command(actor: Actor, socket: Path, replicas: int, sequences: int) -> list[str]:
    """Return the `vllm serve` command line for one of a node's `replicas` servers, on a Unix socket.

    It decodes up to `sequences` at once.
    """
    settings = actor.recipe.rollout.vllm
    options = model_options(actor, min(sequences, MOST_SEQUENCES)) | {
        "uds": socket,
        "served_model_name": MODEL_NAME,
        "disable_uvicorn_access_log": True,
        "enable_scale_out": True,  # the route that takes and gives token ids
    }
    if actor.policy.device.type == "cpu":
        options["kv_cache_memory_bytes"] = CACHE_BYTES_ON_CPUS
    else:
        options["tensor_parallel_size"] = settings.server_gpus // replicas
        options["gpu_memory_utilization"] = settings.memory_share or 0.9
    if rank := served_lora_rank(actor):
        options |= {"enable_lora": True, "max_lora_rank": rank}
    words = [_flag(name.replace("_", "-"), value) for name, value in options.items()]
    return [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", actor.files.weights, *words]


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def served_lora_rank(actor: Actor) -> int | None:
    """Return the LoRA rank that vLLM reserves for the policy's adapters, or None if it gets whole weights instead."""
    return None if actor.files.adapter else actor.recipe.model.served_lora_rank(actor.policy.model.config.model_type)


def environment(actor: Actor, folder: Path, cores: Sequence[int], replica: Replica) -> dict[str, str]:
    """Return a vLLM server's environment variables, which give it its share of the GPUs after those of the ranks.

    `folder` must be private, since vLLM puts its internal sockets there too.
    """
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_THE_RANKS}
    ours = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}  # the routes that load weights
    ours |= {"VLLM_RPC_BASE_PATH": str(folder), "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if actor.policy.device.type == "cpu":
        return ON_CPUS | inherited | ours
    first = ranks_on_this_node()
    count = actor.recipe.rollout.vllm.server_gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = replica.share(visible[first:][:count] if visible[0] else [*map(str, range(first, first + count))])
    threads = {"OMP_NUM_THREADS": str(max(1, len(cores) // len(gpus)))} if cores else {}
    return inherited | ours | threads | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def give_up_cores(ranks: DistributedContext, server_gpus: int) -> list[int]:
    """Release some of this rank's CPU cores to the node's vLLM server, and return all the cores that the server gets.

    Every rank must call this. The server's share of the cores is its share of the GPUs. SLURM may give each rank cores
    of its own, or all of them the same. With too few to spare, the server gets none.
    """
    mine = sorted(os.sched_getaffinity(0))
    count = ranks_on_this_node()
    kept = len(mine) - len(mine) * server_gpus // (server_gpus + count)
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, mine[:kept])
    torch.set_num_threads(min(torch.get_num_threads(), kept))
    spared = ranks.gather(mine[kept:])[ranks.rank - ranks.local_rank :][:count]
    return sorted({core for cores in spared for core in cores})


@dataclass
class Launch:
    """How to start a vLLM server: its command line, environment, CPU cores and log file."""

    command: list[str]
    environment: dict[str, str]
    cores: Sequence[int]  # if empty, the server shares the rank's cores
    log: Path

    def start(self) -> subprocess.Popen[bytes]:
        """Start the server's process. It ends when the calling thread does, also if this process is killed."""
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)  # on SIGTERM, vLLM ends its own children
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # SLURM's warning is for the ranks
            if self.cores:
                os.sched_setaffinity(0, self.cores)

        self.log.parent.mkdir(exist_ok=True)
        with self.log.open("a") as log:
            return subprocess.Popen(
                self.command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=prepare,
            )


def end(process: subprocess.Popen[bytes]) -> None:
    """End a vLLM server and its child processes, which would outlive a killed server and keep the GPUs."""
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    psutil.wait_procs(children, 10)
