"""`launch bundle`, and `launch --from FILE`."""

import io
import json
import shutil
import tarfile

import pytest

from tests.image_tasks import write_image_task
from tests.support import launch, merged, outcome_of, write_task

pytestmark = pytest.mark.processes


@pytest.fixture
def own(project, tiny_model):
    """The project, with a model, data and a reward that lie in its own folder, the reward in two files."""
    home = project.folder / "alice"
    project.inputs = write_task(shutil.copytree(tiny_model, home / "model").parent, home / "model")
    (home / "main.py").write_text("from scripted_reward import share_of_a\n")
    project.inputs = merged(project.inputs, [f"reward.function={home}/main.py:share_of_a", "train.max_steps=3"])
    return project


def members_of(file):
    with tarfile.open(file) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def repeat_elsewhere(project, tmp_path_factory, monkeypatch, *words):
    """Bundle the project's run, delete all else, and repeat it in an empty folder with another home."""
    file = tmp_path_factory.mktemp("colleague") / "run.tar.gz"
    packed = launch("bundle", project.run, "-o", file, *words)
    assert packed.code == 0, packed.err
    assert not any(str(project.folder).encode() in content for content in members_of(file).values())
    monkeypatch.chdir(file.parent)
    shutil.rmtree(project.folder)
    for name in ("HOME", "RL_LAUNCH_CACHE"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("home")))
    result = launch("--from", file.name)
    assert result.code == 0, result.out + result.err
    assert "holds code" in result.err
    project.folder = file.parent
    return members_of(file)


def test_a_repeat_with_the_originals_gone_gives_the_same_run_which_can_be_used(own, tmp_path_factory, monkeypatch):
    own.launch("model.lora.r=4", "hardware.account=secret-lab", "wandb.entity=secret-lab")
    expected = outcome_of(own.run)
    members = repeat_elsewhere(own, tmp_path_factory, monkeypatch, "--weights")
    assert outcome_of(own.run) == expected
    assert not any(b"secret-lab" in content for content in members.values())
    assert any(name.endswith("final/adapter_model.safetensors") for name in members)
    run = own.run.name
    assert launch("eval", run, "--json").json["metrics"]["reward"] == expected["metrics"][-1]["eval_reward"]
    assert launch("plan", "--from", run, "seed=1", "--json").json[0]["blockers"] == []


def test_databases_travel_with_it(own, tmp_path_factory, monkeypatch):
    own.inputs = [word for word in own.inputs if not word.startswith(("dataset", "reward"))]
    own.launch("dataset=sql_demo", "dataset.eval_size=4", "dataset.prompt_template={question}", "train.max_steps=1")
    expected = outcome_of(own.run)
    members = repeat_elsewhere(own, tmp_path_factory, monkeypatch)
    assert outcome_of(own.run) == expected
    assert any(name.startswith("databases/") for name in members)
    assert not any("final/" in name for name in members)


def test_images_travel_with_it(own, seeing_model, tmp_path_factory, monkeypatch):
    own.inputs = write_image_task(own.folder / "alice", own.inputs, seeing_model("idefics3"))
    own.launch("train.max_steps=1")
    expected = outcome_of(own.run)
    repeat_elsewhere(own, tmp_path_factory, monkeypatch)
    assert outcome_of(own.run) == expected


def test_what_is_private_or_large_stays_behind_and_is_asked_for(own, monkeypatch, reward_file):
    code = own.folder / "alice" / "main.py"
    code.write_text(f"{code.read_text()}# see {own.folder}/notes, and ask for pw-0123456789abcdef\n")
    table = "+reward.components.length.args.table=/scratch/alice/gold.csv"
    second = f"+reward.components.length._target_={reward_file('return [0] * len(completions)').partition('=')[2]}"
    own.launch("train.max_steps=1", "name=mine", second, table)
    assert "private path" in launch("bundle", "mine", "-o", "run.tar.gz").err
    monkeypatch.setattr("launcher.bundles.contents.LOCAL_MODEL_BYTES", 0)
    assert launch("bundle", "mine", "-o", "run.tar.gz", "--force").code == 0
    assert "model.path=PATH" in launch("--from", "run.tar.gz").err
    repeat = ["plan", "--from", "run.tar.gz", "model.path=alice/model"]
    assert "args.table=PATH" in launch(*repeat).err
    repeat.append(table.replace("alice", "bob"))
    assert "as dataset.path=FILE" in launch(*repeat, "dataset.limit=3").err
    [plan] = launch(*repeat, "--json", "hardware.processes=2").json
    assert not plan["blockers"]
    assert any("had hardware.processes=1" in warning for warning in plan["warnings"])
    assert "is no bundle" in launch("bundle", "mine", "-o", code, "--force").err
    monkeypatch.setenv("MY_TOKEN", "pw-0123456789abcdef")
    assert "tokens or keys" in launch("bundle", "mine", "-o", "other.tar.gz", "--force").err
    assert not (own.folder / "other.tar.gz").exists()


@pytest.mark.parametrize("kind", ["above", "absolute", "link", "hard link", "cut short", "no run", "text"])
def test_a_bad_file_is_refused_and_unpacks_nothing_outside(project, kind):
    outside = project.folder / "outside"
    second = tarfile.TarInfo({"above": "../../../../outside", "absolute": str(outside)}.get(kind, "inside"))
    second.type = {"link": tarfile.SYMTYPE, "hard link": tarfile.LNKTYPE}.get(kind, tarfile.REGTYPE)
    second.linkname = str(outside) if "link" in kind else ""
    first = tarfile.TarInfo("bundle.json")
    first.size = len(manifest := json.dumps({"run": ".."}).encode())
    file = project.folder / "bad.tar.gz"
    with tarfile.open(file, "w:gz") as archive:
        archive.addfile(first, io.BytesIO(manifest))
        archive.addfile(second, io.BytesIO())
    file.write_bytes({"cut short": file.read_bytes()[:-6], "text": b"hello"}.get(kind, file.read_bytes()))
    result = launch("--from", file)
    assert result.code == 2
    assert "bad.tar.gz is " in result.err
    assert not outside.exists()
