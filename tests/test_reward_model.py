"""Reward models, against plain `transformers` on one chat at a time (F36)."""

import zlib

import pytest
import torch
from runs import Run, read_lines
from tiny import make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

ON = {"reward_model.enable": True, "trainer.total_training_steps": 1}
WHOLE = {"actor_rollout_ref.rollout.stop": None}  # A stop string is in the dump, but is not scored.
ALONE = {"custom_reward_function.path": None}


def make_judge(folder, family="llama", labels=1):
    """The decoder's chats end in the id that pads. The encoder has no template."""
    sizes = {"vocab_size": 272, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "pad_token_id": 0, "num_labels": labels, "initializer_range": 0.5}
    torch.manual_seed(3)
    AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **sizes)).save_pretrained(
        folder
    )
    tokenizer = make_tokenizer()
    own = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    tokenizer.chat_template = own if family == "llama" else None
    tokenizer.save_pretrained(folder)
    return folder


def plain_scores(folder, rows, last=10_000):
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    texts = [f"user: {row['input']}<|end|>assistant: {row['output']}<|end|>" for row in rows]
    hidden = [model.model(torch.tensor([tokenizer.encode(text)[-last:]])).last_hidden_state for text in texts]
    return [model.score(states[0, -1]).item() for states in hidden]


@pytest.mark.parametrize("ranks", [1, 2])
def test_alone_it_gives_the_score_of_the_last_token(tmp_path, tiny_llama, ranks):
    judge = make_judge(tmp_path / "judge")
    settings = (
        ON | ALONE | WHOLE | {"reward_model.model.path": judge, "reward_model.micro_batch_size_per_gpu": 5}
    )
    settings |= {"data.val_files": tmp_path / "train.jsonl", "trainer.validation_data_dir": tmp_path / "seen"}
    run = Run(tmp_path, tiny_llama, settings, rows=7).train_on(ranks)
    for rows in (run.rollouts(1), read_lines(tmp_path / "seen/0.jsonl")):
        assert [row["score"] for row in rows] == pytest.approx(plain_scores(judge, rows), abs=1e-4)
    assert run.metrics[1]["actor/grad_norm"] > 0 == run.metrics[1]["reward/model_cuts"]


def test_it_is_added_to_a_function_and_reads_the_end_of_what_is_too_long(tmp_path, tiny_llama):
    judge = make_judge(tmp_path / "judge")
    node = {"model_path": judge, "weight": 0.5, "max_length": 25}
    settings = ON | WHOLE | {f"reward.reward_model.{name}": value for name, value in node.items()}
    run = Run(tmp_path, tiny_llama, settings | {"algorithm.filter_groups.enable": True}).train()
    for row, score in zip(run.rollouts(1), plain_scores(judge, run.rollouts(1), 25), strict=True):
        rule = zlib.crc32(row["output"].encode()) % 100 / 100
        assert [row["score"], row["reward_model"], row["acc"]] == pytest.approx(
            [rule + score / 2, score, rule], abs=1e-4
        )
    assert run.metrics[1]["reward/model_cuts"] > 0


def test_an_encoder_reads_a_pair_of_texts_and_a_label_is_chosen(tmp_path, tiny_llama, capsys):
    judge = make_judge(tmp_path / "judge", "bert", labels=2)
    settings = ON | ALONE | WHOLE | {"reward_model.model.path": judge}
    assert Run(tmp_path, tiny_llama, settings).main() == 1
    assert "LABEL_0, LABEL_1" in capsys.readouterr().err
    run = Run(tmp_path, tiny_llama, settings | {"reward_model.label": "LABEL_1"}).train()
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(judge),
        AutoTokenizer.from_pretrained(judge),
    )
    for row in run.rollouts(1):
        exact = model(**tokenizer([row["input"]], [row["output"]], return_tensors="pt")).logits[0, 1]
        assert row["score"] == pytest.approx(exact.item(), abs=1e-4)


def test_a_model_without_a_trained_head_is_refused(tmp_path, tiny_llama, capsys):
    assert Run(tmp_path, tiny_llama, ON | {"reward_model.model.path": tiny_llama}).main() == 1
    assert "is no classifier" in capsys.readouterr().err


@pytest.mark.long
def test_a_real_cross_encoder(tmp_path, tiny_llama):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    run = Run(tmp_path, tiny_llama, ON | ALONE | WHOLE | {"reward_model.model.path": name}).train()
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    for row in run.rollouts(1):
        exact = model(**tokenizer([row["input"]], [row["output"]], return_tensors="pt")).logits
        assert row["score"] == pytest.approx(exact.item(), abs=1e-3)


def test_a_chat_that_its_template_rejects_on_one_rank_is_a_failure(tmp_path, tiny_llama):
    template = make_judge(tmp_path / "judge") / "chat_template.jinja"
    template.write_text("{{ raise_exception('no') if 'q1' in messages[0].content }}" + template.read_text())
    settings = ON | {"reward_model.model.path": template.parent, "actor_rollout_ref.rollout.n": 1}
    run = Run(tmp_path, tiny_llama, settings).train_on(2)
    [failure] = [row["failure"] for row in run.rollouts(1) if "failure" in row]
    assert "line 2 cannot be used by the reward model" in failure["detail"]


def test_rules_score_validation_where_there_are_any(tmp_path, tiny_llama):
    (tmp_path / "val.jsonl").write_text('{"prompt": "q", "data_source": "openai/gsm8k", "ground_truth": "7"}')
    settings = {
        "reward_model.model.path": make_judge(tmp_path / "judge"),
        "data.val_files": tmp_path / "val.jsonl",
    }
    metrics = Run(tmp_path, tiny_llama, ON | ALONE | settings).train().metrics
    assert metrics[0]["val-core/openai/gsm8k/acc/mean@1"] == 0 != metrics[1]["critic/score/mean"]
