import functools
import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support import eventually, history, launch, rows

HELD = "+hardware.sbatch.hold=true"


def test_two_nodes_train_smollm2_on_real_bird_questions(project, slurm, shared_data):
    bird = shared_data / "sql" / "bird"
    result = launch(
        *("dataset=bird", f"dataset.path={bird / 'dev.json'}", f"dataset.db_root={bird / 'dev_databases'}"),
        *("hardware.nodes=2", "train.max_steps=2", "train.prompts_per_step=1", "algo.num_generations=4"),
        *("rollout.max_completion_length=8", "train.eval_steps=0"),
    )
    status = project.status()
    assert result.code == 0 and f"Run {status['id']}" in result.out and f"as job {status['job_id']}" in result.out
    assert status["state"] in ("queued", "running")  # hardware=auto submitted it, and did not wait
    assert project.wait_for("completed", "failed")["state"] == "completed"
    assert [entry["step"] for entry in history(project.run)] == [1, 2]
    for rank in (0, 1):
        log = launch("logs", status["id"], "--rank", rank).out
        assert f"rank {rank} of 2 optimises 2442240 of 4884480 trained weights" in log and "not shared" not in log
    assert eventually(
        lambda: slurm("sacct", "-nXP", f"-j{status['job_id']}", "-oState,NodeList") == "COMPLETED|node[1-2]"
    )


def test_a_waiting_job_says_when_it_should_start(project, slurm):
    project.launch("hardware=slurm", "+hardware.sbatch.begin=now+1hour")
    assert re.match(r"should start at .*\d:\d\d; BeginTime", project.status()["detail"])


def test_a_crash_on_the_second_node_fails_the_job(project, slurm, cold_ranks):
    project.script("crash", step=1, rank=1)
    failed = project.launch("hardware=slurm", "hardware.nodes=2", "--wait", code=1)
    assert "rank 1: SystemExit: the scripted crash" in failed.err
    assert eventually(lambda: slurm("sacct", "-nXP", f"-j{project.status()['job_id']}", "-oState") == "FAILED")


def test_a_queued_job_keeps_the_request_config_code_and_data_of_its_submission(project, slurm, monkeypatch):
    mine = {
        "conf/experiment/mine.yaml": "# @package _global_\ntrain: {warmup_steps: 2}",
        "rewards.py": "from parts.value import VALUE\ndef score(completions, **_): return [VALUE] * len(completions)",
        "parts/value.py": "import os\nVALUE = float(os.environ.get('FROM_SETUP', 0))",
        "data.jsonl": '{"prompt": "abc"}',
    }
    for name, text in mine.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    slurm("sacctmgr", "--immediate", "add", "account", "lab")
    slurm("sacctmgr", "--immediate", "add", "user", "root", "account=lab")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "999999")  # as inside an allocation
    monkeypatch.setenv("PYTHONPATH", str(project.folder))
    monkeypatch.setattr(
        "launcher.planning.checks.hardware.idle_gpus", lambda *_: None
    )  # the sandbox's GPUs are only names
    project.launch(
        *("--config-dir", "conf", "experiment=mine", "reward.function=rewards.py:score", "dataset.path=data.jsonl"),
        *("hardware=slurm", "hardware.processes=null", "hardware.gpus_per_node=2", "hardware.cpus_per_task=3"),
        *("hardware.partition=short", "hardware.account=lab", "hardware.qos=normal", "hardware.time=9m"),
        *("hardware.memory_gb=5", "hardware.setup=['export FROM_SETUP=7']", "+hardware.sbatch.comment=hello", HELD),
        *("train.eval_steps=0", "train.max_steps=2"),
    )
    monkeypatch.delenv("SLURM_MEM_PER_CPU")
    status = project.status()
    assert (status["state"], status["detail"][:11]) == ("queued", "JobHeldUser")
    job = slurm("scontrol", "show", "job", status["job_id"]).split()
    assert {"Partition=short", "Account=lab", "TimeLimit=00:09:00", "Comment=hello", "NumTasks=2"} <= set(job)
    assert {"CPUs/Task=3", "MinMemoryNode=5G", "TresPerNode=gres:gpu:2"} <= set(job)

    for name in mine:
        Path(name).write_text("raise SystemExit('edited')")
    slurm("scontrol", "release", status["job_id"])
    assert "step 2/2" in launch("logs", "-f", status["id"]).out
    assert [(entry["reward"], entry["learning_rate"]) for entry in history(project.run)] == [(7, 0), (7, 0.0015)]


def test_two_launches_at_one_moment_start_one_job(project, slurm):
    outputs = [process.communicate()[0] for process in [project.start(HELD), project.start(HELD)]]
    assert sorted("already queued, left alone" in output for output in outputs) == [False, True]
    assert slurm("squeue", "--noheader", "--format=%i") == project.status()["job_id"]


def test_a_sweep_over_two_hardware_shapes_completes_and_is_not_submitted_again(project, slurm):
    sweep = ["-m", "hardware.nodes=1,2", "seed=range(6)", "train.max_steps=1", "train.eval_steps=0", "name=grid"]
    project.launch(*sweep, "hardware.max_parallel=2", "--wait")
    statuses = launch("status", "grid", "--json").json
    assert [status["state"] for status in statuses] == ["completed"] * 12
    assert len({status["job_id"].partition("_")[0] for status in statuses}) == 4  # the sandbox's arrays hold 4
    for status in statuses:
        config = yaml.safe_load(Path(status["dir"], "config.yaml").read_text())
        assert status["swept"] == {"hardware.nodes": str(config["hardware"]["nodes"]), "seed": str(config["seed"])}
        nodes = eventually(functools.partial(slurm, "sacct", "-nXP", f"-j{status['job_id']}", "-oNNodes"))
        assert nodes == status["swept"]["hardware.nodes"]
    texts = [[row["completion"] for row in rows(Path(s["dir"], "completions.jsonl"))] for s in statuses]
    assert texts[:6] == texts[6:] and texts[0] != texts[1]
    assert len(list(project.folder.glob("runs/.shared/code/*"))) == 1
    scripts = project.folder.glob("runs/.shared/slurm/*/*_submission.sh")
    assert ["%2" in script.read_text() for script in scripts] == [True] * 4

    again = project.launch(*sweep)
    assert again.out.count("already completed, skipped") == 12 and not slurm("squeue", "--noheader")


def test_a_submission_that_fails_half_way_goes_on_with_the_rest(project, slurm, sandbox, replace_command):
    flaky = replace_command(
        "sbatch",
        f'[ "$1" = --test-only ] || mkdir submitted-one || {{ echo "QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }}\n'
        f'exec {sandbox}/bin/sbatch "$@"',
    )
    sweep = ["-m", "seed=range(6)", HELD]
    assert "QOSMaxSubmitJobPerUserLimit" in project.launch(*sweep, code=1).err
    flaky.unlink()
    again = project.launch(*sweep).out
    assert again.count("left alone") == 4 and again.count("submitted as job") == 2
    assert len(slurm("squeue", "--noheader", "--array").splitlines()) == 6

    name = re.search(r"Sweep (sweep-\w+)", again)[1]
    launch("cancel", name)
    assert {status["state"] for status in project.statuses()} == {"cancelled"} and not slurm("squeue", "--noheader")


def test_a_cap_on_queued_jobs_lets_as_many_through_as_it_can(project, slurm, sandbox, replace_command):
    # The sandbox enforces no limits, so this stands in for MaxSubmitJobs=3.
    replace_command(
        "sbatch",
        'last=$(sed -n "s/.*--array=0-\\([0-9]*\\).*/\\1/p" -- "$1" 2>/dev/null)\n'
        "[ $(($(squeue -h -r | wc -l) + ${last:-0})) -lt 3 ] || { echo AssocMaxSubmitJobLimit >&2; exit 1; }\n"
        f'exec {sandbox}/bin/sbatch "$@"',
    )
    assert "AssocMaxSubmitJobLimit" in project.launch("-m", "seed=range(5)", HELD, code=1).err
    assert sorted(status["state"] for status in project.statuses()) == ["interrupted"] * 2 + ["queued"] * 3


def test_a_job_that_the_queue_does_not_show_is_still_left_alone(project, slurm, replace_command):
    project.script("pause", step=1)
    project.launch()
    project.wait_until_paused()
    for name in ("squeue", "sacct"):
        replace_command(name, "true")
    assert "already running, left alone" in project.launch().out


def test_status_asks_once_and_is_right_without_accounting_or_a_controller(project, slurm, sandbox, replace_command):
    project.launch("-m", "seed=1,2", HELD)
    replace_command("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    replace_command("squeue", f'echo asked >> questions; exec {sandbox}/bin/squeue "$@"')
    assert [status["state"] for status in project.statuses()] == ["queued"] * 2
    assert Path("questions").read_text() == "asked\n"

    replace_command("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert {"SLURM does not answer" in status["detail"] for status in project.statuses()} == {True}
    assert project.launch("-m", "seed=1,2", HELD).out.count("left alone") == 2

    slurm("scancel", "--user=root")
    replace_command("squeue", "true")  # the controller has forgotten them
    assert [status["state"] for status in project.statuses()] == ["interrupted"] * 2
    Path("bin/sacct").unlink()
    assert eventually(lambda: [status["state"] for status in project.statuses()] == ["cancelled"] * 2)


def test_a_job_whose_id_was_never_recorded_is_found_by_name(project, slurm):
    project.launch(HELD)
    job_id, file = project.status()["job_id"], project.run / "run.json"
    record = json.loads(file.read_text())
    record["attempts"][0]["job_id"] = None
    file.write_text(json.dumps(record))
    assert "left alone" in project.launch(HELD).out and project.status()["job_id"] == job_id


def test_a_job_that_fails_in_its_setup_lines_shows_their_output(project, slurm):
    failed = project.launch("hardware.setup=['echo no such module; exit 3']", "--wait", code=1)
    assert "failed before training began" in failed.err and "no such module" in launch("logs", project.run).out


@pytest.mark.parametrize(
    ("request_", "advice"),
    [
        ("hardware.partition=mian", "Did you mean main?"),
        ("hardware.partition=short hardware.time=11m", "Set hardware.time=10m"),
        ("hardware.partition=short hardware.time=5m hardware.nodes=2", "Set hardware.nodes=1"),
        ("hardware.memory_gb=64", "2 nodes with 8 CPUs, 16384 MB and gpu:4"),
        ("hardware.processes=null hardware.gpu_type=a100", "--gpus-per-node=a100:1"),
        ("hardware.constraint=nvlink", "Invalid feature"),
        ("+hardware.sbatch.no_such=1", "unrecognized option"),
    ],
)
def test_what_slurm_would_never_run_is_refused_before_submission(project, slurm, request_, advice):
    assert advice in project.launch(*request_.split(), code=2).err
    assert not project.statuses()


def test_auto_runs_here_when_inside_a_job(project, slurm, monkeypatch):
    assert project.launch("plan", "--json").json[0]["slurm"]
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node1")  # so far, salloc's shell on the login node
    assert project.launch("plan", "--json").json[0]["slurm"]
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    assert project.launch("plan", "--json").json[0]["slurm"] is None


def test_a_pilot_asks_for_a_short_job_and_the_run_for_its_own(project, slurm):
    words = ["hardware=slurm", "hardware.nodes=2", "hardware.time=10h", "--wait"]

    def limit():
        """Accounting lags behind the job."""
        return eventually(lambda: slurm("sacct", "-nXP", f"-j{project.status()['job_id']}", "-oTimelimit"))

    assert "measured over 3 steps" in project.launch("--pilot", *words).out
    assert (limit(), project.status()["step"]) == ("00:20:00", 4)
    assert "resuming from step 4" in project.launch(*words).out
    assert (limit(), project.status()["state"]) == ("10:00:00", "completed")


def test_no_run_waits_for_a_pilot_which_would_release_it_early(project, slurm):
    project.launch("--pilot", "hardware=slurm", "name=first", HELD)
    assert "Launch it without --pilot first" in project.launch("hardware=slurm", "model.path=first", code=2).err
