"""`hardware.runs_per_job`: what the plan chooses and bills, and packs on this machine."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.config.hardware import HardwareConfig
from launcher.execution.packs.slots import slots_of
from launcher.planning.packs.shape import Pack, Shape, hours_to_finish
from launcher.runs.pack_folder import PackRecord
from launcher.runs.run import Run
from tests.support import eventually, launch, merged, outcome_of, plan

NINE = ["-m", "model=qwen7b", "dataset=arithmetic", "train.learning_rate=1e-5,3e-5,1e-4", "seed=1,2,3"]
NINE += ["train.max_steps=100"]
EXCLUSIVE = "+hardware.sbatch.exclusive=true"
PACKED = ["-m", "seed=1,2,3", "hardware=local", "hardware.runs_per_job=2"]


def plans(*words):
    return launch("plan", "--json", *words).json


def bill(found):
    return sum(one["time"]["billed_gpu_hours"] for one in found)


def test_a_whole_node_is_billed_for_a_run_on_one_of_its_gpus(project):
    found = plan("model=qwen7b", "dataset=arithmetic", "hardware=h100x1", EXCLUSIVE)
    assert found["time"]["billed_gpu_hours"] == pytest.approx(8 * found["time"]["gpu_hours"])
    assert found["runs_per_job"] == 1


@pytest.mark.parametrize("hardware", ["hardware=h100x8", "hardware=h100x1"])
def test_on_whole_nodes_a_sweep_is_packed_by_default_at_a_fraction_of_the_bill(project, hardware):
    packed = plans(*NINE, hardware, EXCLUSIVE)
    assert packed[0]["runs_per_job"] > 1
    assert bill(packed) < 5
    assert bill(packed) < 0.7 * bill(plans(*NINE, hardware, EXCLUSIVE, "hardware.runs_per_job=1"))
    assert [one["id"] for one in packed] == [one["id"] for one in plans(*NINE, hardware)]


def test_the_cheapest_shapes_overrides_give_the_bill_that_the_plan_names(project):
    asked = plans(*NINE, "hardware=h100x8")
    cheapest = asked[0]["shapes"]["cheapest"]
    assert asked[0]["runs_per_job"] == 1
    assert cheapest["overrides"] == ["hardware.gpus_per_node=1"]
    assert bill(plans(*NINE, "hardware=h100x8", *cheapest["overrides"])) == pytest.approx(cheapest["billed_gpu_hours"])


def test_half_of_a_whole_node_is_never_offered_as_cheaper(project):
    long_runs = [word for word in NINE if word != "dataset=arithmetic"]
    assert (
        "hardware.gpus_per_node=4"
        not in plans(*long_runs, "hardware=h100x8", EXCLUSIVE)[0]["shapes"]["cheapest"]["overrides"]
    )


def test_small_models_share_a_gpu_and_large_ones_are_refused(project):
    shared = ["dataset=arithmetic", "-m", "seed=range(8)", "hardware=h100x1", "hardware.runs_per_job=8"]
    assert "8 to a GPU" in launch("plan", "model=qwen500m", *shared).out
    assert "With hardware.runs_per_job=8" in launch("plan", "model=qwen7b", *shared).err


@pytest.mark.parametrize(("limit", "slots"), [("hardware.max_parallel=2", 2), ("+hardware.sbatch.mem=16G", 3)])
def test_a_pack_keeps_within_the_users_limits(project, limit, slots):
    assert 1 < plans(*NINE, "hardware=h100x1", EXCLUSIVE, limit)[0]["runs_per_job"] <= slots


def test_runs_that_all_start_at_once_share_a_job_with_those_of_their_length():
    slurm = SimpleNamespace(executor="slurm")
    pack = Pack(Shape(HardwareConfig()), slurm, slots=2, threads=1, host_bytes=0, checkpoint_bytes=0)
    assert pack.deal([9, 8, 2, 1]) == [[9, 8], [2, 1]]


def test_slots_divide_the_jobs_own_gpus_and_cores(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-a,GPU-b")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8, 17)))
    assert slots_of(PackRecord("slurm", 2, 2, 1, 1, True, "")) == [
        ("4,5", [8, 9, 10, 11]),
        ("GPU-a,GPU-b", [12, 13, 14, 15]),
    ]
    assert [slot.gpus for slot in slots_of(PackRecord("slurm", 4, 1, 2, 1, True, ""))] == ["4", "4", "5", "5"]


def test_the_next_run_starts_as_one_ends():
    assert hours_to_finish([3, 1, 1, 2], slots=2) == 4


def test_a_point_of_a_sweep_is_planned_as_it_is_alone(project):
    """Points that differ only in TUNING settings share one draft."""
    tuned = ["seed=7", "train.learning_rate=0.01", "train.weight_decay=0.1", "train.max_grad_norm=0"]
    swept = [word.replace("=", "=1,") for word in tuned]
    last = project.launch("plan", "--json", "-m", *swept, "algo=ppo", "hardware.runs_per_job=1").json[-1]
    [alone] = project.launch("plan", "--json", *tuned, "algo=ppo", "hardware.runs_per_job=1").json
    for name in ("id", "config", "memory", "time"):
        assert last[name] == alone[name]


@pytest.mark.processes
def test_a_run_that_dies_frees_its_slot_and_the_rest_equal_runs_that_were_alone(project, uninterrupted):
    first, second, third = project.ids(*PACKED)
    project.script("die", step=2, run_id=first)
    project.launch(*PACKED, code=1)
    assert project.states() == {first: "failed", second: "completed", third: "completed"}
    assert outcome_of(Path("runs", third)) == outcome_of(uninterrupted("seed=3"))
    assert not [*Path("runs/.shared/packs").iterdir()]
    added = project.launch("plan", "--json", *merged(PACKED, ["seed=2,3,4"])).json
    assert added[-1]["runs_per_job"] == 1  # it alone will start


@pytest.mark.processes
def test_a_run_that_hangs_holds_up_no_other_and_is_cancelled_alone(project, uninterrupted):
    first, second, third = project.ids(*PACKED)
    project.script("pause", step=2, run_id=first)
    with ThreadPoolExecutor() as beside:
        command = project.start(*PACKED)
        project.wait_until_paused()
        eventually(lambda: project.states() == {first: "running", second: "completed", third: "completed"})
        beside.submit(lambda: eventually(lambda: Run(Path("runs", first)).attempt.cancelled) and project.unpause())
        assert launch("cancel", first).code == 0
    command.wait(60)
    project.launch(*PACKED)
    assert outcome_of(Path("runs", first)) == outcome_of(uninterrupted("seed=1"))


@pytest.mark.processes
def test_a_search_fills_its_slots_although_a_draw_gives_no_new_run(project):
    project.launch("hardware=local", "train.max_steps=2", "algo.epsilon=0.2")
    words = ["-m", "algo.epsilon=0.1,0.2,0.3", "search.trials=3", "search.reduction_factor=1", "train.max_steps=2"]
    assert "3 completed" in project.launch(*words, *PACKED[2:]).out
    assert sum(bool(Run(Path(status["dir"])).attempt.ticket) for status in project.statuses()) == 2
