"""Run folders that released commits wrote open, whole, and their commands find them."""

import json
import shutil
import tarfile
from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from algorithms.config.dataset import Part
from algorithms.config.eval_sets import EvalSet
from algorithms.data.stored import STATISTICS, Splits
from launcher.runs import locks
from launcher.runs.run import Run
from rewards.config import Component
from rewards.errors import InputError
from tests.released.commands import CHANGED_DEFAULTS, FIRST, RELEASES, SECOND, words
from tests.support import column, history, launch, plan, rows, weights

RUNS = [pytest.param(release, name, id=name) for release in RELEASES.values() for name in release.runs]
OTHER_DEFAULTS = {CHANGED_DEFAULTS, "ppo-two-ranks", "databases"}  # PPO's defaults and the SQL reward have changed
OWN_ALGORITHM = "own-algorithm"  # its code needs the upgrade step of CHANGELOG.md
NEWER_METRICS = {
    "env/mean_rows",
    "eval_env/mean_rows",
    "time/measure",
    "env/out_of_turns_ratio",
    "eval_env/out_of_turns_ratio",
    "eval_unscored",
}


@pytest.fixture
def unpack(monkeypatch, tmp_path):
    """Unpack a release's archive where it was written, and work in that folder."""
    homes = []

    def into_its_home(release):
        homes.append(release.home)
        shutil.rmtree(release.home, ignore_errors=True)
        with tarfile.open(release.archive) as archive:
            archive.extractall(release.home, filter="data")
        monkeypatch.chdir(release.home)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with locks.holding(FIRST.home.with_suffix(".lock")):  # another test process may want the same folders
        yield into_its_home
        for home in homes:
            shutil.rmtree(home, ignore_errors=True)


def folder_of(name, runs_dir):
    [status] = launch("status", name, "--json", f"runs_dir={runs_dir}").json
    return Path(status["dir"])


def format_of(run):
    return json.loads((run / "run.json").read_text())["format_version"]


def upgraded(name):
    """Take the upgrade step for this run's own code, and return the flags with which it then resumes."""
    if name != OWN_ALGORITHM:
        return []
    code = Path("median.py")
    code.write_text(code.read_text().replace(".completion.tokens", ".tokens"))
    return ["--new-code"]


def go_on(release, name):
    """Give the killed run's command again, or resume it if that command describes another run today."""
    flags = upgraded(name)
    command = ["resume", name, *flags] if flags or name in OTHER_DEFAULTS else words(release.runs[name])
    resumed = launch(*command, "runs_dir=killed")
    assert resumed.code == 0, resumed.err
    assert "resuming from step 2" in resumed.out
    return resumed


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_released_runs_are_listed_compared_and_reported(unpack, release):
    def states(runs_dir):
        found = launch("status", *release.runs, "--json", f"runs_dir={runs_dir}").json
        return {(status["state"], status["max_steps"]) for status in found}

    unpack(release)
    assert (states("finished"), states("killed")) == ({("completed", 4)}, {("failed", 4)})
    assert "killed by SIGKILL" in launch("logs", next(iter(release.runs)), "runs_dir=killed").out
    table = launch("compare", "runs_dir=finished").out
    assert launch("report", "runs_dir=finished", "-o", "report.html").code == 0
    assert [name for name in release.runs if name not in table or name not in Path("report.html").read_text()] == []


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_migrations_keep_every_stored_value(unpack, release):
    """They also give every newer setting a value, or `config` would refuse the file."""
    from launcher.config.schema import flatten, to_plain

    unpack(release)
    for record in Path("finished").glob("*/run.json"):
        stored = flatten(yaml.safe_load(record.with_name("config.yaml").read_text()))
        migrated = flatten(to_plain(Run(record.parent).config()))
        assert stored.pop("reward.judge.api_key_variable", None) in ("OPENAI_API_KEY", None)
        assert migrated["reward.judge.api_key_variable"] is None  # nobody had named it
        assert {key: migrated[key] for key in stored if stored[key] != "auto"} == {
            key: value for key, value in stored.items() if value != "auto"
        }
        assert migrated["model.dtype"] != "auto"


def test_named_entries_from_before_their_later_settings_get_what_their_absence_meant(unpack):
    unpack(FIRST)
    run = folder_of("grpo-lora", "finished")
    values = yaml.safe_load((run / "config.yaml").read_text())
    component = {"_target_": "rewards.maths.reward.Accuracy", "weight": 2.0, "args": {"math": {"workers": 7}}}
    values["reward"]["components"] = {"math": component}
    values["dataset"]["mixture"] = {"sums": {"path": "sums.csv"}}
    values["eval"]["sets"] = {"hard": {"path": "hard.csv"}}
    (run / "config.yaml").write_text(yaml.safe_dump(values))
    config = Run(run).config()
    assert config.reward.components == {"math": Component("rewards.maths.reward.Accuracy", 2.0, {}, [])}
    assert config.reward.math.workers == 7
    assert config.dataset.mixture == {"sums": Part(path="sums.csv")}
    assert config.eval.sets == {"hard": EvalSet(path="hard.csv")}


def test_examples_from_before_their_statistics_are_counted(unpack):
    unpack(FIRST)
    run = Run(folder_of("grpo-lora", "finished"))
    examples = run.shared / run.record.examples
    stored = Splits.read(examples).statistics
    examples.with_name(STATISTICS).unlink()
    with pytest.raises(InputError, match=r"census\.json is missing"):
        Splits.read(examples)
    scored = launch("score", run.folder)
    assert scored.code == 0, scored.err
    assert Splits.read(examples).statistics == stored


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_finished_run_is_exported(unpack, release, name):
    unpack(release)
    run = folder_of(name, "finished")
    assert launch("export", run, "--merge", "-o", "exported").code == 0
    loader = AutoPeftModelForCausalLM if (run / "final" / "adapter_config.json").exists() else AutoModelForCausalLM
    models = loader.from_pretrained(run / "final"), AutoModelForCausalLM.from_pretrained("exported")
    trained, exported = (model(torch.tensor([[2, 3, 4]])).logits for model in models)
    torch.testing.assert_close(exported, trained, atol=1e-5, rtol=0)


@pytest.mark.parametrize("place", ["where it was", "moved"])
@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_an_unchanged_command_finds_its_run_and_leaves_its_files_alone(unpack, release, place, tmp_path, monkeypatch):
    unpack(release)
    if place == "moved":
        shutil.copytree(release.home, tmp_path / "moved", copy_function=shutil.copy)
        shutil.rmtree(release.home)
        monkeypatch.chdir(tmp_path / "moved")
    before = {file: file.read_bytes() for file in Path("finished").glob("*/run.json")}
    commands = {name: release.runs[name] for name in release.runs.keys() - OTHER_DEFAULTS} | release.parents
    commands |= {name: command for name, command in release.others.items() if name == "evaluation"}
    for name, command in commands.items():
        said = launch(*words(command), "runs_dir=finished")
        assert f"{folder_of(name, 'finished').name} ({name}): already completed, skipped" in said.out, said.err
    assert {file: file.read_bytes() for file in Path("finished").glob("*/run.json")} == before


def test_a_command_whose_defaults_were_corrected_names_its_old_run(unpack):
    unpack(SECOND)
    old = folder_of(CHANGED_DEFAULTS, "finished").name
    planned = plan(*words(SECOND.runs[CHANGED_DEFAULTS]), "runs_dir=finished")
    assert planned["id"] != old
    for part in (
        f"launch resume {old}",
        "algo.beta is 0.2 there and 0.001 here",
        "algo.lam is 0.95 there and 1.0 here",
    ):
        assert part in planned["earlier_run"]
    upgrade = "algo.beta=0.2 algo.lam=0.95 algo.adap_kl_ctrl=true algo.value_learning_rate=null"  # of CHANGELOG.md
    upgrade += " algo.num_iterations=4"
    assert plan(*words(f"{SECOND.runs[CHANGED_DEFAULTS]} {upgrade}"), "runs_dir=finished")["id"] == old


def test_a_run_of_a_grader_that_was_corrected_since_is_not_todays_result(unpack):
    unpack(SECOND)
    run = folder_of("databases", "finished")
    planned = plan(*words(SECOND.runs["databases"]), "runs_dir=finished")
    assert planned["id"] != run.name
    assert "rewards.sql.reward.Qatch has been corrected since" in planned["earlier_run"]


@pytest.mark.processes
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_killed_run_resumes_to_the_released_result(unpack, release, name):
    unpack(release)
    said = go_on(release, name).out
    assert name == OWN_ALGORITHM or "goes on with today's code, under its stored settings" in said
    run, expected = folder_of(name, "killed"), folder_of(name, "finished")
    assert format_of(run) == 2
    assert [entry.keys() - NEWER_METRICS for entry in history(run)] == [
        entry.keys() - NEWER_METRICS for entry in history(expected)
    ]
    if name != "sft":
        assert rows(run / "completions.jsonl")[:16] == rows(expected / "completions.jsonl")[:16]
    # Another CPU rounds differently, and in bfloat16 that may change a sampled token. Adam's step here is 0.003.
    tolerance = 0.007 if "bfloat16" in release.runs[name] else 1e-4
    torch.testing.assert_close(weights(run), weights(expected), atol=tolerance, rtol=0, check_dtype=False)
    if name == OWN_ALGORITHM:  # its state came back
        assert column(run, "first_tokens") == sorted(column(run, "first_tokens"))
    elif name not in OTHER_DEFAULTS:
        assert plan(*words(release.runs[name]), "runs_dir=killed")["id"] == run.name


@pytest.mark.processes
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_finished_run_is_extended(unpack, release, name):
    unpack(release)
    run = folder_of(name, "finished")
    before, [file] = history(run), (run / "final").glob("*.safetensors")
    start = {key: value.float().clone() for key, value in load_file(file).items()}
    extended = launch("resume", run, "train.max_steps=5", *upgraded(name))
    assert extended.code == 0, extended.err
    assert "resuming from step 4" in extended.out
    assert history(run)[:-1] == before
    assert history(run)[-1]["step"] == 5
    assert 0 < max((value.float() - start[key]).abs().max() for key, value in weights(run).items()) < 0.02
    if name not in {*OTHER_DEFAULTS, OWN_ALGORITHM}:  # it is now the run of five steps
        assert plan(*words(f"{release.runs[name]} train.max_steps=5"), "runs_dir=finished")["id"] == run.name


@pytest.mark.processes
def test_a_released_search_is_found_and_goes_on(unpack):
    unpack(SECOND)
    runs = {*Path("finished").glob("*/run.json")}
    again = launch(*words(SECOND.others["search"]), "runs_dir=finished")
    assert "Search search: completed. 3 of 3 trials" in again.out, again.err
    assert {*Path("finished").glob("*/run.json")} == runs
    more = launch(*words(f"{SECOND.others['search']} search.trials=4"), "runs_dir=finished")
    assert "Search search: completed. 4 of 4 trials" in more.out, more.err
    assert len({*Path("finished").glob("*/run.json")} - runs) == 1


@pytest.mark.processes
@pytest.mark.parametrize(
    ("release", "name", "how"),
    [
        (FIRST, "grpo-lora", "resume"),
        (SECOND, "chained", "its command"),
        (SECOND, "chained", "resume"),
        (SECOND, "databases", "resume"),
    ],
)
def test_a_killed_run_goes_on_in_a_moved_project(unpack, release, name, how, tmp_path, monkeypatch):
    unpack(release)
    shutil.copytree(release.home, tmp_path / "moved")
    shutil.rmtree(release.home)
    monkeypatch.chdir(tmp_path / "moved")
    resumed = launch(*(["resume", name] if how == "resume" else words(release.runs[name])), "runs_dir=killed")
    assert resumed.code == 0, resumed.err
    assert "resuming from step 2" in resumed.out
    assert set(column(folder_of(name, "killed"), "frac_grader_errors")) == {0}


def test_renaming_and_cancelling_leave_a_record_in_the_format_that_its_job_reads(unpack):
    unpack(SECOND)
    run = folder_of("parent", "finished")
    launch(*words(SECOND.parents["parent"]), "name=renamed", "runs_dir=finished")
    Run(run).mark_cancelled()
    assert folder_of("renamed", "finished") == folder_of("parent", "finished")
    assert format_of(run) == 1
    assert "derived" not in (run / "config.yaml").read_text()


def test_a_released_run_notices_that_its_base_was_saved_over(unpack):
    unpack(FIRST)
    Path("model/model.safetensors").touch()
    assert "has changed since" in launch("export", "grpo-lora", "runs_dir=finished", "--merge").err


def test_a_released_run_is_not_found_once_its_chat_template_has_changed(unpack):
    unpack(SECOND)
    Path("model/chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")
    assert plan(*words(SECOND.parents["parent"]), "runs_dir=finished")["id"] != folder_of("parent", "finished").name
