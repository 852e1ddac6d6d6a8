"""Whatever happens to a two-node ZeRO-2 job, it ends bit-identical to one that nothing disturbed."""

import json
import os
import signal

import pytest

from tests.support import eventually, launch, outcome_of

JOB = ["hardware=slurm", "hardware.nodes=2", "algo.beta=0.1", "train.micro_batch_tokens=24", "train.logging_steps=2"]
UNDISTURBED = {}


@pytest.fixture
def expected(project, slurm):
    if not UNDISTURBED:
        project.launch(*JOB, "runs_dir=undisturbed", "--wait")
        UNDISTURBED.update(outcome_of(next(project.folder.glob("undisturbed/[!.]*"))))
    return UNDISTURBED


def first_steps(project):
    return [start["step"] for start in json.loads((project.run / "outcome.json").read_text())["starts"]]


def test_a_warning_signal_a_preemption_and_two_kills(project, slurm, expected):
    job = [*JOB, "train.save_steps=3", "train.save_total_limit=2"]
    project.script("pause until signalled", step=1, rank=1)
    project.script("pause", step=2)
    project.launch(*job)
    job_id = project.status()["job_id"]
    project.wait_until_paused()
    slurm("scancel", "--signal=USR2", job_id)
    project.wait_for("queued")

    # Back from the requeue. Now the ranks get no chance to save: one stays paused until SLURM kills it.
    project.wait_until_paused()
    assert (project.status()["job_id"], first_steps(project)) == (job_id, [0, 1])
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert project.wait_for("queued")["detail"]
    project.unpause()
    project.script("pause", step=4, rank=1)

    os.kill(project.wait_until_paused(), signal.SIGKILL)
    project.unpause()
    assert "killed" in project.wait_for("failed")["detail"]

    project.script("die while saving", step=5)
    assert "failed, resuming from step 3" in project.launch(*job, "--wait", code=1).out
    assert sorted(path.name for path in project.run.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
    assert project.status()["step"] == 6 and "killed" in project.status()["detail"]

    project.launch(*job, "--wait")
    assert first_steps(project) == [0, 1, 1, 3, 3]
    assert outcome_of(project.run) == expected
    assert sorted(path.name for path in project.run.glob("*checkpoint-*")) == ["checkpoint-3", "checkpoint-6"]


def test_a_real_time_limit_saves_requeues_and_finishes(project, slurm, expected):
    project.script("pause until signalled", step=3)
    project.launch(*JOB, "hardware.time=2m", "hardware.signal_seconds=45", "--wait")
    assert first_steps(project) == [0, 3]
    assert outcome_of(project.run) == expected


def test_sigterm_saves_and_a_cancelled_run_stays_cancelled(project, slurm, expected):
    project.script("pause until signalled", step=2)
    project.launch(*JOB)
    project.wait_until_paused()
    assert "cancelled, with step" in launch("cancel", project.run).out
    eventually(lambda: not slurm("squeue", "--noheader"))
    assert (project.status()["state"], first_steps(project)) == ("cancelled", [0])
    assert "cancelled, resuming from step 2" in launch("resume", project.run, "--wait").out
    assert outcome_of(project.run) == expected


def test_a_job_that_cannot_stop_in_time_is_requeued_anyway_but_not_for_ever(project, slurm):
    project.script("pause", step=0)
    project.launch("hardware=slurm", "hardware.signal_seconds=2", "hardware.max_idle_requeues=0")
    project.wait_until_paused()
    slurm("scancel", "--signal=USR2", project.status()["job_id"])
    assert "Requeued 1 times without saving a new step" in project.wait_for("failed")["detail"]


def test_status_warns_of_too_few_requeues_and_the_limit_holds(project, slurm):
    project.script("pause until signalled", step=2)
    project.launch("hardware=slurm", "hardware.time=5m", "hardware.max_requeues=0", "train.max_steps=1000000")
    project.wait_until_paused()
    assert "requeues, over hardware.max_requeues=0" in project.status()["detail"]
    slurm("scancel", "--signal=USR2", project.status()["job_id"])
    assert "max_requeues=0 allows no more" in project.wait_for("interrupted")["detail"]
    assert (project.run / "checkpoint-2").exists() and first_steps(project) == [0]


def test_a_point_of_an_array_is_requeued_alone(project, slurm):
    project.launch("-m", "seed=1,2", "train.max_steps=2", "+hardware.sbatch.hold=true")
    first, last = (status["job_id"] for status in sorted(project.statuses(), key=lambda status: status["job_id"]))
    slurm("scontrol", "release", first)
    eventually(lambda: any(status["state"] == "completed" for status in project.statuses()))
    project.script("pause until signalled", step=1)
    slurm("scontrol", "release", last)
    project.wait_until_paused()
    slurm("scancel", "--signal=USR2", last)
    project.launch("-m", "seed=1,2", "train.max_steps=2", "--wait")
    found = {status["job_id"]: (status["starts"], status["attempts"]) for status in project.statuses()}
    assert found == {first: (1, 1), last: (2, 1)}
