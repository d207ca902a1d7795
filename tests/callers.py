"""A tiny random model that calls tools, a scripted engine, and plain `transformers` on episodes of turns."""

from concurrent.futures import Future
from itertools import groupby, pairwise
from statistics import fmean, stdev

import pytest
import torch
from runs import A, R, Run
from tiny import END, load_plain, make_model, make_tokenizer, plain_log_probs

from rollout import Completion


def call(name, arguments="{}"):
    """In a spacing that no template would write."""
    return f'<tool_call>{{"name":"{name}","arguments":{arguments}}}</tool_call>'


ADD = call("add", '{"a":1,"b":2}')
BAD_CALLS = [call("fail"), call("hang"), call("absent"), call("add", '{"c":1}'), '<tool_call>{"name":"ad']
# Like a reasoning model's, it drops part of every reply but the last.
STRIPPING = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{{ m.content[1:] if m.role == 'assistant' else m.content }}<|end|>{% endfor %}<|assistant|>"
)


def make_caller(folder):
    """Each call is one token. A constant in the hidden state makes those, and the end, likely."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([ADD, *BAD_CALLS])
    model = load_plain(make_model(folder, vocab_size=len(tokenizer), tie_word_embeddings=False))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 30
        head = model.lm_head.weight
        head[:, 0] = 0
        head[[END, tokenizer.convert_tokens_to_ids(ADD)], 0] = 0.9
        head[-len(BAD_CALLS) :, 0] = 0.55
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_fixed_reply_model(directory, tokenizer, reply_tokens):
    """Save a model that answers any prompt with `reply_tokens`, which must differ, and then the end token."""
    size = len(tokenizer) + -len(tokenizer) % 8
    shape = {"vocab_size": len(tokenizer), "hidden_size": size, "num_hidden_layers": 1}
    model = load_plain(make_model(directory, tie_word_embeddings=False, **shape))
    reply_ids = [*tokenizer.convert_tokens_to_ids(reply_tokens), END]
    next_ids = dict(pairwise(reply_ids))
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(len(tokenizer), size))
        model.lm_head.weight.zero_()
        for token_id in range(len(tokenizer)):
            model.lm_head.weight[next_ids.get(token_id, reply_ids[0]), token_id] = 10
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def turn_run(folder, model, files, settings, **options):
    """One step of plain gradient descent. `files` maps keys under rollout to the text of their file."""
    folder.mkdir(exist_ok=True)
    paths = {}
    for key, text in files.items():
        paths[f"{R}.{key}"] = folder / (key.replace(".", "_") + (".yaml" if "config" in key else ".py"))
        paths[f"{R}.{key}"].write_text(text)
    usual = {"data.max_prompt_length": 1200, "data.max_response_length": 500, f"{R}.stop": None}
    return one_step(folder, model, usual | paths | settings, **options)


def one_step(folder, model, settings=None, **options):
    """Of plain gradient descent."""
    usual = {"trainer.total_training_steps": 1, f"{A}.optim.optimizer": "SGD", f"{A}.optim.lr": 0.1}
    usual |= {f"{A}.optim.clip_grad": 1e9, f"{A}.optim.weight_decay": 0}
    return Run(folder, model, usual | (settings or {}), **options)


def episodes_of(rows):
    return [list(own) for _, own in groupby(rows, key=lambda row: (row["uid"], row.get("episode", id(row))))]


def assert_trained_as_sampled(run, model=None, log_probs=None, trained=None):
    """F19, F20, F27: each row alone gives the recorded log-probs, and GRPO over whole episodes the step."""
    model, terms = model or load_plain(run.model), []
    log_probs = log_probs or (lambda row: plain_log_probs(model, row["prompt_ids"], row["response_ids"]))
    rows = [row for row in run.rollouts(1) if row.get("failure", {}).get("blame") != "system"]
    for _, group in groupby(episodes_of(rows), key=lambda own: own[0]["uid"]):
        episodes = list(group)
        scores = [own[0]["score"] for own in episodes]
        for own, score in zip(episodes, scores, strict=True):
            advantage = (score - fmean(scores)) / (stdev(scores) + 1e-6) if len(scores) > 1 else 0
            for row in own:
                mask = torch.tensor(row["response_mask"]).bool()
                exact, recorded = log_probs(row)[mask], torch.tensor(row["log_probs"])[mask]
                assert recorded.tolist() == pytest.approx(exact.tolist(), abs=2e-4)
                terms.append(-advantage * exact)
    torch.cat(terms).mean().backward()
    after = (trained or type(model).from_pretrained(run.output / "huggingface")).state_dict()
    expected = {name: 0 * p if p.grad is None else -0.1 * p.grad for name, p in model.named_parameters()}
    whole = torch.cat([step.flatten() for step in expected.values()]).norm()
    for name, weight in model.named_parameters():
        error = (after[name] - weight - expected[name]).norm()
        assert error < 5e-3 * expected[name].norm() + 1e-4 * whole, name


class Script:
    """An engine whose replies are given, as lists of ids."""

    def __init__(self, *replies, tokenizer=None, end_ids=(END,)):
        self.replies = list(replies)
        self.requests = []
        self._tokenizer = tokenizer or make_tokenizer()
        self._end_ids = end_ids

    def submit(self, request):
        self.requests.append(request)
        ids, ticket = self.replies.pop(0)[: request.params.max_tokens], Future()
        text, reason = (
            self._tokenizer.decode(ids, skip_special_tokens=True),
            "stop" if ids[-1] in (*self._end_ids, *request.params.stop_token_ids) else "length",
        )
        ticket.set_result([Completion(ids, [-1.0] * len(ids), [0.0] * len(ids), text, reason, 0)])
        return ticket

    def abort(self, ticket):
        pass
