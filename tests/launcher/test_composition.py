import json
import subprocess
import sys

import pytest
import yaml

from launcher.commands import settings_page as reference
from launcher.config.composition import Composer
from launcher.config.hardware import parse_minutes
from launcher.config.points import expand
from launcher.config.schema import GROUPS
from launcher.config.settings import settings_of
from tests import quick_compose
from tests.support import REPOSITORY, launch


@pytest.fixture(autouse=True)
def hydra_composes_all(monkeypatch):
    monkeypatch.setattr("hydra.compose", quick_compose.whole_compose)


def compose(*words, config_dir=None):
    [point] = expand(Composer(config_dir), words, multirun=False)
    return point.config


@pytest.mark.parametrize("choice", [f"{group}={option}" for group in GROUPS for option in Composer().options(group)])
def test_every_shipped_option_composes_and_every_key_has_help(choice):
    required = ["algo.teacher=a/b"] * (choice == "algo=distill")
    assert all(setting.description for setting in settings_of(compose(choice, *required)))


def test_the_settings_page_is_current():
    assert (REPOSITORY / "docs" / "settings.md").read_text() == "\n".join(reference.lines()) + "\n", "run make docs"


def test_a_dataset_brings_its_reward_and_the_command_line_wins():
    assert list(compose("dataset=spider").reward.components) == ["qatch", "format", "tag_count"]
    assert list(compose("dataset=spider", "reward=execution").reward.components) == ["execution"]


def test_think2sql_has_the_values_of_its_recipe():
    config = compose("+experiment=think2sql")
    assert [part.weight for part in config.reward.components.values()] == [0.85, 0.1, 0.05]
    assert (config.model.path, config.model.lora.r) == ("Qwen/Qwen2.5-Coder-7B-Instruct", 0)
    assert (config.completions_per_step, config.algo.beta, config.algo.use_bias_correction_kl) == (256, 0.04, False)
    assert (config.total_steps(9428), config.train.warmup(590), config.train.learning_rate) == (590, 59, 1e-6)


def test_the_games_recipe_keeps_its_task_under_another_algorithm():
    game, grpo = compose("experiment=summary_game"), compose("experiment=summary_game", "algo=grpo", "algo.beta=0.1")
    assert (grpo.dataset, grpo.reward) == (game.dataset, game.reward) and list(game.reward.components) == [
        "reconstruction"
    ]
    updates = game.algo.num_iterations * game.completions_per_step / game.algo.mini_batch_size
    assert (updates * game.train.max_steps, updates * game.train.eval_steps) == (100_000, 2_000)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("trian.max_steps=3", "Did you mean train.max_steps?"),
        ("train.learningrate=1", "Did you mean train.learning_rate?"),
        ("train.temperature=1", "Did you mean rollout.temperature?"),
        ("beta=1", "Did you mean algo.beta?"),
        ("+train.max_step=3", "Did you mean train.max_steps?"),
        ("modle=gpt2", "Did you mean model?"),
        ("model=qwen7", "Did you mean qwen7b?"),
        ("experiment=zzz", "Choose from: dapo, distill, dots"),
        ("train.optim=adamw", "Did you mean adamw_"),
        ("train.report_to=[wnadb]", "Did you mean wandb?"),
        ("stauts", "Did you mean status?"),
        ("--wiat", "Did you mean --wait?"),
        ("train.max_steps=many", "train.max_steps=many: Value 'many'"),
        ("algo.num_generations=1", "must be at least 2"),
        ("rollout.top_p=1.5", "must be at most 1"),
        ("train.learning_rate=nan", "finite"),
        ("seed=1,2", "Add -m"),
        ("eval.num_samples=4", "Set eval.temperature above 0"),
        ("eval.metrics=[roug]", "Did you mean rouge?"),
        ("eval.pass_k=[2]", "between 1 and eval.num_samples=1"),
        ("algo.ref_model=gpt2", "does nothing at algo.beta=0"),
        ("algo=sft algo.num_generations=4", "does nothing in supervised training"),
        ("algo=summary_game algo.freeze_role2=false reward.reconstruction.similarity=likelihood", "samples nothing"),
        ("algo.lam=0.9", "is a setting of algo=ppo"),
        ("algo=trl_grpo rollout.stop=[x]", "Stock TRL cannot follow rollout.stop"),
        ("rollout.tools.use=[SEARCH]", "Set rollout.tools.search_corpus"),
        ("rollout.max_total_length=100 dataset.max_prompt_length=1024", "Set dataset.max_prompt_length=50"),
        ("train.save_steps=often", "write steps"),
        ("train.eval_steps=5m", "Give steps or a share"),
        ("hardware.time=720", "bare number"),
        ("hardware.processes=2 hardware.gpus_per_node=2", "not both"),
        ("hardware.sbatch.exclusive=true", "+hardware.sbatch.exclusive=VALUE"),
        ("+hardware.sbatch.nodes=2", "Remove it"),
        ("+hardware.sbatch.gpus-per-task=1", "Remove it"),
        ("model.quantization=4bit model.lora.r=0", "Set model.lora.r=16"),
        ("hydra.run.dir=out", "runs_dir"),
        ("name=${nothing}", "nothing"),
        ("train.report_to=[wandb", "Cannot read the override"),
        ("~seed", "cannot be removed"),
        ("train=3", "train"),
        ("--config-dir nowhere", "is not a folder"),
        ("-m seed=range(1000) algo.beta=range(1000)", "more than 10,000 points"),
        ("-m seed=shuffle(range(10000000000))", "more than 10,000 points"),
        ("-m seed=1,x", "seed"),
        ("-m model=glob(zzz*)", "has no values"),
        ("-m algo.beta=interval(0,1)", "continuous"),
    ],
)
def test_bad_input_is_refused_with_advice(words, advice):
    result = launch("plan", *words.split()) if "=" in words or "~" in words else launch(*words.split())
    assert result.code == 2 and advice in result.err and not result.out


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("hardware:\n  time: 12:00:00", "hardware.time=43200"),
        ("train:\n  max_step: 3", "Did you mean train.max_steps?"),
        ("train:\n\tmax_steps: 3", "not valid YAML"),
        ("train:\n  max_steps: [1]", "train.max_steps"),
        ("defaults:\n  - override /model: gtp2", "Did you mean gpt2?"),
    ],
)
def test_so_is_a_bad_file(tmp_path, text, advice):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{text}\n")
    result = launch("--config-dir", tmp_path, "experiment=mine")
    assert result.code == 2 and advice in result.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_dir_adds_options_that_build_on_ours(tmp_path, encoding):
    files = {
        "hardware/site.yaml": "defaults: [h100x8]\npartition: gpu",
        "experiment/mine.yaml": "---\n# @package _global_\ndefaults: [think2sql]\nseed: 7",
        "config.yaml": "not: ours",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    config = compose("hardware=site", "experiment=mine", config_dir=str(tmp_path))
    assert (config.hardware.partition, config.hardware.gpus_per_node, config.seed, config.algo.beta) == (
        "gpu",
        8,
        7,
        0.04,
    )
    assert "site" in launch("--help", "--config-dir", tmp_path).out


def test_an_experiment_without_its_header_is_told_so(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("seed: 1")
    assert "# @package _global_" in launch("--config-dir", tmp_path, "experiment=mine").err


def test_cfg_prints_the_config_as_hydra_does():
    printed = yaml.safe_load(launch("--cfg", "job", "algo=dapo", "name=run-${seed}").out)
    assert (printed["algo"]["epsilon_high"], printed["name"], "hydra" in printed) == (0.28, "run-${seed}", False)
    assert yaml.safe_load(launch("-c", "job", "--resolve", "name=run-${seed}").out)["name"] == "run-42"
    assert launch("--cfg", "job", "--package", "model.lora").out.startswith("# @package model.lora\nr: 16\n")


def test_text_needs_no_quotes_of_hydras():
    config = compose("dataset.prompt_template=Q: {question} = ?", "name=données (it's 2)")
    assert (config.dataset.prompt_template, config.name) == ("Q: {question} = ?", "données (it's 2)")


@pytest.mark.parametrize(
    "words",
    [
        ["model=glob(qwen3*b,exclude=qwen3b)", "seed=range(2)", "name=run-${seed}", "train.max_steps=null,5"],
        ["train.learning_rate=1e-3,2", "algo=grpo,gspo", "hardware=local,h100x8", "train.save_steps=5m,0.1,7"],
        ["reward.sql.max_rows=5,6", "+hardware.sbatch.nice=1,2", "train.report_to=[],[wandb]", "name='a,b',c"],
        ["seed=1,2", "seed=3", "model.lora={r:2},{alpha:3}", "reward.components.qatch.weight=1,2"],
    ],
)
@pytest.mark.slow
def test_each_point_of_a_sweep_is_what_hydra_composes_for_it(words):
    points = expand(Composer(), words, multirun=True)
    assert len(points) in (8, 16, 24)
    assert [point.config for point in points] == [compose(*point.overrides) for point in points]


def test_a_sweep_composes_once_per_combination_of_groups(monkeypatch):
    calls, original = [], Composer.compose
    monkeypatch.setattr(Composer, "compose", lambda *arguments: calls.append(1) or original(*arguments))
    assert len(expand(Composer(), ["seed=range(10)", "algo=grpo,dapo", "algo.beta=0,1"], multirun=True)) == 40
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("12h", 720), ("1h30m", 90), ("61s", 2), ("12:00:00", 720), ("30:01", 31), ("1-2", 1560), ("1-0:30", 1470)],
)
def test_time_limits(text, minutes):
    assert parse_minutes(text) == minutes


def test_a_script_that_has_imported_the_libraries_exits_without_a_report_of_leaks():
    pytest.importorskip("triton", reason="Triton is only built for Linux")
    program = "from algorithms.system.importing import importing_libraries\nwith importing_libraries(): import triton"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr == ""


@pytest.mark.parametrize("words", [["--help"], ["--cfg", "job"], ["status"], ["trian.max_steps=1"], ["model=qwen7"]])
def test_help_status_and_typos_import_no_torch(tmp_path, words):
    program = (
        "import atexit, json, sys; from launcher.cli import main; "
        "atexit.register(lambda: print(json.dumps(list(sys.modules)))); main(sys.argv[1:])"
    )
    done = subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, capture_output=True, text=True)
    modules = set(json.loads(done.stdout.splitlines()[-1]))
    assert "launcher.cli" in modules and not modules & {"torch", "transformers", "numpy", "datasets"}
    assert "Traceback" not in done.stderr and not list(tmp_path.iterdir())
