#!/usr/bin/env bash
# A small model learns to use a calculator. Arguments are further overrides.
set -euo pipefail
here=$(dirname "$0")

"${PYTHON:-python}" "$here/prepare.py"
exec "${PYTHON:-python}" -m trainer.main --config-name quickstart \
    actor_rollout_ref.rollout.multi_turn.enable=true \
    "actor_rollout_ref.rollout.multi_turn.function_tool_path='$here/calculator.py'" \
    actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2 \
    "custom_reward_function.path='$here/reward.py'" \
    data.train_files=data/calculator/train.jsonl \
    data.val_files=data/calculator/val.jsonl \
    data.train_batch_size=6 \
    data.max_prompt_length=448 \
    data.max_response_length=96 \
    trainer.experiment_name=calculator \
    trainer.total_training_steps=10 \
    trainer.test_freq=10 \
    "$@"
