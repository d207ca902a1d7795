"""report.html, as a real browser shows it."""

import json
import re
import shutil
from html import unescape

import pytest
from runs import Run

from trainer.config.schema import Config
from trainer.outputs.charts import line_chart
from trainer.outputs.report import Report, findings
from trainer.records import Episode, Grade, Group, Prompt

HOSTILE = (
    "\n</pre><script>document.title='taken'</script><img src=x onerror=alert(1)> {{ 7*7 }} &amp; é\u2028"
)


def start(folder, done=0):
    (folder / "metrics.jsonl").touch()
    return Report(Config(trainer={"experiment_name": "<b>bold"}), folder, 5000, done)


def groups(*texts):
    episodes = [Episode([], text, "stop", Grade(float(score))) for score, text in enumerate(texts)]
    return [Group(0, Prompt([], [{"role": "user", "content": HOSTILE}], "", None, {}, ""), episodes)]


def test_a_browser_shows_the_models_text_as_text_and_fetches_nothing(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    report = start(tmp_path)
    report.show(2, groups("bad \ud83d", HOSTILE + "x" * 300))
    for step in (1, 2):
        report.log(step, {"critic/score/mean": step / 4, "val-core/<i>/acc/mean@1": 0.5, "timing_s/gen": 1})
    report.write("Finished")
    with playwright.sync_playwright() as driver:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser, requests = driver.chromium.launch(executable_path=chromium, args=flags), []
        page = browser.new_page(viewport={"width": 400, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title().endswith("<b>bold") and len(requests) == 1
        assert page.locator(".response").all_text_contents() == [HOSTILE + "x" * 300, "bad \\ud83d"]
        assert page.locator("script, img, i").count() == 0
        assert page.locator("polyline").first.bounding_box()["width"] > 200
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_resumed_run_keeps_its_earlier_steps(tmp_path, tiny_llama):
    settings = {"data.val_files": tmp_path / "train.jsonl", "trainer.test_freq": 2}
    Run(tmp_path, tiny_llama, settings, rows=8).train()
    run = Run(tmp_path, tiny_llama, settings | {"trainer.total_training_steps": 3}, rows=8).train()
    page = unescape((run.output / "report.html").read_text())
    assert "Finished, at step 3 of 3" in page and re.findall(r"<summary>Step (\d)", page) == ["3", "2", "1"]
    assert f"Best: {max(row['score'] for row in run.rollouts(1)):.4g}" in page
    assert f"mean:\xa0{run.metrics[3]['critic/score/mean']:.4g}" in page and "toy/acc/mean@1" in page
    assert page.split("<polyline")[1].split("/>")[0].count(",") == 3


def test_a_run_whose_groups_tie_says_so(tmp_path, tiny_llama):
    run = Run(tmp_path, tiny_llama, {"custom_reward_function.reward_kwargs.tied": "[0,1,2,4,5,6]"}).train()
    assert "In 75% of groups every response scores the same" in (run.output / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("reward/failure_ratio", [0.2] * 3, "20% of gradings"),
        ("reward/failure_ratio", [1, *[0] * 5], None),
        ("response_length/clip_ratio", [0, *[0.9] * 5], "90% of responses are cut off"),
        ("actor/entropy", [1] * 5 + [0.1] * 5, "from 1 to 0.1"),
        ("actor/entropy", [0.1] * 10, None),
        ("training/step_skipped", [0, 1], "disagreed"),
        ("actor/skipped_updates", [0, 2], "not finite"),
        ("critic/skipped_updates", [1] + [0] * 5, None),
    ],
)
def test_warning_signs(name, values, words):
    signs = [sign for sign, _ in findings({name: dict(enumerate(values))}, Config())]
    assert [words in sign for sign in signs] == [True] * bool(words)


def test_a_long_run_keeps_a_small_page(tmp_path):
    report = start(tmp_path)
    for step in range(1, 5001):
        report.show(step, groups("a" * 100_000, "b"))
        report.log(step, {"critic/score/mean": step % 7, "actor/entropy": float("nan")})
    report.write("Finished")
    steps = [sample["step"] for sample in json.loads((tmp_path / ".report.json").read_text())]
    assert (tmp_path / "report.html").stat().st_size < 200_000
    assert (steps[0], steps[-1]) == (1, 5000) and 12 <= len(steps) <= 25


@pytest.mark.parametrize("values", [[0], [5, 5], [-3, 1e-9], [1e12, 1e12 + 1], [0.013, 0.021]])
def test_every_point_lies_inside_its_chart(values):
    chart = line_chart({"": dict(enumerate(values))})
    assert (
        all(0 <= x <= 100 and 0 <= y <= 100 for x, y in chart.lines[0].points) and 2 <= len(chart.ticks) <= 6
    )
