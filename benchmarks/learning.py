"""Whether an algorithm learns on a real model: held-out metrics before and after, over three seeds.

python -m benchmarks.learning CASE... [OVERRIDES]
"""

import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.workload import LAUNCH

RUNS = Path("runs/benchmarks")  # kept, so that a benchmark that was cut short goes on
OPENINGS = RUNS / "openings.json"
SMALL_MOE = RUNS / "small-moe"
PPO = "algo=ppo algo.num_generations=4 train.prompts_per_step=4 algo.num_iterations=2"
PPO += " algo.value_learning_rate=1e-3 algo.lam=0.95 algo.adap_kl_ctrl=true train.max_steps=24"
CASES = {  # overrides, and the metrics to show
    "ppo-sentiment": (
        f"{PPO} model=gpt2 dataset=custom dataset.path={OPENINGS} dataset.eval_size=48 reward=model "
        "reward.model.path=distilbert/distilbert-base-uncased-finetuned-sst-2-english "
        "rollout.max_completion_length=12 reward.model.output=logit "
        "algo.use_score_scaling=true algo.use_score_norm=true algo.beta=0.05",
        "eval_reward reward kl_per_completion explained_variance",
    ),
    "treasure": ("experiment=treasure", "eval_reward reward eval_env/truncated_ratio"),
    "warehouse": ("experiment=warehouse", "eval_reward reward eval_env/mean_turns"),
    "ppo-arithmetic": (
        f"{PPO} model=smol135m dataset=arithmetic algo.beta=0.02",
        "eval_reward reward kl_per_completion explained_variance",
    ),
}
GAME = (
    "algo=summary_game model=gpt2 dataset.limit=200 dataset.max_prompt_length=48 rollout.max_completion_length=12 "
    "reward.reconstruction.max_length=20 train.prompts_per_step=2 algo.num_generations=8 algo.num_iterations=1 "
    "train.max_steps=20 train.learning_rate=1e-3 dataset.eval_size=24 eval.temperature=1 eval.num_samples=2"
)
for similarity, setting in (("rouge", "temperature=0"), ("likelihood", "similarity=likelihood")):
    CASES[f"game-{similarity}"] = (  # these need the Hub, or dataset.path=FILE
        f"{GAME} reward.reconstruction.{setting}",
        "eval_reward reward eval_similarity eval_length_ratio eval_rouge1 eval_rouge2 eval_rougeL",
    )
CACHE = "reward=expert_cache algo.beta=0.04 train.prompts_per_step=2"
CACHE_METRICS = "eval_cache_hit_rate {} eval_perplexity eval_repetition reward kl"
CASES["cache-small"] = (
    f"{CACHE} model.path={SMALL_MOE} dataset=chat dataset.path={OPENINGS} dataset.eval_size=32 train.max_steps=60 "
    "reward.expert_cache.sizes=[4,8] rollout.max_completion_length=32 train.learning_rate=3e-3 "
    "eval.max_perplexity_ratio=null eval.max_repetition_rise=null",
    CACHE_METRICS.format("eval_cache_hit_rate_size4 eval_cache_hit_rate_size8"),
)
CASES["cache-granite"] = (  # this needs the Hub, or dataset.path=FILE
    f"{CACHE} model=granite_moe dataset=gsm8k dataset.prompt_template={{problem}} dataset.limit=200 seed=1 "
    "dataset.eval_size=16 algo.num_generations=4 rollout.max_completion_length=32 train.max_steps=20 "
    "train.learning_rate=1e-4",
    CACHE_METRICS.format(" ".join(f"eval_cache_hit_rate_size{size}" for size in (8, 12, 16))),
)


def write_small_moe() -> None:
    """OLMoE's architecture with random weights: 4 layers of 16 experts, top-2, and a token per byte."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>").save_pretrained(SMALL_MOE)
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
    shape |= {"num_experts": 16, "num_experts_per_tok": 2, "vocab_size": len(tokens), "eos_token_id": 0}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("olmoe", **shape)).save_pretrained(SMALL_MOE)


def write_openings() -> None:
    """Starts of reviews that lean either way or neither, as real ones do."""
    subjects = ["film", "plot", "acting", "script", "ending", "director", "sequel", "book", "show", "cast"]
    forms = ["The {} was", "I thought the {}", "Honestly, this {} is", "My friend said the {}", "Overall the {} felt"]
    leads = ["", "I saw it last night. ", "What a waste. ", "I hated it. ", "Dull and slow. ", "I loved it. "]
    prompts = [lead + form.format(subject) for lead, form, subject in itertools.product(leads, forms, subjects)]
    RUNS.mkdir(parents=True, exist_ok=True)
    OPENINGS.write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))


def train_seeds(settings: list[str], runs_dir: Path = RUNS) -> list[Path]:
    """The folders of three runs with these overrides, of which later ones win. Finished runs are not trained again."""
    usual = ["seed=1,2,3", "train.eval_steps=100%", "hardware.runs_per_job=1"]
    given = {word.partition("=")[0]: word for word in [*usual, *settings]}
    words = ["-m", "hardware=local", f"runs_dir={runs_dir}", *given.values()]
    subprocess.run([*LAUNCH, *words], stdout=sys.stderr, check=True)
    return [runs_dir / plan["id"] for plan in json.loads(subprocess.check_output([*LAUNCH, "plan", "--json", *words]))]


def history(run: Path) -> list[dict[str, float]]:
    return json.loads((run / "trainer_state.json").read_text())["log_history"]


def measure(case: str, overrides: list[str]) -> None:
    settings, metrics = (text.split() for text in CASES[case])
    logs = list(map(history, train_seeds([*settings, *overrides])))
    print(f"{case}: mean ± standard deviation over {len(logs)} seeds; training metrics over five steps")
    for name in metrics:
        series = [[entry[name] for entry in log if name in entry] for log in logs]
        count = 1 if name.startswith("eval_") else 5
        ends = ([statistics.fmean(values[part]) for values in series] for part in (slice(count), slice(-count, None)))
        print(f"  {name:<28}" + " -> ".join(map(mean_and_spread, ends)))
    if "return_variance" in logs[0][-1]:
        ends = ([pooled_explained_variance(log[part]) for log in logs] for part in (slice(1, 6), slice(-5, None)))
        print(f"  {'the same, pooled':<24}" + " -> ".join(map(mean_and_spread, ends)))
    for name in sorted(key for key in logs[0][-1] if "time" in key and not key.startswith("eval_")):
        print(f"  {name:<24}{statistics.median(entry[name] for log in logs for entry in log[1:]):.2f} s", flush=True)


def pooled_explained_variance(entries: list[dict[str, float]]) -> float:
    """Each step weighs by its variance: where every reward is the same, there is nothing to explain."""
    found = [entry for entry in entries if "return_variance" in entry]
    return statistics.fmean([e["explained_variance"] for e in found], [e["return_variance"] for e in found])


def mean_and_spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values) if len(values) > 1 else 0:.3f}"


if __name__ == "__main__":
    write_openings()
    if not SMALL_MOE.exists():
        write_small_moe()
    for case in [word for word in sys.argv[1:] if "=" not in word] or CASES:
        measure(case, [word for word in sys.argv[1:] if "=" in word])
