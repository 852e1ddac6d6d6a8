"""Tab, in real shells."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.made_up_runs import learning, make_runs
from tests.support import launch

# bash itself would split the line at the = too, and pass the last piece.
PRESS_TAB = """
eval "$(launch completion bash)"
export COMP_LINE="$1" COMP_POINT=${#1} COMP_TYPE=9
_python_argcomplete launch 2>/dev/null
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("launch rep", ["report"]),
        ("launch -m train.learning", ["train.learning_rate="]),
        ("launch plan model=smol", ["smol135m", "smol360m", "smolvlm256m"]),
        ("launch search.sampler=q", ["qmc"]),
        ("launch --config-dir mine experiment=ow", ["own"]),
        ("launch dataset.path=mine/e", ["mine/experiment/"]),
        ("launch status swe", ["sweep", "sweep-0"]),
        ("launch compare --c", ["--csv"]),
    ],
)
def test_bash_completes_commands_settings_options_and_runs(tmp_path, line, offered):
    make_runs(tmp_path / "runs", log=learning)
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/own.yaml").write_text("# @package _global_\n")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    found = subprocess.check_output(
        [shutil.which("bash"), "-c", PRESS_TAB, "-", line], cwd=tmp_path, env=environment, text=True
    )
    assert sorted(found.split()) == offered


def test_an_unknown_shell_is_refused():
    assert "Name one of bash, zsh, fish" in launch("completion", "tcsh").err
