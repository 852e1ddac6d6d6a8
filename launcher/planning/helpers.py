"""Check the models that a run needs besides the policy, and size them, without their weights."""

from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from algorithms.models.classifier import choose_label
from launcher.config.schema import RunConfig
from launcher.planning.hub import Source
from rewards.support.errors import InputError, describe


@dataclass(frozen=True)
class HelperSize:
    description: str
    values: float  # weights, and the activations of a batch


def inspect_helper(name: str, config: RunConfig, source: Source) -> HelperSize:
    settings = config.reward.model
    try:
        shape = AutoConfig.from_pretrained(source.folder, trust_remote_code=settings.trust_remote_code)
        with torch.device("meta"):
            network = AutoModelForSequenceClassification.from_config(
                shape, trust_remote_code=settings.trust_remote_code
            )
    except Exception as error:
        hint = "Read its code, then set reward.model.trust_remote_code=true." * ("trust_remote_code" in str(error))
        raise InputError(f"{source.key}={source.name} cannot be built. {hint or describe(error):.200}") from error
    if type(network).__name__ not in (shape.architectures or [type(network).__name__]):
        raise InputError(
            f"{source.key}={source.name} is a {shape.architectures[0]}, so its scoring head would be random. "
            "Name a sequence classifier or reward model."
        )
    if not source.has_tokenizer:
        raise InputError(f"{source.key}={source.name} has no tokenizer files. Save its tokenizer beside it.")
    label = shape.id2label[choose_label(settings, shape)]
    text = shape.get_text_config()
    length = config.dataset.max_prompt_length + config.rollout.max_completion_length
    tokens = settings.batch_size * min(length, settings.max_length, getattr(text, "max_position_embeddings", length))
    description = source.name + (f", rewarding {label}" if shape.num_labels > 1 else "")
    return HelperSize(description, network.num_parameters() + 12 * tokens * text.hidden_size)
