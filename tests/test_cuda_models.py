"""Architectures, modalities, dtypes and GPU generations with `trainer.device=cuda`, under the emulation."""

from cuda_emulation.cases import KERNELS, Case, check_case, parametrize_cases

AMPERE = (8, 0)
TURING = (7, 5)
# Except in bf16 on Hopper or later, torch's grouped matmul reads its offsets on the host. The model has
# two layers of experts with two such matmuls each, and the backward of one matmul takes two more.
GROUPED_MM_FALLBACK = {
    "uses_graphs": False,
    "forward_syncs": {"_grouped_mm": 4},
    "micro_batch_syncs": {"_grouped_mm": 12},
}

CASES = {
    "bf16": Case(dtype="bfloat16"),
    "moe-bf16": Case(model="qwen3_moe", dtype="bfloat16", required_ops=("aten::_grouped_mm",)),
    "moe": Case(model="qwen3_moe", **GROUPED_MM_FALLBACK),
    "qwen3-vl": Case(model="qwen3_vl"),
    "qwen2.5-vl": Case(model="qwen2_5_vl", long_kernels=("auto",)),
    "qwen2-vl": Case(model="qwen2_vl", long_kernels=KERNELS),
    "smolvlm": Case(model="idefics3", long_kernels=("auto",)),
    "audio": Case(model="qwen2_audio", long_kernels=("auto",)),
    "gemma2": Case(model="gemma2", long_kernels=KERNELS),
    "gemma3": Case(model="gemma3_text", long_kernels=KERNELS),
    "gpt2": Case(model="gpt2", long_kernels=KERNELS),
    "olmo2": Case(model="olmo2", long_kernels=KERNELS),
    "phi3": Case(model="phi3", long_kernels=KERNELS),
    "sliding-window-bf16": Case(model="gemma3_text", dtype="bfloat16", long_kernels=KERNELS),
    "ampere-bf16": Case(dtype="bfloat16", capability=AMPERE, long_kernels=KERNELS),
    "turing-fp16": Case(dtype="float16", capability=TURING, long_kernels=KERNELS),
}


@parametrize_cases(CASES)
def test_model_trains_as_on_the_cpu(tmp_path, case, kernels):
    check_case(tmp_path, case, kernels)
