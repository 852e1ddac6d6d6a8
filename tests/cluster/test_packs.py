"""Twelve ZeRO-2 runs in two allocations, and a search whose trials share one."""

import json
from pathlib import Path

import pytest

from tests.support import eventually, launch, outcome_of

SWEEP = ["-m", "seed=range(12)", "train.max_steps=2", "train.eval_steps=2"]
TWO_JOBS_OF_TWO_SLOTS = [
    *("hardware=slurm", "hardware.processes=null", "hardware.gpus_per_node=4", "hardware.cpus_per_task=1"),
    *("hardware.runs_per_job=2", "hardware.max_parallel=4"),
]


@pytest.fixture
def nominal_gpus(monkeypatch):
    """The sandbox hands out GPUs that do not exist, and the ranks compute on CPUs."""
    monkeypatch.setattr("launcher.planning.checks.hardware.idle_gpus", lambda *_: None)


def starts_of(run_id):
    return json.loads(Path("runs", run_id, "outcome.json").read_text())["starts"]


def test_a_time_limit_a_preemption_a_crash_and_a_cancel_leave_the_others_bit_identical(project, slurm, nominal_gpus):
    words = [*SWEEP, *TWO_JOBS_OF_TWO_SLOTS]
    ids = project.ids(*words)
    timed_out, crashed, cancelled, preempted = ids[0], ids[1], ids[6], ids[11]
    project.script("pause until signalled", step=1, run_id=timed_out)
    project.script("crash", step=1, run_id=crashed)
    project.launch(*words, "+hardware.sbatch.hold=true")
    jobs = {status["id"]: status["job_id"] for status in project.statuses()}
    assert len(set(jobs.values())) == 2
    assert jobs[timed_out] != jobs[preempted]
    assert "cancelled" in launch("cancel", cancelled).out

    slurm("scontrol", "release", jobs[timed_out])
    project.wait_until_paused()
    slurm("scancel", "--signal=USR2", jobs[timed_out])  # SLURM's warning of the time limit
    eventually(lambda: not Path("paused").exists())
    project.script("pause until signalled", step=1, run_id=preempted)
    slurm("scontrol", "release", jobs[preempted])
    project.wait_until_paused()
    node = slurm("squeue", "--noheader", "--format=%N", f"--jobs={jobs[preempted]}")
    slurm("sbatch", "--partition=urgent", f"--nodelist={node}", "--exclusive", "--output=/dev/null", "--wrap=true")
    eventually(lambda: not slurm("squeue", "--noheader"))

    others = dict.fromkeys(set(ids) - {crashed, cancelled}, "completed")
    assert project.states() == others | {crashed: "failed", cancelled: "cancelled"}
    assert [(one["step"] > 0, one["after_time_limit"]) for one in starts_of(timed_out)] == [(0, 0), (1, 1)]
    assert [(one["step"] > 0, one["after_time_limit"]) for one in starts_of(preempted)] == [(0, 0), (1, 0)]
    assert {starts_of(one)[0]["gpus"] for one in (ids[0], ids[2])} == {"0,1", "2,3"}
    assert {start["gpus"] for one in others for start in starts_of(one)} == {"0,1", "2,3"}
    project.launch(*SWEEP, "hardware=local", "hardware.processes=2", "hardware.runs_per_job=1", "runs_dir=alone")
    for run_id in others:
        assert outcome_of(Path("runs", run_id)) == outcome_of(Path("alone", run_id))


def test_a_searchs_later_trials_join_the_job_of_its_first(project, slurm):
    search = ["-m", "train.learning_rate=interval(0.001,0.01)", "search.trials=4", "search.parallel=2"]
    search += ["search.reduction_factor=1", "hardware=slurm", "hardware.runs_per_job=2"]
    project.launch(*search, *SWEEP[2:], "--wait")
    trials = [status for status in project.statuses() if "job_id" in status]
    assert [status["state"] for status in trials] == ["completed"] * 4
    assert len({status["job_id"] for status in trials}) == 1
