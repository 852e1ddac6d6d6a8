"""The loop in this process, on the tiny task."""

import pytest

from algorithms import loop
from algorithms.config.job import Job
from algorithms.control import Control
from algorithms.training.ranks import Ranks
from launcher.config.composition import Composer
from launcher.config.points import expand
from launcher.planning.planner import Planner
from rewards.support import plugins
from tests.support import merged


@pytest.fixture
def train(inputs, tmp_path):
    def run(*overrides, name=None, control=None, algorithm=None):
        [point] = expand(Composer(), merged(inputs, ["hardware=local", *overrides]), multirun=False)
        plan, folder = Planner().plan(point), tmp_path / (name or str(len(list(tmp_path.iterdir()))))
        folder.mkdir(exist_ok=True)
        (folder / "examples").write_text(plan.data.splits.to_jsonl())
        job = Job(plan.config, plan.sizes, plan.model_files, folder / "examples", folder, plan.helper_files)
        algorithm = algorithm or plugins.load(plan.config.algo._target_)
        if plan.config.algo.runs_stock_trl:
            algorithm(plan.config.algo).run(job, Ranks(), control or Control())
        else:
            loop.train(algorithm(plan.config.algo), job, Ranks(), control or Control())
        return folder

    return run


@pytest.fixture
def reward_file(tmp_path_factory):
    def write(body):
        file = tmp_path_factory.mktemp("reward") / "reward.py"
        file.write_text(f"import random\ndef reward(completions, trainer_state, **_):\n    {body}\n")
        return f"reward.function={file}:reward"

    return write
