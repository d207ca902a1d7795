"""Algorithms and trainer features with `trainer.device=cuda`, under the emulation."""

from cuda_emulation.cases import (
    KERNELS,
    Case,
    check_case,
    make_case_model,
    parametrize_cases,
    train_under_emulation,
)
from runs import A, M, R

GRPO = {f"{A}.use_kl_loss": True, f"{A}.kl_loss_coef": 0.2, f"{A}.entropy_coeff": 0.02}
PPO = {
    "algorithm.adv_estimator": "gae",
    "algorithm.use_kl_in_reward": True,
    "critic.optim.optimizer": "SGD",
    "critic.optim.lr": 0.02,
}
LORA = {f"{M}.lora_rank": 4, f"{A}.use_kl_loss": True}
OFFLOAD = {f"{A}.fsdp_config.param_offload": True, f"{A}.fsdp_config.optimizer_offload": True}
RECOMPUTE = {f"{M}.enable_gradient_checkpointing": True}
TRUNCATED_SAMPLING = {f"{R}.temperature": 0.7, f"{R}.top_k": 20, f"{R}.top_p": 0.9}

CASES = {
    "grpo": Case(GRPO, required_ops=("aten::_fused_adamw_",)),
    "ppo": Case(PPO),
    "lora": Case(LORA),
    "offload-resume": Case(OFFLOAD | RECOMPUTE, resumes=True),
    "resume": Case(resumes=True, long_kernels=KERNELS),
    "ppo-resume": Case(PPO | OFFLOAD, resumes=True, long_kernels=KERNELS),
    "lora-resume": Case(LORA | OFFLOAD, resumes=True, long_kernels=KERNELS),
    "truncated-sampling": Case(TRUNCATED_SAMPLING, long_kernels=KERNELS),
    "eager": Case({f"{R}.enforce_eager": True}, uses_graphs=False, long_kernels=KERNELS),
}


@parametrize_cases(CASES)
def test_training_matches_the_cpu_run(tmp_path, case, kernels):
    check_case(tmp_path, case, kernels)


def test_offload_and_checkpoints_pin_no_large_buffer_that_torch_would_round_up(tmp_path):
    case = Case(OFFLOAD, resumes=True)
    model = make_case_model(tmp_path / "model", case)
    run, [trace] = train_under_emulation(tmp_path / "cuda", model, case, "torch")

    embedding_bytes = run.weights["model.embed_tokens.weight"].nbytes
    assert embedding_bytes.bit_count() > 1
    large_sizes = [size for size in trace.pinned_allocations if size > embedding_bytes // 2]
    assert large_sizes
    assert all(size.bit_count() == 1 for size in large_sizes)
