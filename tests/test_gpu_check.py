"""`make gpu-check` at its toy size, and that it notices faults and outlives them."""

import os
import re
import subprocess
import sys

import pytest
import torch

from algorithms.engines.builtin.plain_step import PlainLayout
from algorithms.models import attention
from algorithms.system import slow_paths
from benchmarks.gpu_check import kernels, launching, runner, wheels, worker
from benchmarks.gpu_check.catalogue import ARCHITECTURES, CHECKS
from benchmarks.gpu_check.setting import Setting
from tests.support import REPOSITORY

QWEN = ARCHITECTURES["Qwen2.5-7B"]


@pytest.mark.processes
def test_each_kind_of_check_passes_at_a_toy_size(tmp_path):
    one_of_each = {check[:2]: name for name, check in reversed(CHECKS.items())}.values()
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--report", tmp_path / "report.md", *one_of_each]
    done = subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    report = (tmp_path / "report.md").read_text()
    verdicts = dict(re.findall(r"^\| (.+?) \| (ok|skipped) \|", report, re.MULTILINE))
    assert done.returncode == 0 and verdicts.keys() >= {*one_of_each} and "proves nothing" in report, report
    skipped = [name for name in verdicts if verdicts[name] == "skipped"]
    assert skipped == [
        "kernel: decoding",
        "kernel: variable-length attention",
        "decoding: CUDA graphs",
        "kernel: recurrent layers",
        "kernel: attention over a long group",
        "training: an update's waits",
    ]


def test_attention_that_ignores_the_prompt_fails_its_checks(tmp_path, monkeypatch):
    setting = Setting(tmp_path, 0, False)
    monkeypatch.setattr(attention.bias, "causal_lower_right", lambda q, k: torch.ones(q, k, dtype=torch.bool).tril())
    monkeypatch.setattr(attention, "prefers_stacked_queries", lambda *_: False)
    with pytest.raises(AssertionError, match="relative error"):
        kernels.training_pass(setting, QWEN)
    monkeypatch.undo()
    monkeypatch.setattr(PlainLayout, "_by_slot", lambda *args, ours=PlainLayout._by_slot: 0 * ours(*args))
    with pytest.raises(AssertionError, match="gap to the likeliest"):
        kernels.decoding(setting, QWEN)


def test_a_crash_and_a_hang_cost_only_their_own_checks(tmp_path, monkeypatch):
    (tmp_path / "unruly.py").write_text(
        "import os, sys, time\n"
        "from multiprocessing.connection import Connection\n"
        "line = Connection(int(sys.argv[1])); line.recv()\n"
        "while name := line.recv():\n"
        "    if 'head' in name: print('illegal memory access', flush=True); os._exit(1)\n"
        "    if 'experts' in name: time.sleep(60)\n"
        "    line.send(('ok', 'fine'))\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "WORKER", "unruly")
    monkeypatch.setattr(runner, "CHECK_SECONDS", 3)
    monkeypatch.setattr(runner, "MOST_WORKERS", 1)
    found, names = [], runner.Runner.checks(["kernel"])
    runner.Runner(Setting(tmp_path, 0, False), 60).run(names, found.append)
    assert [result.verdict for result in found] == ["ok", "CRASHED", "ok", "CRASHED", "ok", "ok"]
    assert "illegal memory access" in found[1].output and "not done after 3 s" in found[3].detail
    runner.Runner(Setting(tmp_path, 0, False), 0).run(names, found.append)
    assert {result.verdict for result in found[6:]} == {"NOT RUN"}


def test_a_fallback_is_reported_beside_the_checks_figures(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    with slow_paths.recorded_in(tmp_path / "run"):
        slow_paths.fall_back("varlen_attn", "it raised", "It is slower.")
    (tmp_path / "run" / "trainer_state.json").write_text('{"log_history": [{"step_time": 3}]}')
    monkeypatch.setattr(kernels, "fused_head", lambda _: f"{launching.log_of(tmp_path)[0]['step_time']} s")
    verdict, measured = worker.run("kernel: fused output head", Setting(tmp_path, 0, False))
    assert verdict == "FELL BACK"
    assert measured == "3 s. Its run fell back: Running without varlen_attn, because it raised. It is slower."


def test_the_carried_wheels_leave_out_plotting():
    assert {"matplotlib", "fonttools", "plotly"}.isdisjoint(wheels.needed("rl-launch", set()))
