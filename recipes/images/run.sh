#!/usr/bin/env bash
# SmolVLM learns a rule about pictures. SHUFFLE=1 runs the control. Arguments are further overrides.
set -euo pipefail
here=$(dirname "$0")
name=images${SHUFFLE:+-shuffled}

"${PYTHON:-python}" "$here/prepare.py" --output "data/$name" ${SHUFFLE:+--shuffle-images}
exec "${PYTHON:-python}" -m trainer.main --config-name quickstart \
    actor_rollout_ref.model.path=HuggingFaceTB/SmolVLM-256M-Instruct \
    actor_rollout_ref.actor.freeze_vision_tower=true \
    actor_rollout_ref.actor.optim.lr=1.5e-5 \
    actor_rollout_ref.actor.optim.lr_scheduler_type=cosine \
    actor_rollout_ref.actor.optim.lr_warmup_steps=4 \
    actor_rollout_ref.actor.entropy_coeff=0.05 \
    actor_rollout_ref.rollout.n=16 \
    "custom_reward_function.path='$here/reward.py'" \
    "data.train_files=data/$name/train.jsonl" \
    "data.val_files=data/$name/val.jsonl" \
    data.mm_processor_kwargs.do_image_splitting=false \
    data.mm_processor_kwargs.max_image_size.longest_edge=256 \
    data.shuffle=false \
    data.train_batch_size=16 \
    data.max_prompt_length=96 \
    data.max_response_length=1 \
    "trainer.experiment_name=$name" \
    trainer.total_training_steps=30 \
    trainer.test_freq=30 \
    "$@"
