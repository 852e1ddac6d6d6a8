"""`launch chat`: talk to a run's final model or checkpoint in the terminal."""

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from algorithms.config.model import LoraConfig
from algorithms.system.run_folder import TRAINER_STATE
from launcher.commands.selection import one_run, split_words
from launcher.config.composition import Composer
from launcher.config.overriding import read_overrides, revise
from launcher.config.schema import RunConfig, with_values
from launcher.runs.follow_moved_run import followed
from launcher.runs.parents import Saved
from launcher.runs.run import Run
from launcher.terminal import printable, say, warn
from rewards.errors import InputError

if TYPE_CHECKING:
    from algorithms.chat import Chat

SETTINGS = (
    *("eval.temperature", "eval.top_k", "eval.top_p", "eval.max_completion_length", "eval.prompt_template"),
    *("dataset.system_prompt", "model.dtype", "seed"),
)
MOST_TOKENS = 32_768  # the longest conversation, unless the model's context is shorter


def main(args: Namespace) -> int:
    store, names, overrides = split_words(args, overrides_allowed=True)
    run = followed(one_run(store, names))
    composer = Composer(args.config_dir)
    source, keys = read_overrides(composer, overrides)
    for key in set(keys) - set(SETTINGS):
        raise InputError(f"{key} would do nothing in a chat, which takes {', '.join(SETTINGS)}.")
    one_answer = {"eval.num_samples": 1, "eval.pass_k": [], "eval.sets": {}}
    if "eval.temperature" in keys:
        one_answer |= {"eval.top_k": 0, "eval.top_p": 1.0}
    config = revise(with_values(run.config(), one_answer), source, keys)
    saved = Saved.chosen(run, args.checkpoint)
    chat = _load(run, config, saved)
    warn(f"Run {run.id}, {saved.name}. /reset starts again, and Ctrl-D ends.")
    if config.model.sees:
        warn("/image FILE adds an image to your next message.")
    if len(chat.fields) > 1:
        warn("Its prompt template takes several columns, so your text is sent as you type it.")
    if config.envs or config.rollout.tools.use:
        warn("Its tools and environment do not run here, and the model is not told of them.")
    for line in _lines():
        if line.strip() == "/reset":
            chat.history = []
            chat.attached = ""
        elif line.strip():
            try:
                _take(line, chat)
            except InputError as error:
                warn(f"error: {error}")
    return 0


def _take(line: str, chat: "Chat") -> None:
    """Attach the image that the user's line names, or else print the model's answer to that line."""
    command, _, file = line.strip().partition(" ")
    if command == "/image":
        chat.attach(Path(os.path.expanduser(file.strip().strip("'\""))))  # noqa: PTH111 (it never raises)
    else:
        is_cut = chat.answer(line, lambda text: print(printable(text), end="", flush=True))
        say(" [cut off]" if is_cut else "")


def _lines() -> Iterator[str]:
    """Yield the user's input lines until end of file, with a prompt if stdin is a terminal."""
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "")


def _load(run: Run, config: RunConfig, saved: Saved) -> "Chat":
    """Load a run's saved model for chatting, on this machine's first GPU if it has one.

    The run's files are read in place. Raises InputError if the model is not saved yet or does not fit in memory.
    """
    files = saved.files(run.shared, merge=False)
    if not (saved.folder / TRAINER_STATE).exists():
        raise InputError(f"Run {run.id} has no final model yet. Talk to a checkpoint, with --checkpoint last.")
    import torch
    import transformers

    from algorithms.chat import Chat
    from algorithms.config.algo import EvaluateConfig
    from algorithms.system.device import has_bfloat16
    from launcher.planning.inputs import hub
    from launcher.planning.inputs.architecture import inspect_model

    source = hub.relocate("model.path", config.model.path, files)
    if files.base:
        hub.fetch_weights(source)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = replace(config.model, lora=LoraConfig(), dtype=config.model.precision(has_bfloat16(device)))
    shape = inspect_model(model, source.folder)
    needed = shape.parameters * (2 if model.dtype == "bfloat16" else 4)
    free = torch.cuda.mem_get_info()[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free and not model.quantization:
        raise InputError(
            f"The model takes {needed / 2**30:.0f} GB, and this machine has {free / 2**30:.0f} free. Chat on a GPU "
            "node, as with srun --gpus=1 --pty launch chat RUN."
        )
    transformers.logging.disable_progress_bar()
    files = replace(files, weights=files.base or str(saved.folder), adapter=files.base and str(saved.folder))
    recipe = replace(config, model=model, algo=EvaluateConfig())
    return Chat(recipe, files, device, min(shape.context or MOST_TOKENS, MOST_TOKENS))
