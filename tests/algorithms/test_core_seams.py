"""What the core lets a new feature do without an edit to it. Nothing here is planned, and nothing is patched."""

import contextlib
from dataclasses import dataclass, replace

import pytest
import torch

from algorithms.config.algo import GRPOConfig, PPOConfig
from algorithms.config.dataset import DatasetConfig, Part
from algorithms.config.job import Job, ModelFiles, Recipe, Sizes
from algorithms.config.model import LoraConfig, ModelConfig
from algorithms.config.rollout import RolloutConfig
from algorithms.config.train import TrainConfig
from algorithms.data.examples import Example
from algorithms.data.stored import EXAMPLES, Writer
from algorithms.engines.sampler import Sampler
from algorithms.envs.environment import Environment, EnvSession, StepResult
from algorithms.episode import TrainingRow, Turn, to_rows
from algorithms.grpo import GRPO
from algorithms.loop import train_step
from algorithms.model_input import ModelInput
from algorithms.ppo import PPO
from algorithms.rollout.task import Mixture
from algorithms.run_state import RunState
from algorithms.runtime.loading import load_runtime
from algorithms.runtime.parts import Parts
from algorithms.runtime.tasks import create_tasks
from algorithms.runtime.trained_models import create_trained_models
from algorithms.system.control import Control
from algorithms.system.distributed import DistributedContext
from rewards.config import RewardConfig
from rewards.rubric import Rubric
from tests.envs.scripts import OWN, build
from tests.tiny import tiny_network

ROLLOUT = RolloutConfig(40)
SUMMARY = ModelInput.of((9, 9, 8))


def by_length(completion_ids, **_):
    return [len(ids) + ids[0] / 10 for ids in completion_ids]


def by_first_token(completion_ids, **_):
    return [-1 - ids[0] for ids in completion_ids]


def two_steps(model, folder, algorithm, tasks_of, shared_prefix=True):
    """Train on four prompts in two tasks of two, as `tasks_of` changes those. Returns the last step's results."""
    recipe = Recipe(
        model=ModelConfig(str(model), dtype="float32", lora=LoraConfig(r=0), shared_prefix=shared_prefix),
        dataset=DatasetConfig(mixture={part: Part(part) for part in "ab"}),
        algo=algorithm.config,
        reward=RewardConfig(function=f"{__name__}.by_length"),
        rollout=ROLLOUT,
        train=TrainConfig(prompts_per_step=4, learning_rate=0.01),
    )
    writer = Writer(folder)
    for number, part in enumerate("aabb"):
        prompt = [{"role": "user", "content": "abcd"[number]}]
        writer.add("train", Example(f"{part} {number}", prompt, {}, [2 + number, 15]), part)
    writer.finish({})
    job = Job(recipe, Sizes(2, 60, 5), ModelFiles(str(model), str(model), None), folder / EXAMPLES, folder)

    def make_tasks(*arguments):
        usual = create_tasks(*arguments)
        return usual._replace(training=Mixture(tasks_of(*usual.training.tasks)))

    with load_runtime(job, DistributedContext(), Control(), Parts(), make_tasks) as runtime:
        models = create_trained_models(algorithm, runtime)
        state = RunState(last_step=2)
        state.count_step(train_step(algorithm, models, runtime, state, 0.01).batch.stream)
        sampled_from = tiny_network()
        sampled_from.load_state_dict(runtime.actor.policy.model.state_dict())
        return train_step(algorithm, models, runtime, state, 0.01), sampled_from


@dataclass
class ForgetfulSession(EnvSession):
    """After the first turn the model reads only a summary. The third turn extends the second."""

    turns: int = 0

    async def step(self, model_input, generation, room):
        self.turns += 1
        next_input = SUMMARY if self.turns == 1 else model_input.followed_by([*generation.tokens, 7, 7])
        return StepResult(done=self.turns == 3, next_input=next_input)


class Forgetful(Environment):
    is_multi_turn = True
    answers_cut_off_turns = True
    max_turn_tokens = 4

    @contextlib.contextmanager
    def sessions(self, starts, on_progress):
        yield [ForgetfulSession(start.example) for start in starts]


@pytest.mark.parametrize("shared_prefix", [True, False])
@pytest.mark.parametrize("kind", [GRPO, PPO])
def test_an_episode_whose_second_turn_does_not_extend_its_first_is_trained_on(
    tiny_model, tmp_path, kind, shared_prefix
):
    seen = []

    class Watched(kind):
        def credit(self, rollout):
            seen.append(rollout)
            return super().credit(rollout)

    def forgetful(*tasks):
        return [replace(task, env=Forgetful(task.env.text)) for task in tasks]

    config = (GRPOConfig if kind is GRPO else PPOConfig)(num_generations=3)
    finished, network = two_steps(tiny_model, tmp_path, Watched(config), forgetful, shared_prefix)
    rollout = seen[-1]
    assert len(finished.advantages) == len(rollout.mask) == 4 * 3  # one for each episode, and not for each row
    assert finished.metrics["grad_norm"] > 0
    for index, one in enumerate(rollout.samples):
        first, second = one.pair.rows
        assert (first.prompt, second.prompt) == (one.example.model_input, SUMMARY)
        assert (one.turns, one.truncated, one.sampled.count(False)) == (3, False, 2)
        logits = torch.cat([logits_of(network, row) for row in (first, second)])
        expected = logits.log_softmax(-1)[range(len(one.tokens)), one.tokens]
        torch.testing.assert_close(rollout.logprobs[index, : len(expected)].float(), expected, atol=1e-5, rtol=0)
        sampler = Sampler(ROLLOUT, [(42, 1, *divmod(index, 3))], torch.device("cpu"))
        own = [at for at, is_own in enumerate(one.sampled) if is_own]
        assert [sampler.choose(logits[at, None], [0], at).item() for at in own] == one.own_tokens


@torch.no_grad()
def logits_of(network, row):
    return network(torch.tensor([[*row.prompt.tokens, *row.completion]])).logits[0, len(row.prompt) - 1 : -1]


def test_two_tasks_with_different_environments_rewards_and_lengths_share_a_run(tiny_model, tmp_path):
    def differently(plain, other):
        env = build(plain.env.text.tokenizer, _target_=f"{OWN}:Letters", max_turns=3, max_turn_tokens=3)
        rubric = Rubric(RewardConfig(function=f"{__name__}.by_first_token"))
        return [replace(plain, rollout=RolloutConfig(5)), replace(other, env=env, rubric=rubric)]

    finished, _ = two_steps(tiny_model, tmp_path, GRPO(GRPOConfig(num_generations=3)), differently)
    plain, played = ([one for one in finished.batch.sampled if one.example.source[0] == part] for part in "ab")
    assert len(plain) == len(played) == 6
    assert {(one.turns, len(one.tokens) <= 5, one.score.reward > 0) for one in plain} == {(1, True, True)}
    assert max(one.turns for one in played) == 3
    assert [one.score.reward for one in played] == [-1 - one.tokens[0] for one in played]
    assert finished.metrics["grad_norm"] > 0


def test_turns_join_a_row_only_while_each_input_extends_the_last():
    turns = [
        Turn(ModelInput.of((1, 2)), [3], [-0.1]),
        Turn(ModelInput.of((1, 2, 3, 4)), [5, 6], [-0.2, -0.3]),
        Turn(ModelInput.of((1, 2, 3, 4, 5, 7)), [8], [-0.4]),
    ]
    assert to_rows(turns) == [
        TrainingRow(ModelInput.of((1, 2)), [3, 4, 5, 6], [True, False, True, True], [-0.1, 0.0, -0.2, -0.3]),
        TrainingRow(ModelInput.of((1, 2, 3, 4, 5, 7)), [8], [True], [-0.4]),
    ]
