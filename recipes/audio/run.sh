#!/usr/bin/env bash
# DAPO on Qwen2-Audio-7B, for four GPUs of 80 GB. Arguments are further overrides.
set -euo pipefail
here=$(dirname "$0")

"${PYTHON:-python}" "$here/prepare.py"
exec "${PYTHON:-python}" -m trainer.main --config-name dapo \
    actor_rollout_ref.model.path=Qwen/Qwen2-Audio-7B-Instruct \
    actor_rollout_ref.actor.freeze_vision_tower=true \
    actor_rollout_ref.actor.ppo_mini_batch_size=8 \
    actor_rollout_ref.rollout.n=8 \
    'custom_reward_function.path=${shipped:quickstart/reward.py}' \
    data.train_files=data/audio/train.jsonl \
    data.val_files=data/audio/val.jsonl \
    data.train_batch_size=32 \
    data.max_prompt_length=256 \
    data.max_response_length=128 \
    trainer.experiment_name=audio \
    trainer.n_gpus_per_node=4 \
    trainer.total_epochs=4 \
    trainer.test_freq=10 \
    "$@"
