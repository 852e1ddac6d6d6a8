"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, merged

pytestmark = pytest.mark.processes


def call(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "leaked" not in done.stderr
    return done.stdout


def files_in(folder):
    return {file.relative_to(folder) for file in folder.rglob("*.*") if file.suffix != ".pyc"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_in_a_folder_full_of_names_like_ours(tmp_path, inputs, source, cold_ranks):
    copy, site, work = tmp_path / "copy", tmp_path / "site", tmp_path / "work"
    for name in ("algorithms", "conf", "launcher", "rewards"):
        shutil.copytree(REPOSITORY / name, copy / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, copy)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=copy)
        [requirement] = copy.glob("dist/*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=copy"]):
            call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(copy)

    assert (site / "launcher" / "planning" / "inputs" / "known_models.yaml").exists()
    if source == "git":  # pip has built a wheel of the clone, so it is enough that the clone lacks nothing
        for name in ("algorithms", "launcher", "rewards"):
            assert files_in(site / name) == files_in(REPOSITORY / name)
        return

    (work / "conf").mkdir(parents=True)
    (work / "conf" / "config.yaml").write_text("not: ours")
    (work / "algorithms.py").write_text("raise SystemExit('the wrong algorithms')")
    (work / "rewards.py").write_text(
        "def mine(completions, **_):\n"
        "    import sys\n"
        "    print('running from', sys.modules['algorithms'].__file__)\n"
        "    return [len(completion[0]['content']) for completion in completions]\n"
    )
    words = merged(inputs, ["reward.function=rewards.py:mine", "train.max_steps=1"])
    output = call(site / "bin" / "launch", *words, cwd=work, env=os.environ | {"PYTHONPATH": f"{work}:{site}"})
    assert f"running from {work}/runs/.shared/code/" in output and "is completed" in output
