#!/usr/bin/env bash
# The quickstart, with adapters in the place of full training. Arguments are further overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m trainer.main --config-name quickstart \
    actor_rollout_ref.model.lora_rank=8 \
    actor_rollout_ref.actor.optim.lr=4e-4 \
    trainer.experiment_name=lora \
    "$@"
