"""docs/steering.md as it stands, on the tiny task in place of the demo. Also the Python API and `--watch`."""

import asyncio
import datetime
import re
import shlex

import pytest

from launcher import api, scheduler
from launcher.results.headings import heading_of
from launcher.runs import gpu_use
from launcher.runs.waiting import why_it_waits
from tests.support import REPOSITORY, launch, merged, outcome_of

PAGE = (REPOSITORY / "docs" / "steering.md").read_text()
BRIEF, SCRIPT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
COMMANDS = [line for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()]


@pytest.mark.processes
def test_the_page_runs(project, capsys):
    (project.folder / "brief.py").write_text(BRIEF)
    said = {}
    for _, *words in map(shlex.split, COMMANDS):
        task = merged(project.inputs, ["train.max_steps=12"]) if "=" in words[0] else []
        result = launch(*task, *words)
        assert result.code == 0, result.err
        said[words[0]] = result.out
    assert re.search(r"reward [▁-█]{12} .*\n.*length [▁-█]{12} ", said["status"])
    assert re.search("checkpoint-10 +keep: run .* needs it", said["clean"])
    assert "Where they disagree most" in said["score"]
    assert (project.folder / "branches.pdf").read_bytes().startswith(b"%PDF")
    assert outcome_of(api.load("first", "elsewhere").folder) == outcome_of(api.load("first").folder)
    exec(SCRIPT, {})
    assert re.search(r"0.003 -> 0.0002.*\ncompleted \d", capsys.readouterr().out, re.DOTALL)


def test_in_a_notebooks_event_loop_each_plan_tries_the_reward_as_it_is_then(project):
    words = merged(project.inputs, ["reward.function=own.py:reward"])
    (project.folder / "own.py").write_text("import of_the_notebook\nreward = of_the_notebook.reward\n")

    async def cell(body):
        (project.folder / "of_the_notebook.py").write_text(f"async def reward(completions, **_):\n    {body}\n")
        return api.plan(*words)

    assert asyncio.run(cell("return [0.5] * len(completions)"))["max_steps"] == 6
    with pytest.raises(api.InputError, match="just edited"):
        asyncio.run(cell("raise ValueError('just edited by hand')"))


@pytest.mark.processes
def test_a_local_run_that_fails_raises_and_can_still_be_loaded(project):
    project.script("die", step=1)
    with pytest.raises(api.RunError, match="SIGKILL"):
        api.launch(*project.inputs, "name=doomed")
    assert api.load("doomed").state == "failed"


def test_a_waiting_job_says_when_it_should_start():
    soon = datetime.datetime.now() + datetime.timedelta(days=2)
    waiting = scheduler.JobState("7", "PENDING", "JobArrayTaskLimit", start=soon)
    assert why_it_waits(waiting).startswith(f"should start at {soon:%a %d %b %H:%M}; JobArrayTaskLimit: hardware.")


def test_the_use_of_all_nodes_gpus_is_read_from_nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$3" = --id=2,3 ] && echo "90, 61440, 81920\n70, 1024, 81920"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(gpu_use, "LOOK_SECONDS", None)  # which ends its loop
    for rank in (0, 2):
        with pytest.raises(TypeError):
            gpu_use.keep_noting_gpu_use(tmp_path, rank)
    assert str(gpu_use.gpu_use_in(tmp_path)) == "4 GPU(s): 80% busy, up to 60 of 80 GB"


@pytest.mark.parametrize(
    ("metric", "heading"),
    [("eval_reward", "Held-out reward"), ("eval_gsm/pass@4", "gsm pass@4"), ("rewards/format/mean", "Format reward")],
)
def test_a_table_names_a_metric_in_words(metric, heading):
    assert heading_of(metric) == heading


def test_the_plan_shows_a_row_of_each_part_of_a_mixture(project):
    [file] = [word.partition("=")[2] for word in project.inputs if word.startswith("dataset.path=")]
    (project.folder / "more.csv").write_text("prompt\n" + "".join(f"k {letter}\n" for letter in "abcdef"))
    parts = [f"+dataset.mixture.one.path={file}", "+dataset.mixture.two.path=more.csv", "dataset.path=null"]
    [found] = project.launch("plan", "--json", *parts).json
    assert {example["part"] for example in found["examples"]} == {"one", "two"}
