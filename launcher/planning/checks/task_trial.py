"""Read a point's data, and try its environment and its rewards on it. Sweep points that agree share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from algorithms.data.cache import Prepared
from algorithms.data.overlap import Ancestor
from algorithms.data.prepare import prepare, what_decides_the_data
from algorithms.data.stored import Stored
from algorithms.turn_rewards import COMPONENT
from launcher.config.schema import RunConfig
from launcher.planning.checks.environment import EnvCheck, EnvTrial, combined
from launcher.planning.checks.evaluation import check_evaluation, check_sets
from launcher.planning.checks.reward import RewardCheck, check_reward
from launcher.planning.defaults.automatic import with_choice
from launcher.planning.defaults.env_reward import scoring_only
from launcher.planning.inputs.ancestry import with_the_runs_corpus
from launcher.planning.inputs.hub import ModelSource
from launcher.planning.memo import Memo
from launcher.planning.plan import Notes
from launcher.runs import snapshot
from launcher.terminal import warn
from rewards.advice import swallowed_arguments
from rewards.completion_form import agreed_form, usual_form
from rewards.config import RewardConfig
from rewards.errors import InputError, MissingInput
from rewards.rubric import EMPTY, Answer, is_built_in


@dataclass
class TaskTrial:
    """Prepares one run's data and tries its environment and rewards before launch, adding what it finds to `notes`."""

    memo: Memo
    tokenizer_source: ModelSource | None
    tokenizer: Any
    user_code: Sequence[snapshot.Snapshot]
    notes: Notes
    ancestors: Sequence[Ancestor] = ()  # the runs that the model comes from
    stored: Prepared | None = None  # another run's examples, which are taken in place of the dataset's files

    def env(self, config: RunConfig) -> EnvCheck | None:
        """Load the config's environment, ready to play a scripted episode. None without an environment or tokenizer."""
        if not (config.env and self.tokenizer):
            return None
        key = config.env, config.model, config.rollout, config.reward, config.algo, self._data_key(config)
        return self.memo(key, lambda: EnvCheck.of(config, self.tokenizer))

    def envs(self, config: RunConfig) -> dict[str, EnvCheck]:
        """Load all of the run's environments, by the name of the mixture's part or held-out set, or by ""."""
        recipes = config.parts | {
            f"eval.sets.{name}": one for name, one in config.eval_sets.items() if one.env != config.env
        }
        checks = {name: self.env(recipe) for name, recipe in recipes.items()}
        return {name: check for name, check in checks.items() if check}

    def read(self, config: RunConfig) -> Prepared | None:
        """Load and prepare the config's dataset.

        If this machine lacks it, returns None and adds a message to `notes` that blocks the launch.
        """
        if self.stored:
            return self.stored
        source = self.tokenizer_source
        tools = {repr(check.config.env): check.tool_prompt for check in self.envs(config).values()}
        if check := self.env(config):
            tools[repr(config.env)] = check.tool_prompt

        def read() -> Prepared:
            code = [snapshot.product_code().name, *(copy.name for copy in self.user_code)]
            context = [code, source and source.fingerprint(), snapshot.library_versions()]
            data = prepare(config, self.tokenizer, context, _Counter(), tools, self.ancestors)
            return with_the_runs_corpus(data, config, self.ancestors)

        try:
            return self.memo(self._data_key(config), read)
        except MissingInput as error:
            self.notes.blockers.append(str(error))
            self.notes.deferred.append("Steps, prompt lengths and the check of the reward need the data.")
            return None

    def try_rewards(self, config: RunConfig, data: Prepared) -> tuple[RunConfig, RewardCheck | None, EnvTrial | None]:
        """Try the environments, rewards and eval settings on the data before launch, and raise InputError if they fail.

        Returns the config with what the trial has settled, such as `env.tool_calls`, and what it found of the reward
        and of the environments. Both are None if the run has an environment and the tokenizer is not available.
        """
        notes = self.notes
        reward = config.eval.scoring(config.reward) if data.splits.held_out else config.reward
        self._check_that_there_is_a_reward(config, reward, data)
        if config.envs and not self.tokenizer:
            notes.deferred.append("Playing an episode, and trying the reward on it, needs the tokenizer.")
            return config, None, None
        forms: dict[str, str] = {}

        def try_reward(recipe: RunConfig, reward: RewardConfig, rows: Stored) -> RewardCheck:
            env = self.env(recipe)

            def play() -> RewardCheck:
                if not env:
                    return check_reward(reward, rows, self.tokenizer)
                # Only a trial tells how long an agent's prompts are, so it gets the largest row.
                row = rows.largest() if recipe.env.is_agent else rows[0]
                with env.playing(row) as episode:
                    _refuse_an_agent_without_a_reward(recipe, reward, episode)
                    return check_reward(reward, [row], self.tokenizer, episode)

            found = self.memo((data.splits.file, reward, rows[0].source, env and id(env)), play)
            if found.form:
                forms[" + ".join(reward.all_components())] = found.form
            return found

        own = data.splits.train + data.splits.held_out
        if config.dataset.mixture and any(part.env for part in config.parts.values()):
            checked = _try_each_part(config, reward, data, try_reward)
        else:
            checked = try_reward(config, reward, own) if own else RewardCheck("none")
        checked = replace(checked, of_sets=check_sets(config, data.splits.sets, try_reward, notes))
        envs = self.envs(config)
        trial = combined({name: env.trial for name, env in envs.items()})
        notes.warnings += trial.warnings if trial else []
        self.memo(
            (data.splits.file, reward, config.eval), lambda: check_evaluation(config, data.splits.held_out, checked)
        )
        if checked.warning:
            notes.warnings.append(checked.warning)
        if checked.deferred:
            notes.deferred.append(checked.deferred)
        config = _with_choices_for_the_template(config, [*envs.values()])
        return _with_form(config, agreed_form(forms), data), checked, trial

    def _check_that_there_is_a_reward(self, config: RunConfig, reward: RewardConfig, data: Prepared) -> None:
        if config.learns_from_rewards and not any(part.weight for part in config.reward.all_components().values()):
            raise InputError(EMPTY)
        if not (reward.all_components() or config.trains or config.eval.metrics or config.eval.sets):
            raise InputError("There is nothing to measure. Choose a reward=, or set eval.metrics=[perplexity].")
        if data.splits.held_out and not (reward.all_components() or config.eval.metrics):
            self.notes.warnings.append(
                "Rows are held out, but no reward or metric measures them. Set train.eval_steps=0."
            )
        self.notes.warnings += self.memo(("arguments", reward), lambda: [*swallowed_arguments(reward)])

    def _data_key(self, config: RunConfig) -> object:
        return what_decides_the_data(config), self.tokenizer_source, self.ancestors


def _try_each_part(
    config: RunConfig,
    reward: RewardConfig,
    data: Prepared,
    try_reward: Callable[[RunConfig, RewardConfig, Stored], RewardCheck],
) -> RewardCheck:
    """Try each part of a mixture in its own environment, with the rewards that score it."""
    found = {}
    for name, rows in (data.splits.train_parts or data.splits.held_out.by_part()).items():
        recipe = config.parts[name]
        own = scoring_only(name, recipe, reward)
        if config.learns_from_rewards and not any(component.weight for component in own.components.values()):
            raise InputError(f"No reward scores {rows[0].source}. Set +dataset.mixture.{name}.rewards=[NAME].")
        found[name] = try_reward(recipe, own, rows)
    return RewardCheck(
        "; ".join(f"in {name}, {check.summary}" for name, check in found.items()),
        warning=next((check.warning for check in found.values() if check.warning), None),
        deferred=next((check.deferred for check in found.values() if check.deferred), None),
        logged=frozenset().union(*(check.logged for check in found.values())),
    )


def _refuse_an_agent_without_a_reward(recipe: RunConfig, reward: RewardConfig, episode: Answer) -> None:
    gives_none = recipe.env.is_agent and episode.played and episode.played.reward is None
    others = [name for name, component in reward.all_components().items() if name != COMPONENT and component.weight]
    if gives_none and not others and recipe.learns_from_rewards:
        raise InputError(
            "The agent gave no reward in a scripted episode, and the run has no other. Have it return a number, or a "
            "command print one as its last line. To judge its transcript instead, set reward.function=file.py:name, or "
            "the `rewards` of its part or held-out set."
        )


def _with_choices_for_the_template(config: RunConfig, envs: Sequence[EnvCheck]) -> RunConfig:
    """Return the config with `auto` resolved in `env.tool_calls` and `env.history`."""
    tool_calls = next((env.tool_calls for env in envs if env.tool_calls), None)
    config = with_choice(config, "env.tool_calls", tool_calls, "by what the chat template can do")
    if any(env.chosen.rewrites for env in envs):
        return with_choice(config, "env.history", "template", "the model reads earlier turns as it will in use")
    return with_choice(config, "env.history", "append" if envs else None, "the chat template rewrites no turn")


def _with_form(config: RunConfig, needed: str | None, data: Prepared) -> RunConfig:
    """Return the config with `reward.completions` set: whether the user's reward functions get text or messages.

    `needed` is the form that trying the functions showed them to need. If it is None, the prompts' form is used.
    Without such functions, the config is unchanged.
    """
    if needed:
        return with_choice(config, "reward.completions", needed, "the form that the reward is written for")
    if all(map(is_built_in, config.all_rewards.all_components().values())):
        return config
    return with_choice(config, "reward.completions", usual_form(data.splits.everything[0].prompt), "as the prompts are")


class _Counter:
    """Reports every 100,000 rows read, to show progress while a large dataset is first prepared."""

    shown = 0

    def __call__(self, rows: int) -> None:
        if rows >= self.shown + 100_000:
            self.shown = rows
            warn(f"{rows:,} rows are read.")
