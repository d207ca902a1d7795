"""verl's keys beyond the typed tree: second spellings, hints, and features that we refuse.

A pattern matches a key or any key below it, and `*` stands for any text within one name.
"""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, NamedTuple

from algorithms.advantages import ESTIMATORS
from algorithms.losses import POLICY_LOSSES
from trainer.config.schema import Config, CriticConfig, RewardModelConfig

A, M, R, REF = (f"actor_rollout_ref.{node}" for node in ("actor", "model", "rollout", "ref"))

# Prefixes, tried in order and again after each change.
SECOND_SPELLINGS = {
    "custom_reward_function.overlong_buffer": "reward.overlong_buffer",
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.overlong_buffer": "reward.overlong_buffer",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
    "reward_model": "reward.reward_model",
    "reward.reward_model.model.path": "reward.reward_model.model_path",
    "reward.reward_model.model.trust_remote_code": "reward.reward_model.trust_remote_code",
    **{
        f"{node}.lora.{new}": f"{node}.{old}"
        for node in (M, "critic.model")
        for new, old in (
            ("rank", "lora_rank"),
            ("alpha", "lora_alpha"),
            ("adapter_path", "lora_adapter_path"),
            ("target_modules", "target_modules"),
            ("exclude_modules", "exclude_modules"),
        )
    },
    "reward.reward_kwargs.overlong_buffer_cfg": "reward.overlong_buffer",
    "reward.reward_kwargs.max_resp_len": "reward.overlong_buffer.max_resp_len",
    f"{A}.grad_clip": f"{A}.optim.clip_grad",
    f"{A}.optim.warmup_style": f"{A}.optim.lr_scheduler_type",
    f"{A}.policy_loss.tau_pos": f"{A}.tau_pos",
    f"{A}.policy_loss.tau_neg": f"{A}.tau_neg",
    **{
        f"{A}.{name}": f"{A}.policy_loss.{name}"
        for name in (
            "loss_mode",
            "clip_cov_ratio",
            "clip_cov_lb",
            "clip_cov_ub",
            "kl_cov_ratio",
            "ppo_kl_coef",
        )
    },
    f"{A}.fsdp_config.mixed_precision.param_dtype": f"{R}.dtype",
    f"{A}.fsdp_config.dtype": f"{R}.dtype",
    f"{R}.checkpoint_engine.update_weights_bucket_megabytes": f"{R}.update_weights_bucket_megabytes",
    f"{R}.trust_remote_code": f"{M}.trust_remote_code",
    "data.trust_remote_code": f"{M}.trust_remote_code",
    **{
        f"{node}.{group}.ulysses_sequence_parallel_size": f"{node}.ulysses_sequence_parallel_size"
        for node, group in ((A, "fsdp_config"), (REF, "fsdp_config"), ("critic", "fsdp"))
    },
    "critic.grad_clip": "critic.optim.clip_grad",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "critic.model.fsdp_config": "critic.fsdp",
}

# Unset or null, each key on the left takes the value of the one on the right. Resolved in order.
FOLLOWS = {
    "data.gen_batch_size": "data.train_batch_size",
    "data.seed": "trainer.seed",
    f"{A}.clip_ratio_low": f"{A}.clip_ratio",
    f"{A}.clip_ratio_high": f"{A}.clip_ratio",
    f"{R}.prompt_length": "data.max_prompt_length",
    f"{R}.response_length": "data.max_response_length",
    "reward.overlong_buffer.max_resp_len": f"{R}.response_length",
    **{f"{node}.log_prob_use_dynamic_bsz": f"{A}.use_dynamic_bsz" for node in (R, REF)},
    **{f"{node}.log_prob_max_token_len_per_gpu": f"{A}.ppo_max_token_len_per_gpu" for node in (R, REF)},
    **{f"critic.model.{name}": f"{M}.{name}" for name in ("path", "trust_remote_code")},
    **{
        f"critic.{name}": f"{A}.{name}"
        for name in ("ppo_mini_batch_size", "ppo_epochs", "shuffle", "loss_agg_mode", "use_dynamic_bsz")
    },
    **{f"{REF}.{name}": f"{A}.{name}" for name in ("ulysses_sequence_parallel_size", "use_torch_compile")},
    **{f"critic.{name}": f"{A}.{name}" for name in ("use_torch_compile", "freeze_vision_tower")},
    **{f"{node}.checkpoint.load_contents": f"{node}.checkpoint.save_contents" for node in (A, "critic")},
    "critic.forward_micro_batch_size_per_gpu": "critic.ppo_micro_batch_size_per_gpu",
    "critic.forward_micro_batch_size": "critic.ppo_micro_batch_size",
    "critic.forward_max_token_len_per_gpu": "critic.ppo_max_token_len_per_gpu",
}


def _under(nodes: Iterable[str], names: str) -> list[str]:
    return [f"{node}.{name}" for node in nodes for name in names.split()]


_LEARNERS = (A, REF, "critic")
_SHARDING = (f"{A}.fsdp_config", f"{REF}.fsdp_config", "critic.fsdp")

# They tune verl's machinery, and cannot change a result here.
HINTS = [
    # Dropout is never applied.
    *_under((f"{M}.override_config", "critic.model.override_config"), "*dropout *_pdrop"),
    *_under(
        (*_LEARNERS, *_SHARDING),
        "strategy use_remove_padding entropy_checkpointing entropy_from_logits_with_chunking",
    ),
    *_under(
        _SHARDING, "use_torch_compile wrap_policy reshard_after_forward forward_prefetch use_orig_params"
    ),
    *_under((*_LEARNERS, R), "profiler"),
    *_under((A,), "use_prefix_grouper use_fused_kernels calculate_entropy calculate_sum_pi_squared"),
    *_under(
        (M, "critic.model"),
        "lora.merge use_remove_padding use_shm use_liger use_fused_kernels fused_kernel_options "
        "enable_activation_offload enable_activation_offloading "
        "override_config.attn_implementation override_config._attn_implementation",
    ),
    *_under(
        (R,),
        "name mode enable_chunked_prefill enable_prefix_caching free_cache_engine load_format layered_summon "
        "multi_stage_wake_up engine_kwargs checkpoint_engine calculate_log_probs disable_log_stats "
        "enable_rollout_routing_replay cudagraph_capture_sizes "
        "multi_turn.tokenization_* multi_turn.use_inference_*",
    ),
    *_under(("actor_rollout_ref",), "hybrid_engine nccl_*"),
    *_under(
        ("data",),
        "val_batch_size return_raw_chat return_raw_input_ids return_full_prompt use_shm *_workers "
        "image_patch_size return_multi_modal_inputs",
    ),
    *_under(("trainer",), "balance_batch profile_steps npu_profile ray_* use_legacy_worker_impl"),
    *_under(
        ("reward.reward_model",),
        "launch_reward_fn_async rollout strategy profiler "
        "micro_batch_size "
        "ulysses_sequence_parallel_size n_gpus_per_node nnodes enable_resource_pool use_reward_loop "
        "model.fsdp_config model.use_* model.input_tokenizer",
    ),
    "global_profiler",
    "ray_*",
    "hydra",
    "hydra/*",
]

# The type that weights are kept in, which only the frozen reference may choose.
MASTER_DTYPES = _under((f"{A}.fsdp_config", "critic.fsdp"), "model_dtype")


class Missing(NamedTuple):
    """A feature that we lack. Its switches are accepted only while off, and its details are then idle."""

    reason: str
    switches: dict[str, Any]  # Key: the value that is off. Null is always off.
    details: tuple[str, ...] = ()  # By name: the whole group would hide a misspelt switch.


MISSING = [
    Missing(
        "No built-in scorer runs model-written code. Call your sandbox from custom_reward_function",
        {"reward.sandbox_fusion.url": None},
        tuple(_under(("reward.sandbox_fusion",), "max_concurrent memory_limit_mb")),
    ),
    Missing(
        "On-policy distillation is not supported, and no other setting trains against a teacher",
        {"distillation.enabled": False},
        tuple(_under(("distillation",), "distillation_loss teacher_* n_gpus_per_node nnodes")),
    ),
    Missing(
        "PF-PPO is not supported, and no other setting resamples responses by their reward",
        {"algorithm.use_pf_ppo": False},
        ("algorithm.pf_ppo",),
    ),
    Missing("Rollout keeps the trainer's precision. Remove the key", {f"{R}.quantization": None}),
    Missing(
        "Penalties would make the engine sample from another policy than the one trained. Remove the key",
        {
            f"{R}.repetition_penalty": 1,
            f"{R}.presence_penalty": 0,
            f"{R}.frequency_penalty": 0,
            f"{R}.min_p": 0,
        },
    ),
    Missing("Training needs sampling. Remove the key, or lower the temperature", {f"{R}.do_sample": True}),
    Missing(
        "Buffers such as rotary tables stay in fp32. Remove the key",
        {f"{A}.fsdp_config.mixed_precision.buffer_dtype": "fp32"},
    ),
    Missing(
        "Runs are written to a local folder. Use trainer.default_local_dir",
        {"trainer.default_hdfs_dir": None},
    ),
]

_Rule = tuple[str, Callable[[Config], bool], list[str]]


def _batching(node: str, sizes: str, tokens: str, dynamic: str) -> list[_Rule]:
    """A forward is filled by responses or by tokens, which leaves the other kind of size idle."""

    def read(config: Config, name: str) -> Any:
        return attrgetter(f"{node}.{name}")(config)

    return [
        ("use_dynamic_bsz is on", lambda c: read(c, dynamic), [f"{node}.{sizes}*"]),
        (
            "a micro-batch size is set and use_dynamic_bsz is off",
            lambda c: not read(c, dynamic) and bool(read(c, sizes) or read(c, f"{sizes}_per_gpu")),
            [f"{node}.{tokens}"],
        ),
    ]


def _estimator_is_none_of(*names: str) -> Callable[[Config], bool]:
    """False for a user's own estimator, which may read any setting."""
    others = ESTIMATORS.keys() - names
    return lambda c: c.algorithm.adv_estimator in others


def _loss_is_none_of(*names: str) -> Callable[[Config], bool]:
    others = POLICY_LOSSES.keys() - names
    return lambda c: c.actor.policy_loss.loss_mode in others


def _overrides_aggregation(config: Config) -> bool:
    loss = POLICY_LOSSES.get(config.actor.policy_loss.loss_mode)
    configured = config.actor.loss_agg_mode
    return loss is not None and loss.select_aggregation(configured) != configured


_CORRECTION = "algorithm.rollout_correction"
_ESTIMATOR, _LOSS = "this adv_estimator does not read them", "this loss_mode does not read them"

# Keys of the typed tree that another key can leave without effect: (when, test, patterns).
IDLE: list[_Rule] = [
    (
        "there is no critic",
        lambda c: not c.has_critic,
        [f"critic.{name}" for name in CriticConfig.model_fields if name != "enable"],
    ),
    ("there is no reference", lambda c: not c.has_reference, [REF]),
    ("the reference is the actor without its adapters", lambda c: c.model.has_lora, [REF]),
    *(
        (
            why,
            lambda c, test=test, node=node: test(attrgetter(node)(c)),
            _under((node,), "lora_alpha *_modules"),
        )
        for node in (M, "critic.model")
        for why, test in (
            ("lora_rank is 0", lambda model: not model.has_lora),
            ("the adapter has its own", lambda model: bool(model.lora_adapter_path)),
        )
    ),
    (
        "reward_model.enable is off",
        lambda c: not c.reward.reward_model.enable,
        [f"reward.reward_model.{name}" for name in RewardModelConfig.model_fields if name != "enable"],
    ),
    (
        "there are no tools or agents",
        lambda c: not c.rollout.has_turns,
        _under((f"{R}.multi_turn",), "format max_* tool_response_* timeout"),
    ),
    (
        "agent.path is not set",
        lambda c: not c.rollout.agent.path,
        _under((f"{R}.agent",), "name num_workers max_*"),
    ),
    (
        "agent.path is set",
        lambda c: bool(c.rollout.agent.path),
        [
            *_under(
                (f"{R}.multi_turn",), "enable tool_* *_path max_user_* max_parallel_* max_tool_* timeout"
            ),
            f"{R}.agent.*agent_loop*",
        ],
    ),
    ("server_url is not set", lambda c: not c.rollout.server_url, [f"{R}.server_timeout"]),
    (
        "the server has its own",
        lambda c: bool(c.rollout.server_url),
        _under((R,), "gpu_memory_utilization max_num_batched_tokens enforce_eager"),
    ),
    ("use_kl_loss is off", lambda c: not c.actor.use_kl_loss, [f"{A}.kl_loss_*"]),
    (
        "use_kl_in_reward is off",
        lambda c: not c.algorithm.use_kl_in_reward,
        ["algorithm.kl_ctrl", "algorithm.kl_penalty"],
    ),
    (
        "kl_ctrl.type is fixed",
        lambda c: c.algorithm.kl_ctrl.type == "fixed",
        _under(("algorithm.kl_ctrl",), "horizon target_kl"),
    ),
    (
        "filter_groups.enable is off",
        lambda c: not c.algorithm.filter_groups.enable,
        [*_under(("algorithm.filter_groups",), "metric max_num_gen_batches"), "data.gen_batch_size"],
    ),
    (
        "overlong_buffer.enable is off",
        lambda c: not c.reward.overlong_buffer.enable,
        _under(("reward.overlong_buffer",), "len penalty_factor log max_resp_len"),
    ),
    (
        "the reward manager is not batch",
        lambda c: c.reward.reward_manager.name != "batch",
        ["reward.reward_kwargs"],
    ),
    (
        "rollout_is is off",
        lambda c: not c.algorithm.rollout_correction.rollout_is,
        [f"{_CORRECTION}.rollout_is_*"],
    ),
    (
        "rollout_rs is off",
        lambda c: not c.algorithm.rollout_correction.rollout_rs,
        [f"{_CORRECTION}.rollout_rs_*"],
    ),
    (
        "bypass_mode with loss_type=ppo_clip takes no weights",
        lambda c: (
            c.algorithm.rollout_correction.bypass_mode
            and c.algorithm.rollout_correction.loss_type == "ppo_clip"
        ),
        [f"{_CORRECTION}.rollout_is*"],
    ),
    (_ESTIMATOR, lambda c: _estimator_is_none_of()(c) and not c.has_critic, ["algorithm.lam"]),
    (
        _ESTIMATOR,
        lambda c: _estimator_is_none_of("reinforce_plus_plus")(c) and not c.has_critic,
        ["algorithm.gamma"],
    ),
    (_ESTIMATOR, _estimator_is_none_of("gdpo"), ["algorithm.gdpo_*"]),
    (
        _ESTIMATOR,
        _estimator_is_none_of("grpo", "grpo_vectorized", "grpo_passk", "gdpo"),
        ["algorithm.norm_*"],
    ),
    (_LOSS, _loss_is_none_of("vanilla"), [f"{A}.clip_ratio_c"]),
    (_LOSS, _loss_is_none_of("vanilla", "gspo", "cispo", "geo_mean", "clip_cov"), [f"{A}.clip_ratio*"]),
    (_LOSS, _loss_is_none_of("sapo"), [f"{A}.tau_*"]),
    (_LOSS, _loss_is_none_of("clip_cov"), [f"{A}.policy_loss.clip_cov_*"]),
    (_LOSS, _loss_is_none_of("kl_cov"), _under((f"{A}.policy_loss",), "kl_cov_ratio ppo_kl_coef")),
    (
        "this loss_mode always aggregates its policy term as seq-mean-token-mean",
        _overrides_aggregation,
        [f"{A}.loss_agg_mode"],
    ),
    (
        "clip_ratio_low and clip_ratio_high are both set",
        lambda c: c.actor.clip_ratio not in (c.actor.clip_ratio_low, c.actor.clip_ratio_high),
        [f"{A}.clip_ratio"],
    ),
    (
        "loss_agg_mode is not seq-mean-token-sum-norm",
        lambda c: "seq-mean-token-sum-norm" not in (c.actor.loss_agg_mode, c.critic.loss_agg_mode),
        [f"{A}.loss_scale_factor"],
    ),
    (
        "the schedule is constant",
        lambda c: c.actor.optim.lr_scheduler_type == "constant",
        _under((f"{A}.optim",), "min_lr_ratio num_cycles"),
    ),
    (
        "the schedule is constant",
        lambda c: c.critic.optim.lr_scheduler_type == "constant",
        _under(("critic.optim",), "min_lr_ratio num_cycles"),
    ),
    (
        "validation is greedy unless val_kwargs.temperature is above 0 and do_sample is not false",
        lambda c: c.rollout.val_kwargs.do_sample is False or c.rollout.val_kwargs.temperature == 0,
        [f"{R}.val_kwargs.top_*"],
    ),
    *_batching(A, "ppo_micro_batch_size", "ppo_max_token_len_per_gpu", "use_dynamic_bsz"),
    *_batching("critic", "ppo_micro_batch_size", "ppo_max_token_len_per_gpu", "use_dynamic_bsz"),
    *_batching("critic", "forward_micro_batch_size", "forward_max_token_len_per_gpu", "use_dynamic_bsz"),
    *_batching(R, "log_prob_micro_batch_size", "log_prob_max_token_len_per_gpu", "log_prob_use_dynamic_bsz"),
    *_batching(
        REF, "log_prob_micro_batch_size", "log_prob_max_token_len_per_gpu", "log_prob_use_dynamic_bsz"
    ),
]

# What makes a run the run that it is: its model, its data and its objective.
IDENTITY = [
    *_under((M,), "path override_config tokenizer_path custom_chat_template"),
    *_under(
        ("data",), "train_files train_max_samples *_key custom_cls apply_chat_template_kwargs template_*"
    ),
    *_under((A,), "clip_ratio* loss_* entropy_coeff use_kl_loss kl_loss_* tau_* policy_loss"),
    *_under(("algorithm",), "adv_* gamma lam norm_* gdpo_* mask_* use_kl_* kl_* rollout_correction"),
    *_under(("algorithm.filter_groups",), "enable metric"),
    *_under(("reward",), "custom_reward_function reward_manager reward_kwargs"),
    *_under(("reward.overlong_buffer",), "enable len penalty_factor"),
    *_under(("critic",), "enable model.path"),
    *_under((M, "critic.model"), "lora_* *_modules"),
    *_under((A, "critic"), "freeze_vision_tower"),
    *_under(("reward.reward_model",), "enable model_path weight label"),
    "data.mm_processor_kwargs",
    *_under((R,), "multi_turn.enable multi_turn.*_path agent.path agent.name agent.*agent_loop*"),
]


def matches(key: str, patterns: Iterable[str]) -> bool:
    names = key.split(".")
    return any(
        pattern.count(".") < len(names) and all(map(fnmatchcase, names, pattern.split(".")))
        for pattern in patterns
    )


def canonical(key: str) -> str:
    if key == "reward.reward_manager":
        return f"{key}.name"
    for spelling, name in SECOND_SPELLINGS.items():
        if key == spelling or key.startswith(f"{spelling}."):
            return canonical(name + key[len(spelling) :])
    return key
