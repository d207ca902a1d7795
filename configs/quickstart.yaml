# A small model learns to answer sums briefly and correctly.
defaults: [ppo_trainer, _self_]

data:
  train_files: ${shipped:quickstart/train.jsonl}
  val_files: ${shipped:quickstart/val.jsonl}
  train_batch_size: 8
  max_prompt_length: 64
  max_response_length: 16
custom_reward_function:
  path: ${shipped:quickstart/reward.py}
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    use_torch_compile: false  # Twelve steps would not earn the compile time back.
    optim:
      lr: 4e-5
  rollout:
    n: 8
    enforce_eager: true
trainer:
  project_name: hotbunk
  experiment_name: quickstart
  total_training_steps: 12
  test_freq: 12
