"""The engine and the server on `cuda`, under the emulation, and bugs that the emulation must detect."""

import pickle
from functools import partial

import pytest
import servers
from cuda_emulation.cases import KERNELS, Case, check_case
from cuda_emulation.tracing import assert_engine_path, assert_syncs, trace_cuda
from test_engine import random_prompts, tokens_of

from rollout import Engine, SamplingParams, runner, serve

PROMPTS = random_prompts(5, 9)
TOKEN_COUNT = 5
PARAMS = SamplingParams(n=2, max_tokens=TOKEN_COUNT, seed=0, ignore_eos=True)


def generate_samples(model, device, prompts=PROMPTS):
    engine = Engine.from_pretrained(model, dtype="float32", device=device, block_size=4, num_blocks=32)
    return engine.generate(prompts, PARAMS)


def check_decode(model, kernels):
    with trace_cuda(kernels) as trace:
        groups = generate_samples(model, "cuda")
    assert tokens_of(groups) == tokens_of(generate_samples(model, "cpu"))
    assert_engine_path(trace, uses_triton=kernels == "auto", uses_graphs=kernels == "auto")
    assert_syncs(trace.engine_steps, {"event": 1})
    assert_syncs(trace.engine_forwards, {})
    # Each wait but the last leaves the next forward queued on the device.
    assert trace.overlapped_wait_count == TOKEN_COUNT - 1


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_decode_step_has_one_host_sync_which_overlaps_the_next_forward(tiny_qwen, kernels):
    check_decode(tiny_qwen, kernels)


def serve_under_emulation(kernels, trace_path, arguments):
    with trace_cuda(kernels) as trace:
        exit_status = serve.main(arguments)
    if trace.engine_steps:
        trace_path.write_bytes(pickle.dumps(trace))
    return exit_status


def request_choices(server):
    response = server.client.completions.create(
        model="tiny",
        prompt=PROMPTS[0],
        n=PARAMS.n,
        max_tokens=TOKEN_COUNT,
        seed=PARAMS.seed,
        logprobs=2,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    return response.choices


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_server_matches_a_cpu_engine_across_sleep(tmp_path, tiny_llama, monkeypatch, kernels, ranks):
    trace_path = tmp_path / "trace.pickle"
    monkeypatch.setattr(servers, "main", partial(serve_under_emulation, kernels, trace_path))
    flags = ["--device=cuda", f"--tensor-parallel-size={ranks}", *servers.CONTROLLED]
    with servers.serving(tiny_llama, *flags, ranks=ranks) as server:
        choices = request_choices(server)
        assert server.http.post("/sleep?level=1").is_success
        assert server.http.post("/wake_up").is_success
        choices += request_choices(server)

    [expected] = generate_samples(tiny_llama, "cpu", PROMPTS[:1])
    for choice, completion in zip(choices, expected * 2, strict=True):
        assert choice.token_ids == completion.token_ids
        assert choice.logprobs.token_logprobs == pytest.approx(completion.log_probs, abs=1e-4)
    trace = pickle.loads(trace_path.read_bytes())
    assert_engine_path(trace, uses_triton=kernels == "auto", uses_graphs=kernels == "auto")
    assert_syncs(trace.engine_steps, {"event": 1})
    assert trace.overlapped_wait_count > 0


def test_a_missing_upload_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.updates.upload", lambda values, device: values)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        check_case(tmp_path, Case(), "torch")


def test_a_missing_wait_for_a_download_is_detected(tiny_qwen, monkeypatch):
    def download_without_wait(*tensors):
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        return lambda: [copy.tolist() for copy in copies]

    monkeypatch.setattr(runner, "download", download_without_wait)
    with pytest.raises((IndexError, OverflowError)):  # The token IDs are poison.
        check_decode(tiny_qwen, "torch")


def test_a_new_host_sync_in_decode_is_detected(tiny_qwen, monkeypatch):
    sample = runner.sample

    def sample_with_sync(logits, *arguments):
        assert logits.isfinite().all()
        return sample(logits, *arguments)

    monkeypatch.setattr(runner, "sample", sample_with_sync)
    with pytest.raises(AssertionError, match="_local_scalar_dense.*rollout/runner.py"):
        check_decode(tiny_qwen, "torch")
