"""What the plan checks and shows of a run's inputs, and the id that it gives the run."""

import json
import re
import shutil
from pathlib import Path

import pytest

from launcher.planning.checks import task_trial
from tests.support import launch, plan
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.usefixtures("no_hub")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("rollout.max_completion_length=600", "Set rollout.max_completion_length=502"),
        ("dataset.max_prompt_length=1", "Set dataset.max_prompt_length=10"),
        ("dataset.eval_size=10", "leaves none"),
        ("dataset.eval_split=train", "would evaluate on the training rows"),
        ("dataset.prompt_template={promt}", "Did you mean prompt?"),
        ("dataset.path=missing.jsonl", "does not exist"),
        ("model.path=./missing", "is not a folder"),
        ("model.path=some/hub-name", "Cannot fetch model.path=some/hub-name"),
        ("model.lora.r=2 model.lora.target_modules=[q_proj,v_prj]", "the layers are down_proj"),
        ("model.lora.r=2 model.lora.target_modules=[lm_head]", "output head"),
        ("reward=qatch", "missing 2 required positional arguments: 'db_path' and 'gold_sql'"),
        ("reward.function=null", "Set reward.function"),
        ("reward.function=missing.py:f", "does not exist"),
        ("train.lr_scheduler_type=cosine_with_min_lr", "min_lr"),
        ("+algo.args.gamma=1", "gamma"),
        ("rollout.tools.use=[compute]", "Did you mean COMPUTE?"),
        ("rollout.tools.use=[SEARCH] rollout.tools.search_corpus=missing.jsonl", "Check rollout.tools.search_corpus"),
        ("reward.model.path=some/hub-name", "Add reward=model"),
        ("eval.group_by=level", "is no column"),
        ("+eval.best.rewrd=1", "Did you mean reward?"),
        ("+eval.best.reward=1 train.eval_steps=0", "needs held-out rows"),
        ("algo=sft algo.num_generations=1", "there is no gold completion"),
        ("reward=model reward.model.path=org/none", "Cannot fetch reward.model.path"),
        ("hardware.nodes=2", "needs hardware=slurm"),
        ("hardware.processes=null hardware.gpus_per_node=99", "torch can use"),
        ("algo=trl_grpo hardware.processes=7 algo.num_generations=8 train.prompts_per_step=1", "prompts_per_step=7"),
        ("hardware=slurm", "SLURM does not answer"),
        ("hardware=slurm +hardware.sbatch.gres=gpu:a100:4", "needs hardware.gpus_per_node=4"),
        ("runs_dir=/dev/null/runs", "cannot be written"),
        ("hardware.setup=['export\tHF_TOKEN=hf_abcdefghijklmnopqrstuvwxyzabcdefgh']", "holds a token"),
        ("-m rollout.max_completion_length=8,600", "At the point rollout.max_completion_length=600"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_starts(project, words, advice):
    assert advice in project.launch(*words.split(" "), code=2).err
    assert not project.statuses()


def test_whitening_a_batch_of_one_is_warned_of(project):
    one = ["algo=ppo", "algo.num_generations=1", "train.prompts_per_step=1"]
    assert "Whitening advantages over 1 completion" in project.launch("plan", *one).out
    assert "Whitening" not in project.launch("plan", *one, "algo.whiten_advantages=false").out


def test_seven_ranks_take_any_batch(project):
    words = ["hardware=slurm", "hardware.processes=7", "algo.num_generations=8", "train.prompts_per_step=1"]
    assert "per rank: 2 completions" in project.launch("plan", *words).out


def test_long_prompts_are_dropped_and_counted(project):
    [found] = project.launch("plan", "--json", "dataset.max_prompt_length=7").json
    assert any(re.match(r"2 rows are dropped .*=7 \(.*prompts.jsonl line 3", note) for note in found["warnings"])


def test_the_plan_says_when_prompts_cannot_be_shared(project):
    model = save_tiny_model(project.folder / "windowed", "mistral", sliding_window=4)
    assert "ordinary batches, because its attention window of 4" in project.launch("plan", f"model.path={model}").out


@pytest.mark.processes
def test_a_models_own_code_and_tokenizer_are_settings(project, tiny_model):
    model = shutil.copytree(tiny_model, project.folder / "remote")
    (model / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'mine'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    (model / "tokenizer.json").unlink()
    assert "Set model.tokenizer" in project.launch(f"model.path={model}", "model.trust_remote_code=true", code=2).err
    words = [f"model.path={model}", f"model.tokenizer={tiny_model}", "train.max_steps=1"]
    assert "model.trust_remote_code=true" in project.launch(*words, code=2).err
    assert "is completed" in project.launch(*words, "model.trust_remote_code=true").out


@pytest.mark.processes
def test_a_revision_is_pinned_to_its_commit(project, tiny_model, tmp_path):
    cached = tmp_path / "empty" / "models--lab--tiny"
    (cached / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("v2", "b" * 40)):
        (cached / "refs" / revision).write_text(commit)
        shutil.copytree(tiny_model, cached / "snapshots" / commit)
    assert "lab/tiny at aaaaaaaa" in project.launch("plan", "model.path=lab/tiny").out
    project.launch("model.path=lab/tiny", "model.revision=v2", "model.lora.r=2", "train.max_steps=1")
    adapter = json.loads((project.run / "final" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("lab/tiny", "b" * 40)


def test_the_id_follows_what_decides_the_result(project, tiny_model):
    model = shutil.copytree(tiny_model, project.folder / "model")
    Path("data.jsonl").write_text('{"prompt": "abc"}')
    Path("mine.py").write_text("def f(completions, **_):\n    import helper_of_mine\n    return [0] * len(completions)")
    Path("helper_of_mine.py").write_text("")
    base = ["model.path=model", "dataset.path=data.jsonl", "reward.function=mine.py:f", "train.eval_steps=0"]

    def run_id(*words):
        return project.launch("plan", "--json", *base, *words).json[0]["id"]

    ids = [run_id()]
    same = ["hardware=slurm", "name=x", "runs_dir=other", "train.logging_steps=3", "train.report_to=[wandb]"]
    assert run_id(*same, "train.micro_batch_tokens=99", "dataset.path=./data.jsonl") == ids[0]
    ids.append(run_id("seed=1"))
    for file in ("data.jsonl", "mine.py", "helper_of_mine.py", model / "generation_config.json"):
        Path(file).write_text(Path(file).read_text().replace("abc", "abd") + "\n")
        ids.append(run_id())
    assert len(set(ids)) == len(ids)


def test_points_that_differ_only_in_hardware_get_a_run_each_and_share_their_checks(project, monkeypatch):
    calls, prepare = [], task_trial.prepare
    monkeypatch.setattr(task_trial, "prepare", lambda *args, **kwargs: calls.append(1) or prepare(*args, **kwargs))
    points = project.launch("plan", "--json", "-m", "hardware.processes=1,2", "algo.beta=0.001,1e-3,0").json
    assert (len({point["id"] for point in points}), len(points), len(calls)) == (4, 4, 1)


def test_a_key_in_a_reward_file_or_from_the_environment_is_refused(project, monkeypatch):
    Path("judge.py").write_text("client = dict(api_key='0123456789abcdef')\ndef f(**_): ...")
    assert "judge.py holds a token" in project.launch("reward.function=judge.py:f", code=2).err
    monkeypatch.setenv("JUDGE_API_KEY", "plain-looking-but-secret")
    refused = project.launch("wandb.entity=${oc.env:JUDGE_API_KEY}", code=2)
    assert "wandb.entity holds a token" in refused.err and "plain-looking" not in refused.out + refused.err
    assert project.launch("plan", "hardware.setup=['export HF_TOKEN=$(cat ~/.token)']").code == 0


def test_a_hub_dataset_out_of_reach_is_planned_around_and_not_launched(project, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    [found] = project.launch("plan", "--json", "dataset.path=some/hub-name").json
    assert "the Hub is out of reach" in found["blockers"][0]
    assert "set dataset.path to a file" in project.launch("dataset.path=some/hub-name", code=2).err


def test_a_streamed_dataset_is_read_only_as_far_as_its_limit(project, monkeypatch):
    import datasets

    numbers = iter(range(1000))
    rows = ({"prompt": f"a {number}"} for number in numbers)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, streaming, **__: rows if streaming else list(rows))
    project.launch("plan", "dataset.path=some/hub-name", "dataset.streaming=true", "dataset.limit=20")
    assert 20 <= next(numbers) < 100


def test_the_executor_is_the_one_named(project):
    for executor in ("local", "slurm"):
        [found] = project.launch("plan", "--json", f"hardware.executor={executor}").json
        assert bool(found["slurm"]) == (executor == "slurm")


def test_a_reward_models_beta_is_too_high_for_a_reward_of_one():
    def warnings(*words):
        return " ".join(plan("algo=ppo", "hardware=local", *words)["warnings"])

    assert "Try algo.beta=0.01" in warnings("algo.beta=0.2")
    assert "algo.beta" not in warnings() + warnings("algo.beta=0.2", "algo.use_score_scaling=true")


def test_json_in_a_prompt_template_is_told_to_double_its_braces():
    refused = launch("plan", "hardware=local", """dataset.prompt_template='{question} Reply {"sql": 1}'""")
    assert "double them" in refused.err and "Did you mean" not in refused.err


def test_the_plan_shows_the_first_rows_as_the_model_will_read_them(project, tmp_path):
    pairs = [{"prompt": prompt, "chosen": "de f", "rejected": "g"} for prompt in ("ab", "c", "d", "e")]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    words = ["plan", f"dataset.path={tmp_path / 'pairs.json'}", "train.eval_steps=0"]
    assert project.launch(*words, "--json").json[0]["examples"][:2] == [
        {"prompt": "ab.", "target": None},
        {"prompt": "c.", "target": None},
    ]
    supervised = [*words, "algo=dpo", "algo.num_generations=1"]
    assert project.launch(*supervised, "--json").json[0]["examples"][0] == {"prompt": "ab.", "target": "de f.<end>"}
    assert "Prompt    | ab.\nTarget    | de f.<end>\nRejected  | g.<end>\n" in project.launch(*supervised).out
