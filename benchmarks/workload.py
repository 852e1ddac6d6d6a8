"""What the benchmarks share."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

LAUNCH = [sys.executable, "-P", "-m", "launcher.cli"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def save_word_tokenizer(folder: Path) -> None:
    """One token for each of the words a to h."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["<end>", *"abcdefgh"])}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def write_prompts(file: Path, model: str, tokens: int, rows: int) -> Path:
    """Schemas and a request for a long answer, padded to this many tokens under the model's chat template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def length(text: str) -> int:
        if not tokenizer.chat_template:
            return len(tokenizer.encode(text, verbose=False))
        messages = [{"role": "user", "content": text}]
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    table = "CREATE TABLE sales (id INT, city TEXT, total REAL); "
    question = "Row {:06}: explain at length, step by step, how to find the city that sold the most."
    text = question
    while length(table + text.format(0)) <= tokens:
        text = table + text
    while length(text.format(0)) < tokens:
        text = "the " + text
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps([{"prompt": [{"role": "user", "content": text.format(row)}]} for row in range(rows)]))
    return file


def run(*words: str) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """Launch a run here, or find it finished. Returns its plan and its log. The last word for a key counts."""
    from launcher.config.composition import Composer
    from launcher.config.points import expand
    from launcher.planning.explanation import as_json
    from launcher.planning.planner import Planner

    given = {word.partition("=")[0]: word for word in " ".join(["hardware=local", *words]).split()}.values()
    plan = as_json(Planner().plan(*expand(Composer(), list(given), multirun=False)))
    state = Path(plan["config"]["runs_dir"], plan["id"], "trainer_state.json")
    if not state.exists() or json.loads(state.read_text())["global_step"] < plan["max_steps"]:
        subprocess.run([*LAUNCH, *given], check=True, stdout=subprocess.DEVNULL)
    return plan, json.loads(state.read_text())["log_history"]


def grpo(model: str, prompts: Path, group: int, completion: int, steps: int) -> str:
    """The settings that the speed and memory benchmarks have in common. Every completion has its full length."""
    return (
        f"dataset=custom dataset.path={prompts} dataset.max_prompt_length=8192 model.path={model} model.lora.r=16 "
        f"algo.beta=0.04 algo.num_generations={group} rollout.max_completion_length={completion} "
        f"rollout.min_completion_length={completion} train.prompts_per_step=1 train.max_steps={steps} "
        "train.eval_steps=0 train.learning_rate=1e-6 "
        f"reward.function={Path(__file__).with_name('varied.py')}:varied_reward"
    )


def phases(entry: dict[str, float]) -> str:
    shown = [f"{name[5:]} {seconds:.1f}" for name, seconds in entry.items() if name[:5] == "time/" and seconds >= 0.05]
    return f"{entry['step_time']:.1f} s ({', '.join(shown)})"
