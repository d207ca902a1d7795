#!/usr/bin/env bash
# An agent with two tries at the quickstart's sums. Arguments are further overrides.
set -euo pipefail
here=$(dirname "$0")

exec "${PYTHON:-python}" -m trainer.main --config-name quickstart \
    "actor_rollout_ref.rollout.agent.path='$here/agent.py'" \
    custom_reward_function.path=null \
    data.max_response_length=64 \
    trainer.experiment_name=agent \
    "$@"
