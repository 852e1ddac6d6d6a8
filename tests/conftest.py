import contextlib
import functools
import gc
import json
import os
import random
import shutil
import tempfile
from unittest import mock

import pytest
from hypothesis import settings

# Before anything imports torch or wandb. One thread each, because tests and ranks run side by side.
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.pop("SLURM_JOB_ID", None)
os.environ.pop("RL_LAUNCH_CONFIG_DIR", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"sandbox", "trained"} & {*item.fixturenames}:
            item.add_marker("processes")
    # Files that start processes go first, so that short ones are left to even out the workers' ends.
    starts_processes = {item.path for item in items if item.get_closest_marker("processes")}
    items.sort(key=lambda item: item.path not in starts_processes)
    gc.freeze()  # the libraries' millions of objects, which every collection would look through again


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaks


@pytest.fixture(scope="session", autouse=True)
def shapes_built_once():
    """Building a preset's large model on the meta device takes a second, and many tests plan the same one."""
    from launcher.planning import planner

    built, inspect_model = {}, planner.inspect_model

    def remembered(model, folder):
        if folder:
            return inspect_model(model, folder)
        return built.get(repr(model)) or built.setdefault(repr(model), inspect_model(model, folder))

    with mock.patch.object(planner, "inspect_model", remembered):
        yield


@pytest.fixture(scope="session", autouse=True)
def options_merged_once():
    from tests import quick_compose

    with mock.patch("hydra.compose", quick_compose.compose):
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RL_LAUNCH_CACHE": folder, "XDG_CONFIG_HOME": f"{folder}/config"}
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_start(request):
    """Ranks are forks of a process that has imported the libraries. See quick_start/sitecustomize.py."""
    from tests.support import warm_ranks

    is_needed = any(item.get_closest_marker("processes") for item in request.session.items)
    with warm_ranks() if is_needed else contextlib.nullcontext():
        yield


@pytest.fixture
def cold_ranks(monkeypatch):
    """For tests of how a rank starts, and those that need a GPU."""
    monkeypatch.delenv("RL_LAUNCH_TEST_WARM")


@pytest.fixture(scope="session", autouse=True)
def no_real_cluster(tmp_path_factory):
    """Hide this machine's SLURM. The tests in tests/cluster put their sandbox in front of this in turn."""
    folder = tmp_path_factory.mktemp("no-slurm")
    for command in ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue"):
        (folder / command).write_text("#!/bin/sh\nexit 1\n")
        (folder / command).chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"


@pytest.fixture
def no_hub(monkeypatch, tmp_path):
    """Presets then plan from their shipped shapes."""
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))


@pytest.fixture(scope="session")
def shared_data():
    from tests.support import SHARED_DATA, require

    require(SHARED_DATA.is_dir(), f"the real data samples are not in {SHARED_DATA}; set RL_LAUNCH_TEST_DATA")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """A function that gives the folder of a tiny model of a family that sees."""
    from tests.tiny_families import save_seeing_model

    return functools.cache(lambda family: save_seeing_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, tiny_model):
    """The overrides of a tiny task. Equal in every test, so that equal runs have equal ids."""
    from tests.support import write_task

    return write_task(tmp_path_factory.mktemp("task"), tiny_model)


@pytest.fixture(scope="session")
def game(tmp_path_factory, tiny_model):
    """The overrides that turn the tiny task into a tiny game. Its words are single letters."""
    draw, file = random.Random(0), tmp_path_factory.mktemp("game") / "documents.json"
    documents = [" ".join(draw.choices("abcdefgh", k=draw.randint(4, 12))) for _ in range(10)]
    file.write_text(json.dumps([{"document": text, "summary": text[:3]} for text in documents]))
    return [
        *("algo=summary_game", "dataset=xsum", f"dataset.path={file}", "reward.function=null", "train.max_steps=2"),
        *("dataset.max_prompt_length=16", "dataset.prompt_template={text}", "rollout.min_completion_length=2"),
        *(f"reward.reconstruction.model={tiny_model}", "reward.reconstruction.max_length=24"),
        *("reward.reconstruction.prompt_template=ab {summary}", "algo.mini_batch_size=8", "eval.metrics=[]"),
    ]


@pytest.fixture
def project(tmp_path, inputs, monkeypatch):
    """An empty working folder in which `launch` can be called."""
    from tests.support import Project

    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path, inputs)
    yield project
    project.end_processes()


@pytest.fixture(scope="module")
def uninterrupted(inputs, tmp_path_factory):
    """The folder of a run with these overrides that nothing disturbed."""
    from tests.support import launch, merged

    folders = {}

    def run(*overrides):
        if overrides not in folders:
            runs_dir = tmp_path_factory.mktemp("runs")
            result = launch(*merged(inputs, overrides), f"runs_dir={runs_dir}")
            assert result.code == 0, result.err
            [folders[overrides]] = runs_dir.glob("[!.]*")
        return folders[overrides]

    return run


@pytest.fixture
def train(inputs, tmp_path, monkeypatch):
    """A job in this process, on the tiny task unless the overrides stand `alone`."""
    from algorithms import runners
    from algorithms.config.job import Job
    from algorithms.system.control import Control
    from algorithms.system.distributed import DistributedContext
    from launcher.config.composition import Composer
    from launcher.config.points import expand
    from launcher.planning.planner import Planner
    from tests.support import merged

    def run(*overrides, name=None, control=None, algorithm=None, config_dir=None, alone=False, parts=None):
        [point] = expand(
            Composer(config_dir), merged([] if alone else inputs, ["hardware=local", *overrides]), multirun=False
        )
        plan, folder = Planner().plan(point), tmp_path / (name or str(len(list(tmp_path.iterdir()))))
        folder.mkdir(exist_ok=True)
        shutil.copy(plan.data.splits.file, folder / "examples")
        job = Job(plan.config, plan.sizes, plan.model_files, plan.data.splits.file, folder, plan.auxiliary_files)
        if algorithm:
            monkeypatch.setattr("tests.support.Local", algorithm, raising=False)
            plan.config.algo._target_ = "tests.support.Local"
        runners.run(job, DistributedContext(), control or Control(), parts)
        return folder

    return run


@pytest.fixture
def reward_file(tmp_path_factory):
    def write(body):
        file = tmp_path_factory.mktemp("reward") / "reward.py"
        file.write_text(f"import random\ndef reward(completions, trainer_state, **_):\n    {body}\n")
        return f"reward.function={file}:reward"

    return write
