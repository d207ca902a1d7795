data:
  train_files:
  - train.jsonl
  val_files: []
  prompt_key: prompt
  reward_fn_key: data_source
  max_prompt_length: 40
  max_response_length: 20
  train_batch_size: 4
  gen_batch_size: 4
  shuffle: true
  seed: 1
  validation_shuffle: false
  truncation: error
  filter_overlong_prompts: false
  train_max_samples: -1
  val_max_samples: -1
  apply_chat_template_kwargs: {}
  template_plain_prompts: true
  image_key: images
  audio_key: audios
  video_key: videos
  mm_processor_kwargs: {}
  custom_cls:
    path: null
    name: null
    options: {}
actor_rollout_ref:
  model:
    path: model
    override_config: {}
    trust_remote_code: false
    enable_gradient_checkpointing: null
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
    tokenizer_path: null
    custom_chat_template: null
    external_lib: []
  actor:
    ppo_mini_batch_size: 4
    ppo_epochs: 1
    shuffle: false
    loss_agg_mode: token-mean
    ppo_micro_batch_size_per_gpu: null
    ppo_micro_batch_size: null
    use_dynamic_bsz: false
    ppo_max_token_len_per_gpu: null
    ulysses_sequence_parallel_size: 1
    use_torch_compile: true
    freeze_vision_tower: false
    checkpoint:
      save_contents:
      - model
      - optimizer
      - extra
      load_contents:
      - model
      - optimizer
      - extra
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_c: 3.0
    loss_scale_factor: null
    entropy_coeff: 0.0
    use_kl_loss: true
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    tau_pos: 1.0
    tau_neg: 1.05
    policy_loss:
      loss_mode: vanilla
      clip_cov_ratio: 0.0002
      clip_cov_lb: 1.0
      clip_cov_ub: 5.0
      kl_cov_ratio: 0.0002
      ppo_kl_coef: 0.1
    router_replay:
      mode: disabled
    optim:
      lr: 0.001
      weight_decay: 0.01
      betas:
      - 0.9
      - 0.999
      clip_grad: 1.0
      lr_warmup_steps: -1
      lr_warmup_steps_ratio: 0.0
      lr_scheduler_type: constant
      min_lr_ratio: 0.0
      num_cycles: 0.5
      optimizer: AdamW
      optimizer_impl: torch.optim
      override_optimizer_config: {}
    fsdp_config:
      fsdp_size: -1
      param_offload: null
      optimizer_offload: null
      offload_policy: false
      mixed_precision:
        reduce_dtype: float32
  rollout:
    log_prob_micro_batch_size_per_gpu: null
    log_prob_micro_batch_size: null
    log_prob_use_dynamic_bsz: false
    log_prob_max_token_len_per_gpu: null
    n: 4
    temperature: 1.0
    top_p: 1.0
    top_k: -1
    ignore_eos: false
    stop:
    - a
    - e
    - i
    - o
    - u
    - A
    - E
    - I
    - O
    - U
    - x
    - y
    - z
    - X
    - Y
    - Z
    prompt_length: 40
    response_length: 20
    dtype: float32
    tensor_model_parallel_size: 1
    pipeline_model_parallel_size: 1
    data_parallel_size: 1
    gpu_memory_utilization: null
    max_model_len: null
    max_num_seqs: 1024
    max_num_batched_tokens: 2048
    limit_images: null
    enforce_eager: false
    update_weights_bucket_megabytes: 256
    val_kwargs:
      n: 1
      do_sample: null
      temperature: 0.0
      top_p: 1.0
      top_k: -1
    multi_turn:
      enable: false
      tool_config_path: null
      function_tool_path: null
      interaction_config_path: null
      format: hermes
      max_assistant_turns: null
      max_user_turns: null
      max_parallel_calls: null
      max_tool_response_length: null
      tool_response_truncate_side: middle
      timeout: 120.0
    agent:
      path: null
      name: run
      num_workers: 8
      max_concurrent: 1024
      timeout: 600.0
      default_agent_loop: single_turn_agent
      agent_loop_config_path: null
    server_url: null
    server_timeout: 900.0
  ref:
    log_prob_micro_batch_size_per_gpu: null
    log_prob_micro_batch_size: null
    log_prob_use_dynamic_bsz: false
    log_prob_max_token_len_per_gpu: null
    ulysses_sequence_parallel_size: 1
    use_torch_compile: true
    fsdp_config:
      fsdp_size: -1
      param_offload: null
      optimizer_offload: null
      offload_policy: false
      model_dtype: auto
critic:
  ppo_mini_batch_size: 4
  ppo_epochs: 1
  shuffle: false
  loss_agg_mode: token-mean
  ppo_micro_batch_size_per_gpu: null
  ppo_micro_batch_size: null
  use_dynamic_bsz: false
  ppo_max_token_len_per_gpu: null
  ulysses_sequence_parallel_size: 1
  use_torch_compile: true
  freeze_vision_tower: false
  checkpoint:
    save_contents:
    - model
    - optimizer
    - extra
    load_contents:
    - model
    - optimizer
    - extra
  enable: null
  cliprange_value: 0.5
  forward_micro_batch_size_per_gpu: null
  forward_micro_batch_size: null
  forward_max_token_len_per_gpu: null
  model:
    path: model
    override_config: {}
    trust_remote_code: false
    enable_gradient_checkpointing: null
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
  optim:
    lr: 1.0e-05
    weight_decay: 0.01
    betas:
    - 0.9
    - 0.999
    clip_grad: 1.0
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
    num_cycles: 0.5
    optimizer: AdamW
    optimizer_impl: torch.optim
    override_optimizer_config: {}
  fsdp:
    fsdp_size: -1
    param_offload: null
    optimizer_offload: null
    offload_policy: false
algorithm:
  adv_estimator: grpo
  gamma: 1.0
  lam: 1.0
  norm_adv_by_std_in_grpo: true
  gdpo_reward_keys: []
  gdpo_reward_weights: []
  mask_truncated_responses: false
  use_kl_in_reward: false
  kl_penalty: kl
  kl_ctrl:
    type: fixed
    kl_coef: 0.001
    horizon: 10000
    target_kl: 0.1
  filter_groups:
    enable: false
    metric: null
    max_num_gen_batches: 0
    max_tied_groups: 512
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: '2.0'
    rollout_is_batch_normalize: false
    rollout_rs: null
    rollout_rs_threshold: null
    bypass_mode: false
    loss_type: ppo_clip
reward:
  custom_reward_function:
    path: reward.py
    name:
    - compute_score
    weights: []
    reward_kwargs: {}
  reward_manager:
    name: naive
  reward_model:
    enable: false
    model_path: null
    trust_remote_code: false
    weight: 1.0
    label: null
    max_length: null
    micro_batch_size_per_gpu: null
    use_dynamic_bsz: false
    forward_max_token_len_per_gpu: 8192
  reward_kwargs: {}
  overlong_buffer:
    enable: false
    len: 0
    penalty_factor: 0.0
    log: false
    max_resp_len: 20
  num_workers: 8
  max_concurrent: 256
  timeout: null
  retries: 2
  max_failure_share: 0.5
trainer:
  total_epochs: 30
  total_training_steps: 2
  critic_warmup: 0
  val_before_train: true
  val_only: false
  test_freq: -1
  logger:
  - file
  log_val_generations: 0
  project_name: verl_examples
  experiment_name: gsm8k
  default_local_dir: run
  rollout_data_dir: null
  validation_data_dir: null
  resume_mode: auto
  resume_from_path: null
  save_freq: -1
  save_minutes: 30.0
  max_actor_ckpt_to_keep: null
  max_critic_ckpt_to_keep: null
  n_gpus_per_node: null
  nnodes: 1
  max_restarts: 3
  heartbeat_timeout: 30.0
  stall_timeout: 900.0
  device: cpu
  device_memory_gb: null
  seed: 1
  dry_run: false
  max_log_prob_gap: 0.05
