"""An export in a coarser type than the run's keeps what the run learned."""

import shutil

import pytest
import torch
from runs import A, M, R, Run
from safetensors.torch import load_file
from tiny import load_plain

from trainer.export import round_at_random


@pytest.mark.parametrize(("dtype", "gap"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0, 0.03, 0.75])
def test_rounding_gives_a_neighbour_and_keeps_the_mean(monkeypatch, dtype, gap, sign, share):
    monkeypatch.setattr("trainer.export._CHUNK", 7000)
    weight = torch.full((500, 200), sign * (1 + share * gap)).T
    rounded = round_at_random(weight, dtype, seed=1)
    steps = (sign * rounded.double() - 1) / gap
    assert rounded.shape == weight.shape and set(steps.unique().tolist()) == {0, int(share > 0)}
    assert steps.mean().item() == pytest.approx(share, abs=0.005)
    assert torch.equal(rounded, round_at_random(weight, dtype, seed=1))


def test_rounding_hides_no_nan():
    weight = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert round_at_random(weight, torch.bfloat16, seed=1).isnan().all()


@pytest.fixture(scope="module")
def sources(tiny_llama, tmp_path_factory):
    """The same values, stored in bf16 and in fp32."""
    model, folders = load_plain(tiny_llama), []
    for dtype in torch.bfloat16, torch.float32:
        folders.append(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("source") / "model"))
        model.to(dtype).save_pretrained(folders[-1])
    return folders


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {}), (1, {f"{M}.lora_rank": 4})], ids=str)
def test_changes_too_small_for_bf16_survive_on_average(tmp_path, sources, ranks, settings):
    """Rounding to the nearest keeps under a fifth of them."""
    exported, exact = (
        flat(Run(tmp_path / str(n), source, {f"{A}.optim.lr": 5e-5} | settings).train_on(ranks).weights)
        for n, source in enumerate(sources)
    )
    start = flat(load_file(sources[1] / "model.safetensors"))
    learned, kept = exact - start, exported - start
    assert exported.dtype == torch.bfloat16 and not kept[learned == 0].any()
    assert (kept @ learned / (learned @ learned)).item() == pytest.approx(1, abs=0.1)


def test_a_run_in_bf16_exports_the_weights_that_it_sampled_from(tmp_path, sources):
    exported, masters = (
        flat(Run(tmp_path / str(n), source, {f"{R}.dtype": "bfloat16"}).train().weights)
        for n, source in enumerate(sources)
    )
    assert torch.equal(exported, masters.bfloat16())
