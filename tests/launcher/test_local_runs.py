"""Real processes on this machine: ZeRO-2, signals, crashes, and launching again."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from tests.support import assert_close, eventually, history, launch, merged, outcome_of, require, rows
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.processes

TWO = "hardware.processes=2"
HARD = ["algo.beta=0.1", "algo.num_iterations=2", "train.micro_batch_tokens=24", "train.save_steps=2"]
ONE_PROMPT = ["train.prompts_per_step=1", "algo.num_generations=5", "train.optim=sgd", "train.learning_rate=0.1"]


def test_each_of_two_ranks_holds_half_the_optimiser_state(uninterrupted):
    run = uninterrupted(*HARD, TWO)
    total = sum(len(data) // 4 for data in outcome_of(run)["weights"].values())
    shards = [torch.load(file, weights_only=False) for file in run.glob("checkpoint-6/zero/*optim_states.pt")]
    states = [shard["optimizer_state_dict"]["base_optimizer_state"]["state"] for shard in shards]
    assert [sum(group["exp_avg"].numel() for group in state.values()) for state in states] == [total / 2] * 2


@pytest.mark.parametrize(
    ("same", "parallel"),
    [
        (HARD, [TWO]),
        (ONE_PROMPT, [TWO, "train.micro_batch_tokens=1", "hardware.offload_optimizer=true"]),
        (["train.prompts_per_step=1", "algo.num_generations=2", "train.optim=sgd"], ["hardware.processes=3"]),
    ],
    ids=["uneven micro-batches", "one prompt on two ranks, offloaded", "a rank without work"],
)
def test_several_ranks_make_the_update_of_one(uninterrupted, same, parallel):
    assert_close(uninterrupted(*same, *parallel), uninterrupted(*same))


@pytest.mark.parametrize("divergence", ["sampled", "jsd"])
def test_distilling_on_several_ranks_makes_the_update_of_one(uninterrupted, tmp_path, divergence):
    teacher = save_tiny_model(tmp_path, "qwen2", hidden_size=48)
    same = [
        "algo=distill",
        f"algo.teacher={teacher}",
        f"algo.divergence={divergence}",
        *ONE_PROMPT,
        "train.max_steps=2",
    ]
    assert_close(uninterrupted(*same, TWO, "train.micro_batch_tokens=1"), uninterrupted(*same))


def test_a_run_skips_extends_or_starts_afresh_as_asked(project):
    first = project.launch("train.max_steps=3", "name=a/b c")
    run = project.run
    assert re.fullmatch("[0-9a-f]{10}", run.name) and "new, runs here" in first.out and "step 3/3" in first.out
    assert "already completed, skipped" in project.launch("train.max_steps=3", "train.logging_steps=2", TWO).out
    assert "completed, resuming from step 3" in launch("resume", "a/b c", "train.max_steps=6").out
    assert "already completed, skipped" in project.launch("train.max_steps=6").out
    assert (project.status()["step"], project.status()["attempts"]) == (6, 2)

    project.launch("--fresh")
    [whole] = (Path(status["dir"]) for status in project.statuses() if status["id"] != run.name)
    assert outcome_of(run) == outcome_of(whole)
    assert f"{whole.name} (grpo-model0-custom): already completed" in project.launch().out
    assert "new, runs here" in project.launch("train.max_steps=3").out  # the run of three steps is no more
    assert {status["id"] for status in project.statuses()} == {run.name, f"{run.name}-2", f"{run.name}-3"}
    shutil.rmtree(run)
    assert f"{run.name}-3 (grpo-model0-custom): already completed" in project.launch("train.max_steps=3").out


def test_a_signal_to_the_launch_alone_saves_both_ranks_at_one_step(project, uninterrupted):
    project.script("pause until signalled", step=3, rank=1)
    process = project.start(*HARD, TWO)
    project.wait_until_paused()
    assert "already running, left alone" in project.launch(*HARD).out
    process.send_signal(signal.SIGINT)
    assert process.wait() == 1
    assert (project.status()["state"], project.status()["detail"]) == ("interrupted", "stopped by Ctrl-C")
    assert "interrupted, resuming from step 3" in project.launch(*HARD, TWO).out
    assert outcome_of(project.run) == outcome_of(uninterrupted(*HARD, TWO))


@pytest.mark.parametrize(("lora", "first", "second"), [(0, 2, 1), (4, 1, 2), (4, 2, 3)])
def test_a_killed_run_finishes_on_another_number_of_ranks(project, uninterrupted, lora, first, second):
    same = [*HARD, *([f"model.lora.r={lora}"] if lora else [])]
    project.script("die", step=3, rank=first - 1)
    failed = project.launch(*same, f"hardware.processes={first}", code=1)
    assert f"rank {first - 1} was killed by SIGKILL" in failed.err
    assert "failed, resuming from step 2" in launch("resume", project.run, f"hardware.processes={second}").out
    assert_close(project.run, uninterrupted(*same))


def test_ppo_on_two_ranks_equals_one_and_survives_a_kill_bit_identical(project, uninterrupted):
    same = [*HARD, "algo=ppo", "model.lora.r=4", "algo.mini_batch_size=5", "algo.use_score_scaling=true"]
    same += ["algo.horizon=20", "algo.value_learning_rate=0.002", "train.learning_rate=0.001"]
    project.script("die", step=3, rank=1)
    project.launch(*same, TWO, code=1)
    shutil.copytree("runs", "moved")
    assert "resuming from step 2" in project.launch(*same, TWO).out
    expected = uninterrupted(*same, TWO)
    assert outcome_of(project.run) == outcome_of(expected)
    critics = [(run / "final" / "critic" / "value_head.safetensors").read_bytes() for run in (project.run, expected)]
    assert critics[0] == critics[1]
    assert "resuming from step 2" in project.launch(*same, "runs_dir=moved").out
    assert_close(Path("moved", expected.name), expected)


def test_a_game_of_two_learners_on_two_ranks_resumes_exactly(project, uninterrupted, game, inputs):
    scripted = next(word for word in inputs if word.startswith("reward.function"))
    same = merged(
        game, [scripted, "train.max_steps=3", "algo.freeze_role2=false", "algo.lm_w=0.5", "train.save_steps=1"]
    )
    same += ["eval.temperature=1", "eval.num_samples=3", "train.optim=sgd", "train.micro_batch_tokens=40"]
    same = merged(same, ["eval.metrics=[perplexity]"])
    project.script("die", step=2)
    project.launch(*same, TWO, code=1)
    assert "resuming from step 2" in project.launch(*same, TWO).out
    expected, alone = uninterrupted(*same, TWO), uninterrupted(*same)
    assert outcome_of(project.run) == outcome_of(expected)
    second = [(run / "final" / "reconstructor" / "model.safetensors").read_bytes() for run in (project.run, expected)]
    assert second[0] == second[1]
    assert_close(expected, alone)
    # Three held-out examples do not divide between two ranks, yet each counts once.
    assert outcome_of(expected)["metrics"][0] == pytest.approx(outcome_of(alone)["metrics"][0], abs=1e-4)
    assert history(expected)[0]["eval_examples"] == 3


def test_an_optimiser_that_cannot_be_resharded_is_refused_before_it_starts(project):
    project.launch("train.optim=adamw_8bit", "train.max_steps=1")
    refused = launch("resume", project.run, TWO, "train.max_steps=2")
    assert refused.code == 2 and "adamw_8bit cannot be resharded" in refused.err
    assert project.status()["attempts"] == 1


def test_a_crash_on_one_rank_fails_the_run_and_is_named(project):
    project.script("crash", step=1, rank=1)
    failed = project.launch(TWO, code=1)
    assert project.status()["detail"].startswith("rank 1: SystemExit: the scripted crash (scripted_reward.py line")
    assert "the scripted crash" in failed.err and "Traceback" not in failed.out + failed.err
    assert "in <lambda>" in launch("logs", project.status()["id"][:4]).out


def test_a_slow_rank_is_waited_for_and_a_frozen_one_ends_the_run(project):
    project.script("generate slowly", step=0, rank=1)
    project.script("freeze", step=2, rank=1)
    before = set(psutil.Process().children(recursive=True))
    project.launch(TWO, "hardware.stall_timeout=12s", code=1)
    assert project.status()["detail"].startswith("hung: no rank made progress for 12s")
    assert history(project.run)[1]["time/wait"] > 12
    assert project.status()["step"] == 2
    eventually(lambda: set(psutil.Process().children(recursive=True)) <= before, seconds=10)


def test_cancel_stops_a_local_run_at_its_last_finished_step(project):
    project.script("pause", step=2)
    process = project.start("train.max_steps=100000")
    project.wait_until_paused()
    threading.Timer(2, project.unpause).start()
    said = launch("cancel", project.run).out
    status = project.status()
    assert f"cancelled, with step {status['step']} saved" in said
    assert (project.run / f"checkpoint-{status['step']}").exists()
    assert process.wait() == 1


def test_ranks_whose_launch_is_killed_save_and_stop(project):
    project.script("pause", step=2)
    process = project.start("train.max_steps=100000")
    project.wait_until_paused()
    process.kill()
    project.unpause()
    assert project.wait_for("interrupted")["detail"] == "stopped by the end of its launch command"


def test_one_failing_point_does_not_stop_a_local_sweep(project):
    words = ["-m", "seed=1,2", "name=pair", "train.max_steps=1"]
    project.script("raise", step=0, run_id=project.ids(*words)[0])
    result = project.launch(*words, code=1)
    statuses = launch("status", "pair", "--json").json
    assert [(s["swept"], s["state"]) for s in statuses] == [({"seed": "1"}, "failed"), ({"seed": "2"}, "completed")]
    assert "the scripted grader error" in statuses[0]["detail"] and "1 failed, 1 completed" in result.out
    assert re.search(r"pair-1 +completed +1/1 +0\.\d+ +\d+% +1 +seed=2", launch("status").out)


@pytest.fixture
def small_disk(project):
    (disk := project.folder / "runs").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True)
    require(mounted.returncode == 0, "needs permission to mount a small file system")
    yield disk
    project.end_processes()
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leaving):
    room = os.statvfs(disk)
    (disk / "ballast").write_bytes(bytes(room.f_bavail * room.f_frsize - leaving))


def test_a_full_disk_gives_a_clear_message_and_keeps_the_last_checkpoint(project, small_disk, uninterrupted):
    project.script("pause", step=3)
    process = project.start(*HARD)
    project.wait_until_paused()
    fill(small_disk, leaving=100_000)
    project.unpause()
    assert process.wait() == 1
    assert re.match(r"Could not write checkpoint-3: No space left .* Make room", project.status()["detail"])
    (small_disk / "ballast").unlink()
    assert "resuming from step 2" in project.launch(*HARD).out
    assert outcome_of(project.run) == outcome_of(uninterrupted(*HARD))


def test_stock_trl_names_a_full_disk_too(project, small_disk):
    Path("rows.json").write_text(json.dumps([{"prompt": letter, "completion": "aa"} for letter in "abcdefgh"]))
    sft = ["algo=sft", "dataset.path=rows.json", "algo.num_generations=1", "reward.function=null"]
    process = project.start(*sft, "train.max_steps=5000", "train.save_steps=2", "train.eval_steps=0")
    eventually(lambda: list(small_disk.glob("*/checkpoint-*")))
    with (small_disk / "ballast").open("wb", buffering=0) as ballast:
        while process.poll() is None:  # a pruned checkpoint makes room again
            with contextlib.suppress(OSError):
                ballast.write(bytes(4096))
    assert process.returncode == 1 and "Traceback" not in process.stdout.read()
    assert "Make room" in project.status()["detail"] and project.status()["step"]


def test_a_full_cache_is_not_blamed_on_runs_dir(project, small_disk, monkeypatch):
    monkeypatch.setenv("RL_LAUNCH_CACHE", str(small_disk))
    fill(small_disk, leaving=0)
    assert "export RL_LAUNCH_CACHE=FOLDER" in project.launch("runs_dir=elsewhere", code=2).err


def test_wandb_keeps_one_run_across_attempts_and_no_secret_is_stored(project, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setenv("SOME_SERVICE_TOKEN", secret := "0123456789abcdef-only-in-the-environment")
    project.launch(
        "-m",
        "name=group-1",
        "train.report_to=[wandb]",
        "wandb.project=pro-1",
        "wandb.entity=ent-1",
        "wandb.tags=[tag-1]",
    )
    assert launch("resume", "group-1", "train.max_steps=7").code == 0
    logs = sorted(project.run.glob("logs/wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2 and len({file.name for file in logs}) == 1
    assert all(word in logs[0].read_bytes() for word in (b"group-1", b"pro-1", b"ent-1", b"tag-1", b"train/reward"))
    assert b"train/global_step" in logs[1].read_bytes()
    files = [file for file in (project.folder / "runs").rglob("*") if file.is_file()]
    assert not any(secret.encode() in file.read_bytes() for file in files)
    assert "2 attempts wait to be uploaded" in launch("sync", "group-1").err


def test_a_run_keeps_its_snapshot_until_new_code_is_asked_for(project):
    project.launch("train.max_steps=1")
    run, record = project.run, json.loads((project.run / "run.json").read_text())
    old = run.parent / ".shared" / "code" / "older"
    (run.parent / ".shared" / record["attempts"][0]["code"]).rename(old)
    with (old / "algorithms" / "grpo.py").open("a") as source:
        source.write("\nprint('the older code')\n")
    record["attempts"][0]["code"] = "code/older"
    (run / "run.json").write_text(json.dumps(record))

    kept = launch("resume", run, "train.max_steps=2").out
    assert "the older code" in kept and "source has changed" in kept and "--fresh" in kept
    renewed = launch("resume", run, "train.max_steps=3", "--new-code").out
    assert "the older code" not in renewed and "source has changed" not in renewed
    codes = [attempt["code"] for attempt in json.loads((run / "run.json").read_text())["attempts"]]
    assert codes[0] == codes[1] != codes[2]
    assert yaml.safe_load((run / "config.yaml").read_text())["train"]["max_steps"] == 3


@pytest.mark.parametrize("settings", [["model.lora.r=4", "algo.beta=0.1"], [TWO, "algo.num_iterations=2"]], ids=str)
def test_stock_trl_runs_from_the_same_config_and_resumes(project, uninterrupted, settings):
    project.script("die", step=5)
    project.launch("algo=trl_grpo", "train.save_steps=2", *settings, code=1)
    assert "resuming from step 4" in project.launch("algo=trl_grpo", *settings).out
    theirs, ours = history(project.run), history(uninterrupted(*HARD))
    assert [entry["step"] for entry in theirs] == list(range(7))
    assert theirs[0]["eval_reward"] == ours[0]["eval_reward"]
    assert {key for key in ours[3] if key != "kl" and not key.startswith("time/")} <= theirs[3].keys()
    assert len(rows(project.run / "completions.jsonl")) == 72 and (project.run / "final" / "tokenizer.json").exists()
    assert "Saved checkpoint-6" in launch("logs", project.run.name).out


def test_bfloat16_on_a_cpu_goes_through_zero_for_its_master_weights(project):
    project.launch("model.dtype=bfloat16", "model.lora.r=2")
    assert list(project.run.glob("checkpoint-6/zero/bf16_*optim_states.pt"))
