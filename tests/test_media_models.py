"""Models that see or hear: the engine and whole steps against plain `transformers`."""

import gc
import json
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from callers import assert_trained_as_sampled, one_step
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from runs import A, M, R
from tiny_media import SENSING, Plain, as_file, item, make_sensing, picture

from rollout import Engine, Request, SamplingParams
from rollout.media import reader
from rollout.media.files import BadMedia, Media
from rollout.model import ModelSource
from sharding.errors import UserError

COUNTS = [1, 0, 3, 2]  # Of items in each prompt (F25).
TIGHT = {"block_size": 4, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda family: make_sensing(tmp_path_factory.mktemp(family), family))


def items_of(family, number, counts=COUNTS):
    return [item(family, 10 * number + at) for at in range(counts[number % len(counts)])]


def media_run(folder, model, settings=None, counts=COUNTS):
    plain = Plain(model)
    folder.mkdir(exist_ok=True)
    rows = [
        {
            "prompt": [{"role": "user", "content": f"<{plain.kind}>" * len(own) + f"q{number}"}],
            f"{plain.kind}s": [{"bytes": as_file(one), "path": None} for one in own],
            "reward_model": {"ground_truth": number},
        }
        for number in range(4)
        for own in [items_of(plain.family, number, counts)]
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet")
    usual = {"data.train_files": folder / "train.parquet", "data.max_prompt_length": 400}
    return one_step(folder, model, usual | (settings or {}))


def assert_like_plain(run, counts=COUNTS, frozen=()):
    plain = Plain(run.model)
    for name in frozen:
        plain.model.get_submodule(name).requires_grad_(False)

    def log_probs(row):
        own = items_of(plain.family, row["gts"], counts)
        if "data.truncation" not in run.settings:
            assert row["prompt_ids"] == plain.inputs(plain.text(f"q{row['gts']}", len(own)), own)[0]
        return plain.log_probs(row["prompt_ids"], row["response_ids"], own)

    assert_trained_as_sampled(run, plain.model, log_probs)


@pytest.mark.parametrize("family", SENSING)
def test_a_step_on_one_rank(tmp_path, tiny, family):
    """F24, F25. The model would like to sample its placeholder."""
    run = media_run(tmp_path, tiny(family), {f"{R}.max_num_batched_tokens": 24}).train()
    assert_like_plain(run)
    source = ModelSource.open(run.output / "huggingface")
    assert all(source.media.sense.placeholder not in row["response_ids"] for row in run.rollouts(1))


@pytest.mark.parametrize("family", SENSING)
def test_a_step_on_two_tensor_ranks_with_a_cut_through_the_sequence(tmp_path, tiny, family):
    """F38."""
    layout = {f"{R}.tensor_model_parallel_size": 2, f"{A}.ulysses_sequence_parallel_size": 2}
    assert_like_plain(media_run(tmp_path, tiny(family), layout).train_on(2))


@pytest.mark.parametrize("stages", [2, 3])
def test_features_reach_the_layers_of_later_stages(tmp_path, tiny, stages):
    """Also F37: only the first rank trains on an image."""
    layout = {f"{R}.pipeline_model_parallel_size": stages, f"{M}.enable_gradient_checkpointing": True}
    run = media_run(tmp_path, tiny("qwen3_vl"), layout, [1, 0, 0, 0]).train_on(stages)
    assert_like_plain(run, [1, 0, 0, 0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_frozen_encoder_beside_a_reference_and_a_critic(tmp_path, tiny, ranks):
    settings = {f"{A}.freeze_vision_tower": True, f"{A}.use_kl_loss": True, "critic.enable": True}
    run = media_run(tmp_path, tiny("qwen2_5_vl"), settings).train_on(ranks)
    assert_like_plain(run, frozen=["model.visual"])
    assert run.metrics[1]["actor/kl_loss"] < 1e-8 and run.metrics[1]["critic/grad_norm"] > 0


def test_validation_tells_prompts_apart_by_their_images(tmp_path, tiny):
    rows = [
        {"prompt": "What?", "images": [as_file(picture(0).rotate(turn))], "ground_truth": 0}
        for turn in (0, 9)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "val.parquet")
    settings = {"data.val_files": tmp_path / "val.parquet", "trainer.val_only": True}
    assert "val-core/default/acc/mean@1" in media_run(tmp_path, tiny("qwen2_vl"), settings).train().metrics[0]


def test_truncation_cuts_only_text(tmp_path, tiny, capsys):
    """F24."""
    plain = Plain(tiny("qwen2_vl"))
    longest = len(plain.inputs(plain.text("q2", 3), items_of("qwen2_vl", 2))[0])
    cut = {"data.truncation": "left", "data.max_prompt_length": longest - 3}
    assert_like_plain(media_run(tmp_path / "cut", tiny("qwen2_vl"), cut).train())
    assert media_run(tmp_path, tiny("qwen2_vl"), cut | {"data.max_prompt_length": longest - 9}).main() == 1
    assert "row 3: the prompt's media alone" in capsys.readouterr().err


@settings(max_examples=25)
@given(st.sampled_from(SENSING[2:]), st.integers(1, 300), st.integers(2, 300))
def test_the_header_alone_gives_the_processors_tokens(tiny, family, height, width):
    plain, media = plain_of(tiny(family)), source_of(tiny(family)).media
    value = (
        item(family, 0)[:100].repeat(6 + height)[width:]
        if plain.kind == "audio"
        else Image.new("RGB", (width, 1 + height))
    )
    if plain.kind == "audio" and len(value) < 480:
        return
    text = plain.text("q", 1)
    assert (
        media.expand(plain.tokenizer.encode(text), media.open([as_file(value)]))
        == plain.inputs(text, [value])[0]
    )


plain_of, source_of = cache(Plain), cache(ModelSource.open)


def start(folder, **sizes):
    return Engine.from_pretrained(folder, dtype="float32", device="cpu", **sizes)


def ask(plain, images):
    return {"prompt": plain.text("q", len(images)), "multi_modal_data": {"image": images}}


def assert_exact(plain, images, reply):
    exact = plain.log_probs(plain.inputs(plain.text("q", len(images)), images)[0], reply.token_ids, images)
    assert reply.log_probs == pytest.approx(exact.tolist(), abs=2e-4)


def test_no_cache_outlives_its_image_or_its_encoder(tiny):
    """F11."""
    plain, engine, params = Plain(tiny("qwen3_vl")), start(tiny("qwen3_vl"), **TIGHT), SamplingParams(2, 4)
    for image in (picture(0), picture(0).rotate(180), picture(0)):
        assert_exact(plain, [image], engine.generate([ask(plain, [image])], params)[0][0])
    assert engine.stats.cached_tokens and engine.runner._encode.cache.currsize
    with torch.no_grad():
        plain.model.model.visual.merger.linear_fc2.weight.neg_()
    engine.load_weights(plain.model.state_dict().items())
    assert_exact(plain, [picture(0)], engine.generate([ask(plain, [picture(0)])], params)[0][0])


@pytest.mark.parametrize("overlap", [False, True])
def test_episodes_that_swap_images_in_a_tiny_cache(tiny, monkeypatch, overlap):
    """F2."""
    monkeypatch.setattr(reader, "FEATURE_BYTES", 10_000)
    monkeypatch.setattr(reader, "INPUT_BYTES", 50_000)
    plain = Plain(tiny("qwen3_vl"))
    engine = start(tiny("qwen3_vl"), num_blocks=40, max_model_len=140, overlap=overlap, **TIGHT)
    for turn in range(3):
        chats = [[picture(n % 2), *(picture(7 * turn + n + k) for k in range(turn))] for n in range(6)]
        groups = engine.generate([ask(plain, own) for own in chats], SamplingParams(3, 30, ignore_eos=True))
        for own, group in zip(chats, groups, strict=True):
            assert_exact(plain, own, group[-1])
    assert engine.stats.preemptions and engine.scheduler.pool.free == 40


def test_a_group_decodes_and_encodes_its_image_once(tiny):
    plain, engine, calls = Plain(tiny("idefics3")), start(tiny("idefics3"), **TIGHT), []
    engine.runner._model.model.connector.register_forward_hook(lambda *_: calls.append(1))
    engine.generate([ask(plain, [picture(1)])] * 2, SamplingParams(8, 3))
    assert len(calls) == len(engine.media.inputs) == 1


def test_bad_media_fail_their_own_request_alone(tiny):
    """F2: what does not fit is refused before any kernel."""
    plain, engine = Plain(tiny("qwen2_vl")), start(tiny("qwen2_vl"))
    text = plain.tokenizer.encode(plain.text("q", 1))
    good, bad = (engine.media.expand(text, engine.media.open([as_file(picture(0))[:n]])) for n in (None, 200))
    tickets = [engine.submit(Request(ids, SamplingParams(2, 3), (), ids.insets)) for ids in (bad, good)]
    while engine.step():
        pass
    assert isinstance(tickets[0].exception(), BadMedia)
    assert_exact(plain, [picture(0)], tickets[1].result()[0])
    with pytest.raises(UserError, match="do not match its media"):
        engine.submit(Request(good[1:], SamplingParams(), (), good.insets))
    with pytest.raises(UserError, match="do not match its 2 image"):
        engine.generate([{"prompt": plain.text("q", 1), "multi_modal_data": {"image": [picture(0)] * 2}}])


def test_memory_levels_off_over_many_images(tiny, monkeypatch):
    """F42."""
    monkeypatch.setattr(reader, "INPUT_BYTES", 200_000)
    monkeypatch.setattr(reader, "FEATURE_BYTES", 20_000)
    plain, engine, counts = Plain(tiny("qwen2_vl")), start(tiny("qwen2_vl"), num_blocks=32), []
    for step in range(200):
        engine.generate([ask(plain, [picture(step)])], SamplingParams(2, 1))
        if step in (49, 199):
            gc.collect()
            counts.append(
                [sum(issubclass(type(o), kind) for o in gc.get_objects()) for kind in (Media, torch.Tensor)]
            )
    assert counts[1][0] <= counts[0][0] + 2 and counts[1][1] <= counts[0][1] + 20
    assert 0 < engine.media.inputs.currsize <= 200_000


def test_a_file_that_only_decoding_finds_damaged_is_named_and_left_out(tmp_path, tiny, capsys):
    files = [tmp_path / f"{number}.jpg" for number in range(4)]
    for number, file in enumerate(files):
        file.write_bytes(as_file(picture(number), format="JPEG")[: -60 if number == 2 else None])
    rows = [{"prompt": "What?", "images": [str(file)], "ground_truth": 0} for file in files]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"data.train_files": tmp_path / "rows.jsonl", "data.max_prompt_length": 99}
    assert one_step(tmp_path, tiny("qwen2_vl"), settings | {"trainer.dry_run": True}).main() == 1
    assert "line 3: the image cannot be used" in capsys.readouterr().err
    run = one_step(tmp_path, tiny("qwen2_vl"), settings).train()
    assert "line 3: the image cannot be used" in capsys.readouterr().err
    assert run.metrics[1]["reward/left_out"] == 4 and run.metrics[1]["actor/grad_norm"] > 0


@pytest.mark.long
def test_the_real_smolvlm():
    name, images = "HuggingFaceTB/SmolVLM-256M-Instruct", [picture(0).resize((300, 120))]
    plain, engine = Plain(name), start(name)
    assert_exact(plain, images, engine.generate([ask(plain, images)], SamplingParams(1, 12, seed=0))[0][0])
