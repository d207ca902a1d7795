# DAPO (arXiv:2503.14476): a higher upper clip, dynamic sampling and a token-level loss, with no KL.
# The overlong buffer depends on your response limit, so the recipe sets it.
defaults: [ppo_trainer, _self_]

algorithm:
  adv_estimator: grpo
  filter_groups:
    enable: true
    metric: acc
actor_rollout_ref:
  actor:
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    clip_ratio_c: 10.0
  rollout:
    n: 16
reward:
  reward_manager:
    name: dapo
trainer:
  project_name: hotbunk
  experiment_name: dapo
