"""One run as another's model, while it is still in the queue."""

from pathlib import Path

from launcher.runs.pack_folder import PackFolder
from launcher.runs.run import Run
from tests.support import eventually, history, launch, rows


def status_of(name):
    return launch("status", name, "--json").json[0]


def test_sft_and_then_the_game_on_gpt2_and_xsum(project, slurm, shared_data):
    same = ["hardware=slurm", "hardware.processes=1", "model=gpt2", "dataset=xsum", "dataset.limit=6"]
    same += [f"dataset.path={shared_data / 'xsum' / 'xsum_test.jsonl'}", "dataset.max_prompt_length=48"]
    same += ["dataset.eval_size=2", "eval.max_completion_length=6", "train.prompts_per_step=2", "train.eval_steps=100%"]
    assert launch(*same, "algo=sft", "name=sft", "train.max_steps=2", "+hardware.sbatch.hold=true").code == 0
    game = ["algo=summary_game", "algo.ref_model=sft", "name=game", "train.max_steps=1", "algo.num_generations=2"]
    game += ["rollout.max_completion_length=6", "reward.reconstruction.max_length=6", "algo.num_iterations=1"]
    parent = status_of("sft")
    assert f"after run {parent['id']}" in launch(*same, *game).out
    assert status_of("game")["detail"] == f"waiting for run {parent['id']}"
    slurm("scontrol", "release", parent["job_id"])
    assert launch(*same, *game, "--wait").code == 0
    sft, played = (Path(status_of(name)["dir"]) for name in ("sft", "game"))
    assert history(sft)[-1]["eval_perplexity"] < history(sft)[0]["eval_perplexity"]
    assert abs(history(played)[-1]["kl"]) > 1e-4  # from its first step on, since the reference is not its start
    first = rows(played / "completions.jsonl")[0]
    assert first["prompt"].endswith("\nTL;DR:") and first["metrics"]["reconstruction"]


def test_a_child_of_a_packed_run_starts_although_the_packs_job_is_cancelled_later(project, slurm):
    words = ["-m", "seed=1,2", "hardware=slurm", "hardware.runs_per_job=2", "train.max_steps=2"]
    parent, other = project.ids(*words)
    project.script("pause until signalled", step=1, run_id=other)
    project.launch(*words, "+hardware.sbatch.hold=true")
    assert "after run" in launch("eval", parent, "name=child", "~hardware.sbatch.hold").out
    slurm("scontrol", "release", status_of(parent)["job_id"])
    project.wait_until_paused()
    pack = PackFolder.of(Run(Path("runs", other)))
    eventually(lambda: len(pack.tickets()) == 1)  # only the cancelling of its last run cancels a pack's job
    assert status_of(parent)["state"] == "completed"
    launch("cancel", other)
    assert (
        eventually(lambda: (state := status_of("child")["state"]) not in ("queued", "running") and state) == "completed"
    )


def test_a_child_outlasts_its_parents_requeue_and_is_reported_when_that_fails(project, slurm):
    project.script("pause until signalled", step=1)
    project.script("crash", step=3)
    project.launch("hardware=slurm", "name=parent")
    project.wait_until_paused()
    submitted = launch("eval", "parent")
    assert "after run" in submitted.out, submitted.err
    slurm("scancel", "--signal=USR2", status_of("parent")["job_id"])
    child = eventually(lambda: (status := status_of("eval-parent"))["state"] == "failed" and status)
    assert status_of("parent")["starts"] == 2 and f"run {status_of('parent')['id']}, whose model" in child["detail"]
    assert launch("resume", "eval-parent").code == 2
    assert launch("resume", "parent").code == 0
    assert "95% interval" in launch("resume", "eval-parent", "--wait").out
