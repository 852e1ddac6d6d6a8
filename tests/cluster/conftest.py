"""A real two-node SLURM cluster, private to this test session."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import eventually, require

SANDBOX = Path(__file__).with_name("slurm-sandbox")


@pytest.fixture(scope="session")
def sandbox():
    require(os.geteuid() == 0, "the SLURM sandbox needs root, to create namespaces")
    require(
        shutil.which("slurmctld") or os.environ.get("CI"), f"SLURM is not installed; `{SANDBOX} up DIR` installs it"
    )
    require(
        subprocess.run(["unshare", "--net", "--uts", "--mount", "true"]).returncode == 0, "cannot create namespaces"
    )
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # short: it holds Unix sockets
        subprocess.run([SANDBOX, "up", folder], check=True, env=os.environ | {"MAX_ARRAY_SIZE": "4"})
        yield Path(folder)
        subprocess.run([SANDBOX, "down", folder], check=True)


@pytest.fixture
def slurm(sandbox, monkeypatch):
    """Call a SLURM command. From here on `launch` finds the sandbox too."""
    monkeypatch.setenv("SLURM_CONF", str(sandbox / "etc" / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{sandbox / 'bin'}:{os.environ['PATH']}")

    def call(command, *arguments):
        return subprocess.check_output([sandbox / "bin" / command, *arguments], text=True).strip()

    yield call
    call("scancel", "--user=root")
    eventually(lambda: not call("squeue", "--noheader"))


@pytest.fixture
def replace_command(tmp_path, monkeypatch, slurm):
    """Put a shell script in front of one SLURM command. Returns its file, whose removal undoes that."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def replace(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return replace
