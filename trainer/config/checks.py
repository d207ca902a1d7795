"""Settings that are each valid but do not make a run together."""

from algorithms.correction import REJECTION_TESTS, Bounds
from sharding.errors import UserError
from trainer.config.keys import REF, A, M, R
from trainer.config.schema import Config, RolloutCorrection

_CORRECTION = "algorithm.rollout_correction"


def check_combinations(config: Config) -> None:
    _check_sizes(config)
    _check_algorithm(config)
    _check_reward(config)
    _check_correction(config)


def check_inputs_given(config: Config) -> None:
    trainer = config.trainer
    _refuse(not config.model.path, f"No model is set. Give a folder or a hub name as {M}.path.")
    _refuse(
        not config.data.train_files and not trainer.val_only,
        "No training data is set. Give a Parquet, JSONL or CSV file as data.train_files.",
    )
    _refuse(
        not config.data.val_files and (trainer.val_only or trainer.test_freq > 0),
        "trainer.val_only or trainer.test_freq asks for validation, but data.val_files is not set. Set it.",
    )


def check_layout(config: Config, ranks: int) -> None:
    rollout, ref = config.rollout, config.actor_rollout_ref.ref
    names = "tensor_model_parallel_size x pipeline_model_parallel_size x data_parallel_size"
    degrees = {f"{R}.{names}": config.replica_size * rollout.data_parallel_size}
    for used, node, ulysses, group, sharding in (
        (True, A, config.actor.ulysses_sequence_parallel_size, "fsdp_config", config.actor.fsdp_config),
        (
            config.has_reference and not config.model.has_lora,
            REF,
            ref.ulysses_sequence_parallel_size,
            "fsdp_config",
            ref.fsdp_config,
        ),
        (
            config.has_critic,
            "critic",
            config.critic.ulysses_sequence_parallel_size,
            "fsdp",
            config.critic.fsdp,
        ),
    ):
        if used:
            degrees[f"{node}.ulysses_sequence_parallel_size"] = ulysses
            degrees[f"{node}.{group}.fsdp_size"] = min(max(1, sharding.fsdp_size), ranks)
    for key, degree in degrees.items():
        _refuse(
            ranks % degree != 0,
            f"{key} is {degree}, which does not divide the job's {ranks} rank(s). "
            "Change it, or trainer.n_gpus_per_node and trainer.nnodes.",
        )


def rejection_tests(correction: RolloutCorrection) -> list[tuple[str, Bounds]]:
    names = [name.strip() for name in correction.rollout_rs.split(",")] if correction.rollout_rs else []
    if not names:
        return []
    for name in names:
        _refuse(
            name not in REJECTION_TESTS,
            f"{_CORRECTION}.rollout_rs has no test named {name!r}. Choose from {', '.join(REJECTION_TESTS)}.",
        )
    limits = correction.rollout_rs_threshold.split(",") if correction.rollout_rs_threshold else []
    _refuse(
        len(limits) not in (1, len(names)),
        f"{_CORRECTION}.rollout_rs_threshold has {len(limits)} values for {len(names)} tests. "
        "Give one, or one each.",
    )
    limits = limits * len(names) if len(limits) == 1 else limits
    tests = [
        (name, _bounds("rollout_rs_threshold", limit)) for name, limit in zip(names, limits, strict=True)
    ]
    for name, (low, high) in tests:
        _refuse(
            low is None and high < 1 if name.endswith("k1") else low is not None,
            f"{_CORRECTION}.rollout_rs_threshold does not suit {name}. A k1 test takes a range such as "
            "0.5_2.0 or one bound from 1, and the others take one bound.",
        )
    return tests


def _refuse(problem: bool, message: str) -> None:
    if problem:
        raise UserError(message)


def _bounds(name: str, text: str) -> Bounds:
    try:
        return Bounds.parse(text)
    except ValueError as error:
        raise UserError(f"{_CORRECTION}.{name}: {error}.") from None


def _check_sizes(config: Config) -> None:
    data = config.data
    for node, update in [(A, config.actor), *([("critic", config.critic)] if config.has_critic else [])]:
        _refuse(
            update.ppo_mini_batch_size > data.train_batch_size,
            f"{node}.ppo_mini_batch_size ({update.ppo_mini_batch_size}) is larger than data.train_batch_size "
            f"({data.train_batch_size}). Both count prompts: lower the first or raise the second.",
        )
    for name in ("train_max_samples", "val_max_samples"):
        _refuse(getattr(data, name) == 0, f"data.{name} is 0. Give a positive count, or -1 for all rows.")
    _refuse(
        bool(data.custom_cls.path) != bool(data.custom_cls.name),
        "data.custom_cls needs both a path and a name. Set the other.",
    )
    _refuse(
        bool(config.rollout.server_url) and config.replica_size > 1,
        f"With {R}.server_url the layout of rollout is the server's. Give it -tp and -pp, and remove "
        "tensor_model_parallel_size and pipeline_model_parallel_size.",
    )
    _refuse("" in config.rollout.stop, f"{R}.stop holds an empty string. Remove it.")
    _refuse(
        config.actor.policy_loss.clip_cov_lb >= config.actor.policy_loss.clip_cov_ub,
        f"{A}.policy_loss.clip_cov_lb is not below clip_cov_ub. Lower it.",
    )


def _check_algorithm(config: Config) -> None:
    algorithm, estimator = config.algorithm, config.algorithm.adv_estimator
    _refuse(
        estimator == "gae" and config.critic.enable is False,
        "algorithm.adv_estimator=gae needs a critic. Remove critic.enable=false, or choose grpo.",
    )
    _refuse(
        config.trainer.critic_warmup > 1 and not (config.has_critic or config.trainer.val_only),
        "trainer.critic_warmup holds the actor back for a critic, but there is none. Set it to 0.",
    )
    _refuse(
        estimator in ("grpo_passk", "rloo_vectorized") and config.rollout.n == 1,
        f"{estimator} compares the responses to a prompt, but {R}.n is 1. Raise it.",
    )
    _refuse(
        estimator == "gdpo" and not algorithm.gdpo_reward_keys,
        "gdpo needs algorithm.gdpo_reward_keys. List the keys of the dict that your reward function returns.",
    )
    _refuse(
        len(algorithm.gdpo_reward_weights) not in (0, len(algorithm.gdpo_reward_keys)),
        "algorithm.gdpo_reward_weights and gdpo_reward_keys differ in length. Give one weight for each key.",
    )
    for key, form in (
        (f"{A}.kl_loss_type", config.actor.kl_loss_type),
        ("algorithm.kl_penalty", algorithm.kl_penalty),
    ):
        _refuse(
            form == "full",
            f"{key}=full needs both whole distributions, which are not kept. Choose low_var_kl.",
        )
    control, responses = algorithm.kl_ctrl, config.data.train_batch_size * config.rollout.n
    _refuse(
        algorithm.use_kl_in_reward and control.type == "adaptive" and 5 * control.horizon <= responses,
        f"algorithm.kl_ctrl.horizon ({control.horizon}) is so short that one step of {responses} responses "
        f"could turn the KL penalty into a bonus. Raise it above {responses // 5}.",
    )
    rounds = algorithm.filter_groups.max_num_gen_batches
    _refuse(
        algorithm.filter_groups.enable and 0 < rounds * config.round_size < config.data.train_batch_size,
        f"{rounds} rounds of {config.round_size} prompts cannot fill data.train_batch_size. "
        "Raise data.gen_batch_size or algorithm.filter_groups.max_num_gen_batches.",
    )


def _check_reward(config: Config) -> None:
    function, buffer = config.reward.custom_reward_function, config.reward.overlong_buffer
    _refuse(
        config.reward.reward_model.enable and not config.reward.reward_model.model_path,
        "reward_model.enable needs a model. Give a sequence classifier as reward.reward_model.model_path.",
    )
    _refuse(not function.name, "custom_reward_function.name is empty. Name a function.")
    _refuse(
        not function.path and function.name != ["compute_score"],
        "custom_reward_function.name is set, but custom_reward_function.path is not. Give the file.",
    )
    _refuse(
        len(function.weights) not in (0, len(function.name)),
        f"custom_reward_function.weights has {len(function.weights)} entries for {len(function.name)} "
        "functions. Give one weight for each name.",
    )
    _refuse(
        config.reward.reward_manager.name == "batch" and not function.path,
        "The batch reward manager needs a function that takes lists. Set custom_reward_function.path.",
    )
    _refuse(
        buffer.enable and not 0 < buffer.len <= buffer.max_resp_len,
        f"overlong_buffer.len is {buffer.len}, but must be from 1 to the response limit "
        f"of {buffer.max_resp_len}.",
    )


def _check_correction(config: Config) -> None:
    correction = config.algorithm.rollout_correction
    _bounds("rollout_is_threshold", correction.rollout_is_threshold)
    rejection_tests(correction)
    _refuse(
        correction.loss_type == "reinforce" and not correction.bypass_mode,
        f"{_CORRECTION}.loss_type=reinforce applies only with bypass_mode=true. Set that, or remove it.",
    )
    _refuse(
        correction.loss_type == "reinforce" and config.actor.policy_loss.loss_mode != "vanilla",
        f"{_CORRECTION}.loss_type=reinforce replaces the policy loss. Remove {A}.policy_loss.loss_mode.",
    )
