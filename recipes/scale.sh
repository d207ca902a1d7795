# Sourced by a recipe once it has set `config`, `published` and `cpu`. Runs it at the chosen SCALE.
python=${PYTHON:-python}

case ${SCALE:-published} in
published)
    exec "$python" -m trainer.main --config-name "$config" "${published[@]}" "$@"
    ;;
cpu)
    # The quickstart's task and model, under the recipe's algorithm.
    exec "$python" -m trainer.main --config-name "$config" \
        'data.train_files=${shipped:quickstart/train.jsonl}' \
        'data.val_files=${shipped:quickstart/val.jsonl}' \
        data.max_prompt_length=64 \
        data.max_response_length=16 \
        'custom_reward_function.path=${shipped:quickstart/reward.py}' \
        actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
        "trainer.experiment_name=$config-cpu" \
        trainer.device=cpu \
        trainer.test_freq=100 \
        "${cpu[@]}" "$@"
    ;;
*)
    echo "SCALE is '$SCALE', but must be published or cpu." >&2
    exit 1
    ;;
esac
