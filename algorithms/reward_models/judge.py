"""The local model that `reward=judge` asks for verdicts."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from algorithms.config.algo import AlgoConfig
from algorithms.config.job import ModelFiles, Recipe
from algorithms.config.model import LoraConfig, ModelConfig
from algorithms.config.rollout import RolloutConfig
from algorithms.data.examples import Example
from algorithms.engines.builtin.engine import BuiltinEngine
from algorithms.envs.environment import Environment, Start
from algorithms.envs.turn_format import TurnFormat
from algorithms.envs.turn_text import TurnText
from algorithms.models.actor import Actor
from algorithms.models.loading import load_tokenizer
from algorithms.rollout.trajectories import answer_once
from rewards.judge.client import JudgeReply
from rewards.judge.config import LOCAL_REPLY_TOKENS


def judge_recipe(recipe: Recipe) -> Recipe:
    """The run's settings with the local judge in the policy's place: frozen, and in the policy's precision."""
    settings = recipe.reward.judge
    model = ModelConfig(path=settings.path or "", dtype=recipe.model.dtype, vision="off", lora=LoraConfig())
    rollout = RolloutConfig(settings.max_tokens or LOCAL_REPLY_TOKENS, temperature=settings.temperature or 1.0)
    return replace(recipe, model=model, algo=AlgoConfig(), rollout=rollout)


def longest_exchange(recipe: Recipe) -> int:
    """The most tokens of a question to the judge and its reply, counting one for each character of the template."""
    settings = recipe.reward.judge
    prompt = recipe.dataset.max_prompt_length
    return (
        len(settings.template)
        + prompt
        + recipe.longest_completion(prompt)
        + (settings.max_tokens or LOCAL_REPLY_TOKENS)
    )


class JudgeModel:
    """A frozen language model on the rank's device that answers the judge reward's questions."""

    def __init__(
        self,
        recipe: Recipe,
        files: ModelFiles,
        device: torch.device,
        heartbeat: Callable[[], None],
        create_engine: Callable[..., BuiltinEngine] = BuiltinEngine,
    ) -> None:
        own = judge_recipe(recipe)
        self.settings = recipe.reward.judge
        self.heartbeat = heartbeat
        self.turn_format = TurnFormat(load_tokenizer(files.tokenizer, own.model), {}, frozenset())
        trial_ids = self._prompt_ids(self.settings.template)[:64]
        self.actor = Actor.load(own, files, device, trial_ids, longest_exchange(recipe))
        self.rollout = replace(own.rollout, max_total_length=self.actor.policy.context)
        self.env = Environment(TurnText(self.actor.tokenizer, self.actor.stop_ids, self.rollout))
        self.engine = create_engine(self.actor.policy, self.settings.max_concurrent)
        # CUDA cannot capture a graph while the trainer's thread waits for the whole device.
        self.engine.fused_step.graphs.is_off = bool(recipe.rollout.max_staleness)

    def __call__(self, questions: Sequence[str]) -> list[JudgeReply]:
        """The judge's reply to each question. Its seed follows from the question, and not from the rank or the step."""
        fitting = {}
        for index, question in enumerate(text.encode(errors="replace") for text in questions):
            seed = (self.actor.recipe.seed, zlib.crc32(question)) if self.settings.temperature else None
            ids = self._prompt_ids(question.decode())
            if self.rollout.room_after(len(ids)) > 0:
                fitting[index] = Start(Example("a verdict", "", {}, ids), seed)
        answers = answer_once(self.engine, self.env, self.rollout, list(fitting.values()), self.heartbeat)
        replies = {index: JudgeReply(one.own_text, one.truncated) for index, one in zip(fitting, answers, strict=True)}
        too_long = JudgeReply(failure=f"has a question that exceeds the judge's context of {self.actor.policy.context}")
        return [replies.get(index, too_long) for index in range(len(questions))]

    def _prompt_ids(self, question: str) -> list[int]:
        """A question's token ids. What looks like a special token stays text, so no completion can end the turn."""
        return self.turn_format.prompt_ids([{"role": "user", "content": self.turn_format.as_text(question)}])
