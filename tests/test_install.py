"""The wheel, away from the checkout and without any extra."""

import os
import subprocess
import sys
from zipfile import ZipFile

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder
from runs import ROOT, M, R
from tiny import load_plain

from trainer.main import main

EXTRAS = ["PIL", "aiohttp", "cachetools", "datasets", "peft", "prometheus_client", "ray", "soundfile", "soxr"]
EXTRAS += ["tensorboard", "wandb"]
# As the console script does it. A module that is None cannot be imported or found.
SCRIPT = "import sys; sys.modules.update(dict.fromkeys({})); from trainer.main import main; sys.exit(main())"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    ZipFile(wheel).extractall(folder)
    return folder


@pytest.fixture
def hotbunk(site, tmp_path):
    def call(*arguments, without=EXTRAS):
        command = [sys.executable, "-c", SCRIPT.format(without), *arguments]
        env = os.environ | {"PYTHONPATH": str(site), "HOTBUNK_KERNELS": "torch"}  # Numba's cache is by path.
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return call


def test_the_quickstart_trains(hotbunk, site, tmp_path, tiny_llama):
    done = hotbunk(
        "--config-name=quickstart",
        f"{M}.path={tiny_llama}",
        f"{R}.dtype=float32",
        "trainer.total_training_steps=1",
    )
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    run = tmp_path / "checkpoints/hotbunk/quickstart"
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["train_files"][0].startswith(str(site))
    assert "Finished" in (run / "report.html").read_text()
    load_plain(run / "huggingface")


def test_help_imports_no_library(hotbunk):
    assert "key=value" in hotbunk("--help", without=["hydra", "numpy", "pydantic", "torch"]).stdout


@pytest.mark.parametrize(
    ("override", "extra"),
    [
        (f"{M}.lora_rank=4", "lora"),
        (f"{R}.server_url=http://127.0.0.1:1", "serve"),
        ("trainer.n_gpus_per_node=2", "ray"),
        ("trainer.logger=[wandb]", "wandb"),
        ("data.train_files=owner/name", "hub"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, tiny_llama, monkeypatch, capsys, override, extra):
    monkeypatch.chdir(tmp_path)
    for name in EXTRAS:
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["--config-name=quickstart", f"{M}.path={tiny_llama}", "trainer.device=cpu", override]) == 1
    assert f"pip install 'hotbunk[{extra}]'" in capsys.readouterr().err
