"""Input that the user can correct gives a short message with the cause and the remedy."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from test_engine import start, tokens_of
from tiny import make_model
from transformers import T5Config

from rollout import Engine, EngineConfig, SamplingParams
from rollout.model import ModelSource
from sharding.errors import UserError


def assert_refused(message, call, *args, **kwargs):
    with pytest.raises(UserError, match=message) as caught:
        call(*args, **kwargs)
    assert "\n" not in str(caught.value)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def drop_norm(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


DAMAGE = {
    "no folder": (shutil.rmtree, "no model folder at .* Give a folder"),
    "no config": (lambda f: (f / "config.json").unlink(), "Cannot load the model from"),
    "torn config": (lambda f: (f / "config.json").write_text("{"), "Cannot load the model from"),
    "no tokenizer": (lambda f: [x.unlink() for x in f.glob("tokenizer*")], "Cannot load the tokenizer"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "Cannot load the weights"),
    "torn weights": (lambda f: (f / "model.safetensors").write_bytes(b"123"), "Cannot load the weights"),
    "lost tensor": (drop_norm, "lacks model.norm.weight"),
    "other shapes": (lambda f: edit_config(f, intermediate_size=48), r"gate_proj|down_proj|up_proj"),
    "t5": (lambda f: T5Config().save_pretrained(f), "'t5' model, .* Use a model of type llama, "),
    "unknown type": (lambda f: edit_config(f, model_type="nothing"), "model type `nothing`"),
    "quantised": (lambda f: edit_config(f, quantization_config={"bits": 4}), "quantised. Use"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_missing_damaged_or_unsupported_model_is_named(tiny_llama, tmp_path, case):
    damage, message = DAMAGE[case]
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    damage(folder)
    assert_refused(message, start, folder)


def test_a_bad_config_override_is_named(tiny_llama, tmp_path):
    override = {"rms_norm_epsilon": 1e-3}
    assert_refused("nearest is rms_norm_eps", ModelSource.open, tiny_llama, override_config=override)
    T5Config().save_pretrained(tmp_path)  # It has no rotary tables.
    assert_refused("is not a field", ModelSource.open, tmp_path, override_config=override)


def test_rotary_scaling_that_follows_the_batch_is_refused_past_the_original_context(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 128.0}
    make_model(tmp_path, rope_parameters=rope)
    assert_refused("context holds 32 tokens", start, tmp_path, max_model_len=33)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "Unknown dtype 'int8'. Choose"),
        ({"max_model_len": 5000}, "5,000, but the model's context holds 4,096"),
        ({"gpu_memory_utilization": 1e-9}, "No memory is left .* Raise gpu_memory_utilization"),
        ({"reserved_bytes": 1 << 60}, "No memory is left"),
        ({"max_num_seq": 4}, "max_num_seq is not .* max_num_seqs"),
    ],
)
def test_an_engine_that_cannot_be_built_says_why(tiny_llama, options, message):
    assert_refused(message, Engine.from_pretrained, tiny_llama, device="cpu", **options)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "message"),
    [
        ([], 1, "has 0 tokens, but must have 1 to 63"),
        ("", 1, "has 0 tokens"),
        ([5] * 64, 1, r"has 64 tokens, .* max_model_len \(64\)"),
        ([5, 272], 1, "outside the model's 0 to 271"),
        ([-1], 1, "outside the model's 0 to 271"),
        ([1.5], 1, "flat list of token ids"),
        ([[5, 6]], 1, "flat list of token ids"),
        (5, 1, "flat list of token ids"),
        ([5] * 20, 13, "holds 32 tokens, but this request can reach 33. Lower max_tokens"),
    ],
)
def test_a_bad_prompt_is_refused_and_its_batch_is_not_left_queued(tiny_llama, prompt, max_tokens, message):
    """F13, F17: a request that can never fit, and ids out of range, never reach the model."""
    engine = start(tiny_llama, max_model_len=64, num_blocks=8)
    assert_refused(message, engine.generate, [[5], prompt], SamplingParams(max_tokens=max_tokens))
    assert (engine.open_requests, engine.step(), engine.stats.computed_tokens) == (0, False, 0)


def test_a_bare_string_and_an_unknown_sleep_level_are_refused(tiny_llama):
    engine = start(tiny_llama)
    assert_refused(r"Pass \[text\]", engine.generate, "hello")
    assert_refused("Use 1 to keep the weights", engine.sleep, 3)
    assert engine.generate([]) == []


def test_text_lists_arrays_and_tensors_are_the_same_prompt(tiny_llama):
    engine = start(tiny_llama)
    ids = engine.tokenizer.encode("a bad cab")
    params = SamplingParams(max_tokens=np.int64(4), temperature=np.float32(0), top_k=10**30)
    groups = tokens_of(engine.generate(["a bad cab", ids, np.array(ids), torch.tensor(ids)], params))
    assert groups == [groups[0]] * 4


BAD_FIELDS = {
    SamplingParams: {
        "n": [0, 1.5, None],
        "max_tokens": [0, -1, "8"],
        "temperature": [-0.1, math.nan, math.inf, None, "1"],
        "top_p": [0, 1.1, math.nan, None],
        "top_k": [-2, 0.5, None],
        "seed": [0.5, "x"],
        "stop": ["", ["a", ""], [1], 5],
        "stop_token_ids": [["a"], [-1], 5],
        "ignore_eos": ["false"],
    },
    EngineConfig: {
        "max_model_len": [0],
        "max_num_seqs": [0],
        "max_num_batched_tokens": [0],
        "num_blocks": [0],
        "block_size": [0, 2.5],
        "gpu_memory_utilization": [0, 1.5, "0.5"],
        "reserved_bytes": [-1],
    },
}


@pytest.mark.parametrize(
    ("record", "name", "value"),
    [(record, name, v) for record, fields in BAD_FIELDS.items() for name in fields for v in fields[name]],
)
def test_a_value_of_the_wrong_range_or_type_is_refused_by_name(record, name, value):
    assert_refused(f"^{name} is .*, but must be ", record, **{name: value})
