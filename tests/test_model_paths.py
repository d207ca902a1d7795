"""A model path that holds something else is rejected with the setting to use instead."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from peft import LoraConfig, get_peft_model
from runs import ROOT
from tiny import load_plain

from rollout.model import ModelSource
from sharding.errors import UserError

RELEASED_CHECKPOINT = ROOT / "tests/released/format_1/global_step_2"


@pytest.mark.parametrize("has_merged_weights", [False, True])
def test_an_adapter_points_to_lora_adapter_path(tmp_path, tiny_llama, has_merged_weights):
    directory = tmp_path / "adapter"
    if has_merged_weights:
        shutil.copytree(tiny_llama, directory)
    get_peft_model(load_plain(tiny_llama), LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(
        directory
    )
    with pytest.raises(UserError, match=f"base model \\({tiny_llama}\\).*lora_adapter_path={directory}"):
        ModelSource.open(directory)


@pytest.mark.parametrize("subdirectory", ["", "actor"])
def test_a_checkpoint_points_to_resume_from_path(subdirectory):
    with pytest.raises(UserError, match=f"trainer.resume_from_path={RELEASED_CHECKPOINT}\\."):
        ModelSource.open(RELEASED_CHECKPOINT / subdirectory)


def test_a_run_directory_points_to_its_export(tmp_path, tiny_llama):
    shutil.copytree(tiny_llama, tmp_path / "huggingface")
    with pytest.raises(UserError, match=f"Use {tmp_path}/huggingface"):
        ModelSource.open(tmp_path)


def test_a_checkpoint_of_verl_points_to_its_merger(tmp_path):
    (tmp_path / "actor").mkdir()
    with pytest.raises(UserError, match="verl's model merger"):
        ModelSource.open(tmp_path)


class GatedHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_a_gated_model_says_to_log_in(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            with pytest.raises(UserError, match="Accept its terms .* `hf auth login`"):
                ModelSource.open("owner/gated-model")
        finally:
            hub.shutdown()
