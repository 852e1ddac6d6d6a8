"""Load a reward with the models that it needs, outside any job."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from algorithms.config.auxiliary_models import reward_models
from algorithms.data.corpora import read_corpora
from algorithms.data.examples import Example
from launcher.config.schema import RunConfig, with_values
from launcher.planning.memo import Memo
from rewards.completion_form import form_for
from rewards.errors import InputError
from rewards.rubric import EMPTY, Answer, Rubric, needs_of, signals_of


def load_rubric(config: RunConfig, examples: list[Example], answers: Sequence[Answer]) -> Rubric:
    """Load the config's reward, set to hand a user's function these answers in the form that it is written for."""
    rubric = Rubric(config.reward, _load_reward_models(config, examples))
    if rubric.form == "auto":
        rubric.form = form_for(rubric, answers) or "auto"
    return rubric


def refuse_what_needs_the_policy(config: RunConfig) -> None:
    """Raise InputError if the config has no reward, or one that reads the policy's activations."""
    if not config.reward.all_components():
        raise InputError(EMPTY)
    for name, component in config.reward.all_components().items():
        if signals := signals_of(component):
            raise InputError(f"The reward {name} reads the policy's {signals[0]}, which a file lacks. Use launch eval.")


def tokenizer_on_demand(config: RunConfig) -> Callable[[], Any]:
    """A function that loads the model's tokenizer when it is first called."""
    return functools.partial(Memo(), "tokenizer", lambda: _load_tokenizer(config))


class TokensOnDemand(Sequence[int]):
    """The token ids of a text, computed on first use.

    Few rewards read `completion_ids`, and the rest should need neither a tokenizer nor the Hub.
    """

    def __init__(self, text: str, tokenizer: Callable[[], Any]) -> None:
        self.ids = functools.cache(lambda: tokenizer().encode(text, add_special_tokens=False))

    def __len__(self) -> int:
        return len(self.ids())

    def __getitem__(self, index: Any) -> Any:
        return self.ids()[index]


def _load_tokenizer(config: RunConfig) -> Any:
    from algorithms.models.loading import load_tokenizer
    from launcher.planning.inputs import hub

    model = config.model
    name, revision = (model.tokenizer, "main") if model.tokenizer else (model.path, model.revision)
    source = hub.locate("model.tokenizer", name, revision, "tokenizer_config.json")
    return load_tokenizer(str(source.folder), model)


def _load_reward_models(config: RunConfig, examples: list[Example]) -> dict[str, Any]:
    """Fetch and load the models that the reward's components need, on a GPU if there is one."""
    auxiliary = reward_models(config, config.reward)
    if not any(map(needs_of, config.reward.all_components().values())):
        return {}
    import torch

    from algorithms.models.parent_weights import inherit
    from algorithms.reward_models.loading import load_reward_models
    from algorithms.system.device import has_bfloat16
    from launcher.planning.inputs import hub
    from launcher.planning.inputs.auxiliary_models import inspect_auxiliary
    from launcher.planning.inputs.sources import Finder

    sources = {name: Finder(Memo()).locate(one.key, one.path, one.revision, config) for name, one in auxiliary.items()}
    for name, source in sources.items():
        inspect_auxiliary(name, config, source)
        hub.fetch_weights(source)
        if source.inherited:
            inherit(source.inherited, config.model.trust_auxiliary_code)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return load_reward_models(
        with_values(config, {"model.dtype": config.model.precision(has_bfloat16(device))}),
        {name: source.files() for name, source in sources.items()},
        read_corpora(config),
        examples,
        device,
        lambda: None,
    )
