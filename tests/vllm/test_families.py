"""Models that see, hybrids and mixtures of experts on the real vLLM, tiny and random, in its CPU build."""

import json
import shutil

import pytest
from PIL import Image

from tests.image_tasks import write_image_task
from tests.support import REPOSITORY, column, merged
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.tiny_families import HYBRIDS, SHARED_EXPERT, save_seeing_model, tiny_hybrid
from tests.vllm.test_real_vllm import GAP, LORA, SERVER, TURNS, TWICE, VLLM, assert_follows_the_policy

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("cold_ranks")]

WIDE = {"hidden_size": 256, "initializer_range": 0.05}  # vLLM's attention takes no heads under 64
BFLOAT16 = ["model.dtype=bfloat16"]  # in which alone its CPU build runs recurrent layers
TRAINED = ["model.vision=trained"]
SLIDES = [f"env._target_={REPOSITORY}/tests/envs/own_image_envs.py:Slides", "env.max_turn_tokens=4", "dataset=seeds"]
SLIDES += ["dataset.path=null", "reward.function=null", "rollout.max_completion_length=200"]


def assert_follows(run, settings):
    if BFLOAT16[0] in settings:
        assert max(column(run, GAP.replace("max", "mean"))) < 0.02 < max(column(run, "kl"))
    else:
        assert_follows_the_policy(run)


def with_images(project, family):
    model = save_seeing_model(project.folder / "model", family, head_dim=64, initializer_range=0.05)
    # vLLM resizes with torchvision, whose smooth filters round otherwise than PIL's. Their nearest pixels agree.
    file = model / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"resample": Image.Resampling.NEAREST}))
    shutil.copy(REPOSITORY / "tests" / "scripted_reward.py", project.folder)
    project.inputs = write_image_task(project.folder, project.inputs, model)


def cases(*found):
    return pytest.mark.parametrize(("family", "settings"), found, ids=[family for family, _ in found])


@cases(
    ("idefics3", [*SERVER, *TRAINED]),
    ("smolvlm", LORA),
    ("qwen2_5_vl", TRAINED),
    ("qwen3_vl", [*SERVER, *LORA, *SLIDES]),
    ("qwen3_5", BFLOAT16),
)
def test_it_sees_images_as_the_policy_does(project, family, settings):
    with_images(project, family)
    project.launch(*merged([*VLLM, *TWICE], settings))
    assert_follows(project.run, settings)


def test_an_asynchronous_server_keeps_its_images_while_it_takes_new_weights(project):
    with_images(project, "qwen2_5_vl")
    project.launch(*VLLM, *TWICE, "rollout.max_staleness=2")
    assert column(project.run, GAP)[0] < 1e-3
    assert "started again" not in (project.run / "logs" / "rank-0.log").read_text()


@cases(("qwen3_5", [*BFLOAT16, *SERVER, *LORA]), ("qwen3_5_moe", BFLOAT16))
def test_it_takes_the_weights_of_a_language_model_that_is_trained_without_its_tower(project, family, settings):
    with_images(project, family)
    project.launch(*VLLM, *TWICE, *settings, "+dataset.columns.images=")
    assert_follows(project.run, settings)


@cases(
    ("qwen3_5_text", BFLOAT16),
    ("qwen3_next", [*BFLOAT16, *LORA]),
    ("qwen3_moe", [*LORA, *TURNS]),
    ("granitemoe", [*SERVER, *LORA]),
    ("olmoe", ["hardware.processes=2", "hardware.zero_stage=3"]),
    ("mixtral", []),
    ("qwen2_moe", []),
)
def test_it_samples_from_each_steps_weights(project, family, settings):
    folder = project.folder / "model"
    if family in HYBRIDS:
        tiny_hybrid(family, 64, **WIDE).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    else:
        shared = SHARED_EXPERT if family == "qwen2_moe" else {}
        save_tiny_model(folder, family, **WIDE, **shared, moe_intermediate_size=32)
    project.launch(*merged([*VLLM, *TWICE, f"model.path={folder}"], settings))
    assert_follows(project.run, settings)
