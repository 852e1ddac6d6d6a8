"""An actor is a language model that is ready to sample, with its tokenizer: the policy, or a reward's own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from algorithms.config.job import ModelFiles, Recipe
from algorithms.images.prompt_format import ImageFormat, image_format_of
from algorithms.images.store import ImageStore
from algorithms.models.cpu_matmul import use_fastest_matmul
from algorithms.models.dense.lean_layer import use_lean_layers
from algorithms.models.experts import run_experts_directly
from algorithms.models.loading import load_base_model, load_tokenizer, load_trainable_model, stop_token_ids
from algorithms.models.lora_merging import fuse_lora_addition
from algorithms.models.policy import Policy
from algorithms.models.probe import choose_attention
from algorithms.models.routing_replay import allow_replay
from algorithms.models.sharding import shard
from algorithms.models.vision.encoder import ImageEncoder
from algorithms.models.vision.families import VISIONS
from algorithms.models.vision.vision import Encode, Vision

EncoderMaker = Callable[[Vision, ImageFormat | None], Encode]


@dataclass
class Actor:
    """A loaded language model with its tokenizer and settings: the policy, or a model that a reward writes with."""

    recipe: Recipe
    files: ModelFiles
    policy: Policy
    tokenizer: Any
    trial_ids: Sequence[int]  # a text on which start-up checks compare our forward pass with the model's own
    max_length: int  # the most tokens of a prompt and its completion together
    sharded_over: torch.device | None = None  # under ZeRO-3, this rank's device
    max_pass_tokens: float = math.inf  # the tokens of a forward pass for which the plan has found memory
    image_encoder: EncoderMaker = ImageEncoder

    @classmethod
    def load(
        cls,
        recipe: Recipe,
        files: ModelFiles,
        device: torch.device,
        trial_ids: Sequence[int],
        max_length: int,
        *,
        sharded: bool = False,
        critic: bool = False,
        max_pass_tokens: float = math.inf,
        images: ImageStore | None = None,
        image_encoder: EncoderMaker = ImageEncoder,
    ) -> "Actor":
        """Load the recipe's model and tokenizer. `sharded` is for ZeRO-3, and `critic` adds a value head.

        A model that sees finds its images in `images`, and gets their features from an `image_encoder`.
        """
        model = load_trainable_model(recipe.model, files, device, recipe.seed, to_shard=sharded)
        policy = Policy(model, recipe.rollout.temperature, critic=critic)
        tokenizer = load_tokenizer(files.tokenizer, recipe.model, images)
        sharded_over = device if sharded else None
        actor = cls(
            recipe, files, policy, tokenizer, trial_ids, max_length, sharded_over, max_pass_tokens, image_encoder
        )
        actor.prepare(policy)
        return actor

    def load_frozen(self, files: ModelFiles) -> Policy:
        """Load a frozen model, such as a reference or a teacher, with the policy's device, temperature and sharding."""
        config = self.recipe.model if files == self.files else self.recipe.model.for_an_auxiliary_model
        model = load_base_model(config, files, self.policy.device, to_shard=bool(self.sharded_over))
        self.prepare(policy := Policy(model, self.policy.temperature).requires_grad_(False))
        ours = self.policy.inputs
        if (
            files == self.files
            and isinstance(ours, Vision)
            and isinstance(policy.inputs, Vision)
            and not ours.is_trained
        ):
            policy.inputs.encode = ours.encode  # both have the same tower
        return policy

    def prepare(self, policy: Policy) -> None:
        """Give a loaded model the faster layers, shard it under ZeRO-3, and check it against a plain forward pass.

        A run with one of TRL's own trainers only shards it.
        """
        if self.recipe.model.sees:
            policy.inputs = vision = VISIONS[policy.model.config.model_type](policy.language_model)
            vision.encode = self.image_encoder(vision, image_format_of(self.tokenizer))
        if is_ours := not self.recipe.uses_stock_trl:
            fuse_lora_addition(policy.model)
            use_lean_layers(policy.language_model)
            run_experts_directly(policy.model)
            allow_replay(policy.model)
        if self.sharded_over:
            policy.before_a_pass = shard(policy, policy.language_model, self.sharded_over)
        else:  # under ZeRO-3 all ranks must run equally many passes
            policy.max_pass_tokens = self.max_pass_tokens
        if is_ours:
            use_fastest_matmul(policy.model)
            sharing = self.recipe.model.shared_prefix
            choose_attention(policy, list(self.trial_ids), self.max_length, try_sharing=sharing)

    @property
    def stop_ids(self) -> frozenset[int]:
        """The ids of the tokens that end a turn: the model's own, and those in `model.stop_tokens`."""
        added = self.tokenizer.convert_tokens_to_ids(self.recipe.model.stop_tokens)
        return stop_token_ids(self.policy.model, self.tokenizer).union(added)
