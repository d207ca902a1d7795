"""Runs the manual's commands and examples, with a tiny model in the place of each real one."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack
from importlib.metadata import metadata
from pathlib import Path

import pytest
from runs import ROOT, M, R
from servers import KEY, serving
from tiny import make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

from rollout import bench
from trainer.main import main

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = [
    "data.train_batch_size=4",
    "data.val_max_samples=4",
    "data.max_response_length=8",
    "trainer.total_training_steps=1",
    f"{R}.dtype=float32",
    "trainer.device=cpu",
]


class Reader:
    """Follows one page from top to bottom."""

    def __init__(self, stack, model, monkeypatch):
        self.stack, self.model, self.monkeypatch, self.port = stack, str(model), monkeypatch, 8000

    def local(self, text):
        text = re.sub(r"\bMODEL\b|\b(HuggingFaceTB|Qwen)/[\w.-]+", self.model, text)
        return text.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")

    def follow(self, language, code):
        if (language == "python" and code.startswith("#")) or language == "yaml":
            file = Path(re.match(r"# ([\w/]+\.\w+)", code)[1])
            file.parent.mkdir(exist_ok=True)
            file.write_text(code)
        elif language == "python":
            exec(self.local(code), {})
        elif language == "bash":
            for line in code.replace("\\\n", " ").splitlines():
                if words := shlex.split(self.local(re.sub(r"\$\(openssl .*\)", KEY, line)), comments=True):
                    self.call(*words)

    def call(self, *words):
        match words:
            case ("export", setting):
                self.monkeypatch.setenv(*setting.split("="))
            case (setting, *command) if setting.startswith("CUDA_VISIBLE_DEVICES="):
                self.call(*command)
            case ("hotbunk", *arguments) | ("python", "-m", "trainer.main", *arguments):
                assert main([*arguments, *SMALL, f"{M}.path={self.model}"]) == 0
            case ("python", "-m", "rollout.serve", *arguments):
                flags = re.sub(r" --port 8000| -dp 2| &", "", " ".join(arguments)).split()
                self.port = self.stack.enter_context(serving(*flags, "--served-model-name", flags[0])).port
            case ("python", "-m", "rollout.bench", *arguments):
                assert (
                    bench.main([*arguments, "--num-prompts=1", "-pp=1", "--device=cpu", "--dtype=float32"])
                    == 0
                )
            case ("make", *arguments):  # Each target has tests or a check of its own.
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            case ("pip", "install", name):  # test_install.py has the rest.
                assert {*re.findall(r"(?<=[\[,])\w+", name)} <= {
                    *metadata("hotbunk").get_all("Provides-Extra")
                }
            case _:
                pytest.fail(f"This test cannot run {words}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all pages, whose runs must not get in each other's way."""
    return tmp_path_factory.mktemp("reader")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_runs(page, folder, tiny_llama, monkeypatch):
    monkeypatch.chdir(folder)
    rows = [{"prompt": f"{n} + 1?", "question": f"{n} + 2?", "ground_truth": str(n)} for n in range(64)]
    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("reward.py").write_text("def compute_score(solution_str): return len(solution_str)")
    Path("ShareGPT.json").write_text('[{"conversations": [{"value": "Hello there"}, {"value": "Good day"}]}]')
    config = AutoConfig.from_pretrained(tiny_llama, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained("my-classifier")
    make_tokenizer().save_pretrained("my-classifier")
    with ExitStack() as stack:
        reader = Reader(stack, tiny_llama, monkeypatch)
        for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
            assert language in ("", "bash", "json", "python", "yaml")
            reader.follow(language, code)


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("recipes/*/README.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            slugs = [
                re.sub(r"[^\w -]", "", re.sub(r"\]\(.*", "", h)).lower().replace(" ", "-") for h in headings
            ]
            assert not anchor or anchor in slugs, f"{page} links to {path}#{anchor}"
