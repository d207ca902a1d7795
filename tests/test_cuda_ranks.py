"""Parallel layouts with `trainer.device=cuda`, under the emulation. gloo takes the place of NCCL."""

from cuda_emulation.cases import KERNELS, Case, check_case, parametrize_cases
from runs import A, R

TENSOR = {f"{R}.tensor_model_parallel_size": 2}
PIPELINE = {f"{R}.pipeline_model_parallel_size": 2}
ULYSSES = {f"{A}.ulysses_sequence_parallel_size": 2, f"{A}.entropy_coeff": 0.02}

CASES = {
    "fsdp": Case(ranks=2, required_ops=("c10d::_reduce_scatter_base_",)),
    "tensor-ulysses": Case(TENSOR | ULYSSES, ranks=2, required_ops=("c10d::gather_", "c10d::alltoall_base_")),
    "pipeline": Case(PIPELINE, ranks=2, uses_overlap=False, required_ops=("c10d::recv_",)),
    "fsdp-resume": Case(ranks=2, resumes=True, long_kernels=KERNELS),
    "tensor-ulysses-bf16": Case(TENSOR | ULYSSES, ranks=2, dtype="bfloat16", long_kernels=KERNELS),
    "tensor-ulysses-images": Case(TENSOR | ULYSSES, ranks=2, model="qwen3_vl", long_kernels=KERNELS),
    "pipeline-images": Case(PIPELINE, ranks=2, model="qwen3_vl", uses_overlap=False, long_kernels=KERNELS),
    "four-ranks": Case(TENSOR | PIPELINE | ULYSSES, ranks=4, uses_overlap=False, long_kernels=KERNELS),
}


@parametrize_cases(CASES)
def test_layout_matches_the_single_rank_cpu_run(tmp_path, case, kernels):
    check_case(tmp_path, case, kernels)
