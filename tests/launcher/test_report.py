"""The report, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from launcher.results.report import curves, page
from tests.image_tasks import write_image_task
from tests.made_up_runs import learning, make_runs, write_completions, write_state
from tests.support import REPOSITORY, launch, require

pytestmark = pytest.mark.processes

MARKUP = "</script><!--<img src=x onerror=document.title=1><b>bold</b> $data %{x} \u2028"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    require(program, "the report is tested in Chromium, which is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def report(browser, tmp_path, monkeypatch):
    """Opens the report of these words. It must raise no error, and ask for nothing but its own file."""
    monkeypatch.chdir(tmp_path)
    tab, problems = browser.new_page(offline=True), []
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
    tab.on("request", lambda request: request.url.endswith("/out.html") or problems.append(request.url))

    def show(*words):
        result = launch("report", *words, "-o", "out.html")
        assert result.code == 0, result.err
        tab.goto((tmp_path / "out.html").as_uri())
        return tab

    yield show
    tab.close()
    assert not problems


def plotted(tab, section, number=0):
    return tab.locator(f"{section} .js-plotly-plot").nth(number).evaluate("plot => plot.data")


def test_a_real_run_shows_its_curves_phases_and_groups(project, report):
    project.launch("hardware=local")
    tab = report(project.run)
    assert plotted(tab, "#curves")[0]["x"] == [0, 3, 6]
    assert {"generate", "reward", "update", "evaluate"} <= {bar["name"] for bar in plotted(tab, "#time-section")}
    expect(tab.locator("#found")).to_have_text("27 of 27 groups.")  # 6 steps and 3 evaluations, of 3 prompts
    tab.select_option("#kind", "training")
    assert tab.locator(".group").first.locator("th").all_inner_texts() == [
        "reward",
        "advantage",
        "share_of_a",
        "completion",
    ]
    expect(tab.locator("#settings-section")).to_be_hidden()


def test_fifty_runs_are_overlaid_ranked_and_set_against_their_settings(report):
    rates = ",".join(f"{10 ** (-6 + step / 8):.3g}" for step in range(25))
    make_runs("runs", f"train.learning_rate={rates}", "seed=1,2", log=learning, gpus=2)
    tab = report("sweep")
    assert len(plotted(tab, "#curves")) == 50
    expect(tab.locator("#ranking tr")).to_have_count(26)
    expect(tab.locator("#totals")).to_contain_text("50 h, 100 GPU hours")
    [dots] = plotted(tab, "#settings")
    assert 5e-5 < max(zip(dots["y"], dots["x"], strict=True))[1] < 2e-4
    tab.click("#plot-best")
    assert len(plotted(tab, "#curves")) == 10
    tab.select_option("#add-metric", "step_time")
    assert plotted(tab, "#curves", -1)[0]["y"] == pytest.approx([36] * 100)


def test_smoothing_is_an_unbiased_moving_average(report, tmp_path):
    tab = report(write_state(tmp_path / "state.json", reward=[1, 4, 1]))
    tab.fill("#smoothing", "0.5")
    assert plotted(tab, "#curves")[-1]["y"] == pytest.approx([1, 4.5 / 1.5, 3.25 / 1.75])
    tab.fill("#smoothing", "0")
    assert [trace["y"] for trace in plotted(tab, "#curves")] == [[1, 4, 1]]


def test_text_stays_text_and_can_be_searched(report):
    name = "<b>x</b> %{y}"
    first, second = make_runs("runs", f"name='{name}'", "dataset.system_prompt='<i>a</i>',b", log=learning)
    write_completions(first, 2, [MARKUP, "four"], prompt=[{"role": "user", "content": MARKUP}])
    write_completions(second, 3, ["five (5)", "four"])
    tab = report()
    tab.fill("#search", "ONERROR=")
    expect(tab.locator("#found")).to_have_text("2 of 5 groups.")
    assert tab.locator(".group td pre").nth(1).text_content() == MARKUP
    assert tab.locator(".group tr").nth(1).locator("td").all_inner_texts()[:4] == ["1.25", "0", "1", "0.25"]
    tab.fill("#search", "e (")
    expect(tab.locator("#found")).to_have_text("3 of 5 groups.")
    expect(tab.locator("img")).to_have_count(0)
    assert tab.locator("#time .ytick").first.text_content().startswith(name)
    assert "<i>a</i>" in tab.locator("#settings .xtick").all_text_contents()


def test_an_episode_is_shown_turn_by_turn(report):
    [run] = make_runs("runs", "seed=1", log=learning)
    calls = [{"type": "function", "function": {"name": "query", "arguments": {"sql": "é"}}}]
    turns = [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": MARKUP}]
    row = {"step": 1, "group": 0, "source": "row 1", "prompt": "Go.", "completion": "x", "messages": turns}
    (run.folder / "completions.jsonl").write_text(json.dumps(row) + "\n")
    tab = report()
    tab.fill("#search", "query(")
    expect(tab.locator("#found")).to_have_text("1 of 1 group.")
    assert tab.locator(".turn .role").all_text_contents() == ["assistant", "tool"]
    assert tab.locator(".turn pre").all_text_contents() == ['query({"sql": "é"})', MARKUP]


def test_long_runs_are_thinned_evenly_and_say_so(report, monkeypatch):
    monkeypatch.setattr(curves, "POINTS", 300)
    monkeypatch.setattr(page, "COMPLETION_BYTES", 8_000)
    [run] = make_runs("runs", "train.learning_rate=1e-4", log=lambda config: learning(config, 2_000))
    write_completions(run, 2_000, ["three", "four", "five"])
    tab = report()
    [shown] = tab.evaluate("report.runs")
    steps, rewards = [group["step"] for group in shown["groups"]], shown["curves"]["reward"]["values"]
    assert (steps[0], steps[-1] > 1_980, 10 < len(steps) < 30) == (1, True, True)
    assert {len(group["answers"]) for group in shown["groups"]} == {3}
    assert 50 < len(rewards) < 300
    assert rewards[-1] == pytest.approx(0.885, abs=0.03)
    expect(tab.locator("#thinned")).to_be_visible()
    expect(tab.locator("#found")).to_contain_text("a sample")


def test_other_trainers_files_make_a_report(report, shared_data):
    tab = report(shared_data / "configs/trainer_state", shared_data.parent / "originals/expert_cache.trainer_state.txt")
    expect(tab.locator("#diagnosis")).to_contain_text("About 37% of completions are cut off")
    expect(tab.locator("#completions-section")).to_be_hidden()


def test_a_prompts_images_stand_beside_its_completions(project, seeing_model, report):
    project.inputs = write_image_task(project.folder, project.inputs, seeing_model("qwen2_5_vl"))
    shutil.copy(REPOSITORY / "tests" / "scripted_reward.py", project.folder)
    project.launch("train.max_steps=1", "train.eval_steps=0", "train.prompts_per_step=9", "algo.num_generations=2")
    groups = report(project.run).locator(".group")
    expect(groups).to_have_count(9)
    widths = groups.evaluate_all("all => all.map(one => [...one.querySelectorAll('img')].map(i => i.naturalWidth))")
    assert sorted(widths) == [[]] * 3 + [[16]] * 3 + [[16, 32]] * 3
