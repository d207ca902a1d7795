"""Every key that takes effect, with its default, bounds and meaning.

A null size or switch is planned from the memory at hand. `keys.FOLLOWS` lists the keys whose
default is the value of another.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from algorithms.aggregation import Aggregation


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _dtype(value: Any) -> Any:
    short = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
    return short.get(value, value) if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1)]
CountOrOff = Annotated[Whole, Field(ge=-1)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
PositiveShare = Annotated[Real, Field(gt=0, le=1)]
Beta = Annotated[Real, Field(ge=0, lt=1)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Weights = Annotated[list[Real], BeforeValidator(_listed)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_dtype)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]
Contents = Annotated[list[Literal["model", "optimizer", "extra", "hf_model"]], BeforeValidator(_listed)]
Url = Annotated[str, Field(pattern="^https?://[^/@?#]+[^@?#]*$")]
Logger = Literal["console", "file", "tensorboard", "wandb"]


class Node(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


class CustomDataset(Node):
    path: str | None = None
    name: str | None = None
    options: Options = {}  # Further entries of the class's `config`. Unknown keys under `data` land here.


class DataConfig(Node):
    train_files: Names = []
    val_files: Names = []  # None means no validation.
    prompt_key: str = "prompt"
    reward_fn_key: str = "data_source"
    max_prompt_length: Count = 512
    max_response_length: Count = 512
    train_batch_size: Count = 1024  # Prompts in a step, over all ranks.
    gen_batch_size: Count = 1024  # Prompts in a round of dynamic sampling.
    shuffle: bool = True
    seed: Seed = 1
    validation_shuffle: bool = False
    truncation: Literal["error", "left", "right", "middle"] = "error"
    filter_overlong_prompts: bool = False
    train_max_samples: CountOrOff = -1
    val_max_samples: CountOrOff = -1
    apply_chat_template_kwargs: Options = {}
    template_plain_prompts: bool = True  # A prompt that is a string becomes one user message.
    image_key: str = "images"
    audio_key: str = "audios"
    video_key: str = "videos"  # Rows with any are refused.
    mm_processor_kwargs: Options = {}  # For the model's image or audio processor, such as max_pixels.
    custom_cls: CustomDataset = CustomDataset()


class Checkpoint(Node):
    path: str = ""  # A folder or a hub name.
    override_config: Options = {}
    trust_remote_code: bool = False
    enable_gradient_checkpointing: bool | None = None
    lora_rank: Annotated[Whole, Field(ge=0)] = 0  # 0 trains all weights, unless there is an adapter's path.
    lora_alpha: Count = 16
    target_modules: str | list[str] = "all-linear"  # The ends of names, or one pattern for whole names.
    exclude_modules: str | list[str] | None = None
    lora_adapter_path: str | None = None  # To start from. Its own rank, alpha and modules hold.

    @property
    def has_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


class ModelConfig(Checkpoint):
    tokenizer_path: str | None = None
    custom_chat_template: str | None = None
    external_lib: Names = []  # Modules to import first.


class OptimConfig(Node):
    lr: NonNegative = 1e-6
    weight_decay: NonNegative = 0.01
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    clip_grad: Positive = 1.0
    lr_warmup_steps: CountOrOff = -1  # Wins over the ratio when positive.
    lr_warmup_steps_ratio: Share = 0.0
    lr_scheduler_type: Literal["constant", "cosine"] = "constant"
    min_lr_ratio: Share = 0.0
    num_cycles: Positive = 0.5
    optimizer: str = "AdamW"
    optimizer_impl: str = "torch.optim"
    override_optimizer_config: Options = {}


class CriticOptimConfig(OptimConfig):
    lr: NonNegative = 1e-5


class Sharding(Node):
    fsdp_size: Annotated[Whole, Field(ge=-1)] = -1  # Ranks that share one copy of the model. -1 is all.
    param_offload: bool | None = None  # Keep the shards on the host between this model's phases.
    optimizer_offload: bool | None = None
    offload_policy: bool = False  # Both of those.


class CheckpointContents(Node):
    save_contents: Contents = ["model", "optimizer", "extra"]
    load_contents: Contents = ["model", "optimizer", "extra"]


class UpdateConfig(Node):
    """What the actor's and the critic's updates have in common."""

    ppo_mini_batch_size: Count = 256  # Prompts in an update. Unset, it is at most the whole step.
    ppo_epochs: Count = 1
    shuffle: bool = False  # The order of the mini-batches.
    loss_agg_mode: Aggregation | None = None  # Null: token-mean, unless the policy loss has its own default.
    ppo_micro_batch_size_per_gpu: Count | None = None  # Responses in a forward.
    ppo_micro_batch_size: Count | None = None  # The same, summed over ranks.
    use_dynamic_bsz: bool = False  # Fill a forward by tokens even if a size in responses is set.
    ppo_max_token_len_per_gpu: Count | None = None
    ulysses_sequence_parallel_size: Count = 1
    use_torch_compile: bool = True  # Compile the layers, where that pays.
    freeze_vision_tower: bool = False  # The image or audio encoder, with its projector.
    checkpoint: CheckpointContents = CheckpointContents()

    @property
    def aggregation(self) -> Aggregation:
        """The aggregation of every term but the policy loss, which `PolicyLoss.select_aggregation` gives."""
        return self.loss_agg_mode or "token-mean"


class PolicyLossConfig(Node):
    loss_mode: str = "vanilla"
    clip_cov_ratio: PositiveShare = 0.0002
    clip_cov_lb: Real = 1.0
    clip_cov_ub: Real = 5.0
    kl_cov_ratio: PositiveShare = 0.0002
    ppo_kl_coef: NonNegative = 0.1


class MixedPrecision(Node):
    reduce_dtype: Dtype = "float32"


class ActorSharding(Sharding):
    mixed_precision: MixedPrecision = MixedPrecision()


class RouterReplay(Node):
    mode: Literal["disabled", "R3"] = "disabled"  # R3 trains on the experts that the engine chose.


class ActorConfig(UpdateConfig):
    clip_ratio: Positive = 0.2
    clip_ratio_low: Positive = 0.2
    clip_ratio_high: Positive = 0.2
    clip_ratio_c: Annotated[Real, Field(gt=1)] = 3.0
    loss_scale_factor: Positive | None = None
    entropy_coeff: Real = 0.0
    use_kl_loss: bool = False
    kl_loss_coef: NonNegative = 0.001
    kl_loss_type: str = "low_var_kl"
    tau_pos: Positive = 1.0
    tau_neg: Positive = 1.05
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    router_replay: RouterReplay = RouterReplay()
    optim: OptimConfig = OptimConfig()
    fsdp_config: ActorSharding = ActorSharding()


class CriticConfig(UpdateConfig):
    enable: bool | None = None  # Null: only for the gae estimator.
    cliprange_value: Positive = 0.5
    forward_micro_batch_size_per_gpu: Count | None = None
    forward_micro_batch_size: Count | None = None
    forward_max_token_len_per_gpu: Count | None = None
    model: Checkpoint = Checkpoint()
    optim: CriticOptimConfig = CriticOptimConfig()
    fsdp: Sharding = Sharding()


class LogProbConfig(Node):
    """Sizes for a forward without gradients. They mean what the actor's do."""

    log_prob_micro_batch_size_per_gpu: Count | None = None
    log_prob_micro_batch_size: Count | None = None
    log_prob_use_dynamic_bsz: bool = False
    log_prob_max_token_len_per_gpu: Count | None = None


class RefSharding(Sharding):
    model_dtype: Dtype = "auto"  # The type that the frozen weights are kept in.


class RefConfig(LogProbConfig):
    ulysses_sequence_parallel_size: Count = 1
    use_torch_compile: bool = True
    fsdp_config: RefSharding = RefSharding()


class ValidationSampling(Node):
    n: Count = 1
    do_sample: bool | None = None  # False is greedy, and so is temperature 0.
    temperature: NonNegative = 0.0
    top_p: PositiveShare = 1.0
    top_k: CountOrOff = -1


class MultiTurn(Node):
    enable: bool = False  # Rows without an `agent_name` run the tool loop.
    tool_config_path: str | None = None
    function_tool_path: str | None = None
    interaction_config_path: str | None = None
    format: str | None = None  # The name of a tool call parser. Null: detected from the chat template.
    max_assistant_turns: Count | None = None
    max_user_turns: Annotated[Whole, Field(ge=0)] | None = None  # Turns of tools count too.
    max_parallel_calls: Count | None = None  # At once. Further calls wait.
    max_tool_response_length: Count | None = None  # Characters. Null: what the budget of tokens allows.
    tool_response_truncate_side: Literal["left", "middle", "right"] = "middle"
    timeout: Positive = 120.0  # Seconds for one call of a tool or an interaction.


class AgentConfig(Node):
    path: str | None = None  # A file with a function that talks to the policy through an OpenAI client.
    name: str = "run"
    num_workers: Count = 8  # Its processes in the whole job.
    max_concurrent: Count = 1024  # Episodes of an async agent at once, in the whole job.
    timeout: Positive = 600.0  # Seconds that an agent or a custom loop may go without calling the model.
    default_agent_loop: str = "single_turn_agent"
    agent_loop_config_path: str | None = None


class RolloutConfig(LogProbConfig):
    n: Count = 1
    temperature: Annotated[Real, Field(ge=1e-3)] = 1.0
    top_p: PositiveShare = 1.0
    top_k: CountOrOff = -1
    ignore_eos: bool = False
    stop: Names = []
    prompt_length: Count = 512
    response_length: Count = 512
    dtype: Dtype = "auto"  # Of engine and trainer. Master weights and optimizer state are fp32.
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    data_parallel_size: Count = 1  # Must divide the number of replicas, which take up all the ranks.
    gpu_memory_utilization: PositiveShare | None = None
    max_model_len: Annotated[Whole, Field(ge=2)] | None = None
    max_num_seqs: Count = 1024
    max_num_batched_tokens: Count = 2048
    limit_images: Annotated[Whole, Field(ge=0)] | None = None  # Images or clips in a prompt. Null: 64.
    enforce_eager: bool = False  # No CUDA graphs and no compiled layers in the engine.
    update_weights_bucket_megabytes: Count = 256
    val_kwargs: ValidationSampling = ValidationSampling()
    multi_turn: MultiTurn = MultiTurn()
    agent: AgentConfig = AgentConfig()
    server_url: Url | None = None  # Of `rollout.serve`.
    server_timeout: Positive = 900.0  # Seconds to wait for a server that is down.

    @property
    def has_turns(self) -> bool:
        """Whether any row may take several."""
        turns, agent = self.multi_turn, self.agent
        paths = turns.tool_config_path, turns.function_tool_path, turns.interaction_config_path
        own = agent.path or agent.agent_loop_config_path or agent.default_agent_loop != "single_turn_agent"
        return bool(turns.enable or any(paths) or own)


class ActorRolloutRef(Node):
    model: ModelConfig = ModelConfig()
    actor: ActorConfig = ActorConfig()
    rollout: RolloutConfig = RolloutConfig()
    ref: RefConfig = RefConfig()


class KlControl(Node):
    type: Literal["fixed", "adaptive"] = "fixed"
    kl_coef: NonNegative = 0.001
    horizon: Count = 10000
    target_kl: Positive = 0.1


class FilterGroups(Node):
    enable: bool = False
    metric: str | None = None  # Null is seq_reward.
    max_num_gen_batches: Whole = 0  # Rounds for one step. 0 or less is no limit.
    max_tied_groups: Count = 512  # This many tied from the first step, or dropped in a row, end the run.


class RolloutCorrection(Node):
    rollout_is: Literal["token", "sequence"] | None = None
    rollout_is_threshold: str = "2.0"
    rollout_is_batch_normalize: bool = False
    rollout_rs: str | None = None
    rollout_rs_threshold: str | None = None
    bypass_mode: bool = False
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"


class AlgorithmConfig(Node):
    adv_estimator: str = "gae"
    gamma: Share = 1.0
    lam: Share = 1.0
    norm_adv_by_std_in_grpo: bool = True
    gdpo_reward_keys: Names = []
    gdpo_reward_weights: Weights = []
    mask_truncated_responses: bool = False  # They still enter their group's baseline.
    use_kl_in_reward: bool = False
    kl_penalty: str = "kl"
    kl_ctrl: KlControl = KlControl()
    filter_groups: FilterGroups = FilterGroups()
    rollout_correction: RolloutCorrection = RolloutCorrection()


class RewardFunction(Node):
    path: str | None = None  # Null: the built-in scorers.
    name: Names = ["compute_score"]
    weights: Weights = []
    reward_kwargs: Options = {}


class RewardManager(Node):
    name: Literal["naive", "dapo", "gdpo", "batch", "prime"] = "naive"


class OverlongBuffer(Node):
    enable: bool = False
    len: Annotated[Whole, Field(ge=0)] = 0
    penalty_factor: NonNegative = 0.0
    log: bool = False
    max_resp_len: Count = 512


class RewardModelConfig(Node):
    enable: bool = False
    model_path: str | None = None  # A sequence classifier.
    trust_remote_code: bool = False
    weight: Real = 1.0  # Of its score, which is added to that of any reward function.
    label: str | None = None  # Which output is the score, if it has several.
    max_length: Count | None = None  # Null: its context.
    micro_batch_size_per_gpu: Count | None = None
    use_dynamic_bsz: bool = False
    forward_max_token_len_per_gpu: Count = 8192


class RewardConfig(Node):
    custom_reward_function: RewardFunction = RewardFunction()
    reward_manager: RewardManager = RewardManager()
    reward_model: RewardModelConfig = RewardModelConfig()
    reward_kwargs: Options = {}  # For the function of a batch manager.
    overlong_buffer: OverlongBuffer = OverlongBuffer()
    num_workers: Count = 8  # Grader processes in the whole job.
    max_concurrent: Count = 256  # Calls of an async function at once, in the whole job.
    timeout: Positive | None = None  # Seconds for one call. Null: 60; 300 for prime; 1800 for batch.
    retries: Annotated[Whole, Field(ge=0)] = 2  # After a lost connection or a dead grader.
    max_worker_memory_mb: Count = 2048  # A worker that has grown by this much is replaced between calls.
    skip_special_tokens: bool = True  # In the response text that a reward function receives.
    max_failure_share: PositiveShare = 0.5  # Above this for three steps in a row, the run stops.


class TrainerConfig(Node):
    total_epochs: Count = 30
    total_training_steps: Count | None = None
    critic_warmup: Annotated[Whole, Field(ge=0)] = 0
    val_before_train: bool = True
    val_only: bool = False
    test_freq: CountOrOff = -1
    logger: Annotated[list[Logger], BeforeValidator(_listed)] = ["console"]
    log_val_generations: Annotated[Whole, Field(ge=0)] = 0
    project_name: str = "verl_examples"
    experiment_name: str = "gsm8k"
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    rollout_data_dir: str | None = None
    validation_data_dir: str | None = None
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    resume_from_path: str | None = None
    save_freq: CountOrOff = -1
    save_minutes: Positive = 30.0  # Between automatic saves, of which only the newest is kept.
    max_actor_ckpt_to_keep: Count | None = None
    max_critic_ckpt_to_keep: Count | None = None
    n_gpus_per_node: Count | None = None  # Null: every visible GPU, or one CPU rank.
    nnodes: Count = 1
    max_restarts: Annotated[Whole, Field(ge=0)] = 3  # After a lost rank.
    heartbeat_timeout: Positive = 30.0  # Seconds of silence after which a rank is dead.
    stall_timeout: Positive = 900.0  # Seconds in which a live rank gets no work done.
    device: Literal["auto", "cuda", "cpu"] = "auto"
    device_memory_gb: Positive | None = None  # What to plan for on each rank. Null: what is free.
    seed: Seed = 1
    dry_run: bool = False
    max_log_prob_gap: Positive = 0.05  # Mean gap between engine and trainer above which no update is made.


class Config(Node):
    data: DataConfig = DataConfig()
    actor_rollout_ref: ActorRolloutRef = ActorRolloutRef()
    critic: CriticConfig = CriticConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    reward: RewardConfig = RewardConfig()
    trainer: TrainerConfig = TrainerConfig()

    @property
    def model(self) -> ModelConfig:
        return self.actor_rollout_ref.model

    @property
    def actor(self) -> ActorConfig:
        return self.actor_rollout_ref.actor

    @property
    def rollout(self) -> RolloutConfig:
        return self.actor_rollout_ref.rollout

    @property
    def has_critic(self) -> bool:
        wanted = self.algorithm.adv_estimator == "gae" or bool(self.critic.enable)
        return wanted and not self.trainer.val_only

    @property
    def has_reference(self) -> bool:
        return (self.actor.use_kl_loss or self.algorithm.use_kl_in_reward) and not self.trainer.val_only

    @property
    def replica_size(self) -> int:
        """Ranks that run one engine together."""
        return self.rollout.tensor_model_parallel_size * self.rollout.pipeline_model_parallel_size

    @property
    def round_size(self) -> int:
        """Prompts drawn at a time."""
        return self.data.gen_batch_size if self.algorithm.filter_groups.enable else self.data.train_batch_size

    @property
    def prompt_limit(self) -> int:
        limit = min(self.data.max_prompt_length, self.rollout.prompt_length)
        return min(limit, self.rollout.max_model_len - 1) if self.rollout.max_model_len else limit

    @property
    def sequence_limit(self) -> int:
        longest = self.prompt_limit + self.rollout.response_length
        return min(longest, self.rollout.max_model_len or longest)
