"""The summary game's second model, which `reward=reconstruction` has rebuild a document from its summary."""

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from algorithms.config.algo import AlgoConfig
from algorithms.config.auxiliary_models import trained_reward_models
from algorithms.config.job import ModelFiles, Recipe
from algorithms.config.model import LoraConfig
from algorithms.config.rollout import RolloutConfig
from algorithms.data.examples import Example
from algorithms.engines.builtin.engine import BuiltinEngine
from algorithms.envs.environment import Environment, Start
from algorithms.envs.turn_text import TurnText
from algorithms.models.actor import Actor
from algorithms.models.loading import load_tokenizer
from algorithms.models.pairs import Pair
from algorithms.rollout.trajectories import answer_once
from rewards.rubric import Written


def reconstructor_recipe(recipe: Recipe) -> Recipe:
    """Return the run's settings with the reconstructor, which rebuilds a document from its summary, as the model.

    It samples, and may learn, as the policy does.
    """
    settings = recipe.reward.reconstruction
    rollout = recipe.rollout
    learns = "reconstructor" in trained_reward_models(recipe)
    model = replace(
        recipe.model.for_an_auxiliary_model,
        path=settings.model or "",
        revision="main",
        tokenizer=None,
        tokenizer_kwargs={},
        chat_template=None,
        vision="off",
        chat_template_kwargs={},
    )
    sampling = {name: getattr(rollout, name) for name in ("top_k", "top_p", "min_p")}
    sampling["temperature"] = settings.temperature or rollout.temperature
    return replace(
        recipe,
        model=model if learns else replace(model, lora=LoraConfig(), quantization=None),
        algo=recipe.algo if learns else AlgoConfig(),
        rollout=RolloutConfig(settings.max_length, min_completion_length=rollout.min_completion_length, **sampling),
    )


class Reconstructor:
    """The language model that rebuilds a document from its summary, or says how likely it finds that document."""

    def __init__(
        self,
        recipe: Recipe,
        files: ModelFiles,
        device: torch.device,
        heartbeat: Callable[[], None],
        create_engine: Callable[..., BuiltinEngine] = BuiltinEngine,
    ) -> None:
        own = reconstructor_recipe(recipe)
        self.batch_size = recipe.reward.reconstruction.batch_size
        self.heartbeat = heartbeat
        self.tokenizer = load_tokenizer(files.tokenizer, own.model)
        self.encode = functools.partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        trial = self.encode(recipe.reward.reconstruction.prompt_template)
        longest = len(trial) + recipe.rollout.max_completion_length
        longest += max(own.rollout.max_completion_length, recipe.dataset.max_prompt_length)
        self.actor = Actor.load(own, files, device, trial, longest)
        self.context = self.actor.policy.context or longest
        self.rollout = replace(own.rollout, max_total_length=self.context)
        self.env = Environment(TurnText(self.tokenizer, self.actor.stop_ids, self.rollout))
        self.engine = create_engine(self.actor.policy, self.batch_size)

    def write(self, prompts: Sequence[str]) -> list[tuple[str, Written]]:
        """Write a reconstruction for each prompt. Its seed follows from the prompt, and not from the rank or step."""
        recipe = self.actor.recipe
        starts = {}
        for prompt in dict.fromkeys(prompts):
            seed = None if recipe.reward.reconstruction.temperature == 0 else (recipe.seed, zlib.crc32(prompt.encode()))
            starts[prompt] = Start(Example("a summary", prompt, {}, self._prompt_ids(prompt)), seed)
        answers = answer_once(self.engine, self.env, self.rollout, list(starts.values()), self.heartbeat)
        written = dict(zip(starts, answers, strict=True))
        return [(one.own_text.strip(), Written(one.prompt_ids, one)) for one in map(written.__getitem__, prompts)]

    @torch.no_grad()
    def log_likelihoods(self, prompts: Sequence[str], texts: Sequence[str]) -> list[float]:
        """The mean log-probability that the reconstructor gives to the tokens of each text after its prompt."""
        # The same tokens of a text are scored whatever its prompt, so the room for prompts is set aside first.
        reserved = min(self.context // 2, self.actor.max_length - self.actor.recipe.dataset.max_prompt_length)
        space = "" if self.tokenizer.chat_template else " "
        pairs = []
        for prompt, text in zip(prompts, texts, strict=True):
            ids = self.encode(space + text)[: self.context - reserved]
            pairs.append(Pair.of(self._prompt_ids(prompt)[len(ids) - self.context :], ids))
        totals: list[float] = []
        for at in range(0, len(pairs), self.batch_size):
            self.heartbeat()
            totals += self.actor.policy(pairs[at : at + self.batch_size], 1.0).logprobs.double().sum(1).tolist()
        return [total / len(pair.completion) for total, pair in zip(totals, pairs, strict=True)]

    def count_tokens(self, text: str) -> int:
        return len(self.encode(text))

    def _prompt_ids(self, prompt: str) -> list[int]:
        """A prompt's token ids. One that is too long loses its start, and never the cue at its end."""
        if is_chat := bool(self.tokenizer.chat_template):
            message = {"role": "user", "content": prompt}
            prompt = self.tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        return list(self.encode(prompt, add_special_tokens=not is_chat)[1 - self.context :])
