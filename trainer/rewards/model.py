"""A sequence classifier as a reward. It takes its turn on the device while the engine sleeps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rollout.chat import ChatFormat
from rollout.media.parts import text_of
from rollout.model import locate, reading
from sharding.errors import UserError
from sharding.hardware import is_out_of_memory, release_cached_memory
from sharding.world import World
from trainer.config.schema import RewardModelConfig
from trainer.records import Episode, Grade, Group, Prompt

_KEY = "reward.reward_model"


class RewardModel:
    """Every rank has all of it, and scores a share of the episodes."""

    def __init__(self, node: RewardModelConfig, alone: bool) -> None:
        """No weights are read until `load`. If it is `alone`, there is no reward function."""
        self._node, self.alone, self._path = node, alone, locate(node.model_path or "")
        self._options: dict[str, Any] = {"trust_remote_code": node.trust_remote_code}
        with reading("reward model", self._path):
            self._config = AutoConfig.from_pretrained(self._path, **self._options)
            self._tokenizer = AutoTokenizer.from_pretrained(
                self._path, truncation_side="left", **self._options
            )
        self._output = self._choose_output()
        context = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        self._longest = min(filter(None, (node.max_length, context, self._tokenizer.model_max_length)))
        self._tokens = node.forward_max_token_len_per_gpu  # In a forward. It shrinks if memory runs out.
        self.cut = 0  # Episodes that were too long, until someone resets it.

    def _choose_output(self) -> int:
        labels, label = list(self._config.id2label.values()), self._node.label
        if not any(
            "Classification" in name or "Reward" in name for name in self._config.architectures or [""]
        ):
            raise UserError(
                f"{self._path} is no classifier. Give one with a trained head as {_KEY}.model_path."
            )
        if label not in labels and (label or len(labels) > 1):
            raise UserError(f"Set {_KEY}.label to the output of {self._path} to reward: {', '.join(labels)}.")
        return labels.index(label) if label else 0

    def parameters(self) -> int:
        with torch.device("meta"), reading("reward model", self._path):
            return AutoModelForSequenceClassification.from_config(
                self._config, **self._options
            ).num_parameters()

    def load(self, world: World, dtype: torch.dtype) -> None:
        self._world, self._dtype = world, dtype
        with reading("reward model", self._path):
            loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                self._path, dtype="auto", output_loading_info=True, **self._options
            )
            self.model, report = loaded
            if report["missing_keys"]:
                raise OSError(f"it lacks {min(report['missing_keys'])}")
        # In 16 bits, scores that differ would tie.
        self._head = [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]
        self._head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())

    def add_scores(self, groups: list[Group]) -> list[Group]:
        """All ranks must call this together. An episode that failed stays as it is."""
        world = self._world
        asked = [(group.prompt, e) for group in groups for e in group.answers if not e.grade.failure]
        mine, encoded = list[float | str](), {}
        for at, (prompt, episode) in enumerate(asked[world.rank :: world.size]):
            try:
                encoded[at] = self._encode(prompt, episode)
                mine.append(0.0)
            except UserError as error:  # Raised on one rank, it would leave the others waiting.
                mine.append(f"{prompt.origin} cannot be used by the reward model: {error}")
        with self._resident():
            for at, score in zip(encoded, self._score(list(encoded.values())), strict=True):
                mine[at] = score
        shares = world.gather((mine, sum(len(row["input_ids"]) >= self._longest for row in encoded.values())))
        self.cut += sum(cut for _, cut in shares)
        scores = (shares[number % world.size][0][number // world.size] for number in range(len(asked)))
        return [
            group.graded(
                [e.grade if e.grade.failure else self._add(e.grade, next(scores)) for e in group.answers]
            )
            for group in groups
        ]

    def _add(self, grade: Grade, score: float | str) -> Grade:
        if isinstance(score, str):
            return Grade.failed("response", score)
        if not abs(score) < torch.inf:
            return Grade.failed("response", f"The reward model gave {score}.")
        term = self._node.weight * score
        totals = {
            name: grade.extras[name] + term
            for name in ("score", *["acc"] * self.alone)
            if name in grade.extras
        }
        return replace(
            grade, reward=grade.reward + term, extras=grade.extras | totals | {"reward_model": score}
        )

    def _encode(self, prompt: Prompt, episode: Episode) -> dict[str, list[int]]:
        """In its own chat template, or as a pair of texts. If that is too long, the start is left out."""
        chat = [message | {"content": text_of(message)} for message in episode.answer().chat(prompt)]
        if self._tokenizer.chat_template:
            texts = [ChatFormat(self._tokenizer).render(chat, add_generation_prompt=False)]
        else:
            texts = ["\n".join(message["content"] for message in chat[:-1]), chat[-1]["content"]]
        options = {"add_special_tokens": len(texts) > 1, "truncation": True, "max_length": self._longest}
        # As a batch, because alone an empty reply counts as none.
        batch = self._tokenizer(*([text] for text in texts), **options)
        return {name: rows[0] for name, rows in batch.items()}

    @contextmanager
    def _resident(self) -> Iterator[None]:
        device, head = self._world.device, set(self._head.parameters())
        at_rest = [(tensor, tensor.data) for tensor in chain(self.model.parameters(), self.model.buffers())]
        try:
            for tensor, data in at_rest:
                is_weight = isinstance(tensor, nn.Parameter)
                tensor.data = data.to(
                    device, torch.float32 if tensor in head else self._dtype if is_weight else None
                )
            yield
        finally:
            for tensor, data in at_rest:
                tensor.data = data
            release_cached_memory(device)

    def _score(self, rows: Sequence[dict[str, list[int]]]) -> list[float]:
        """Longest first, so that a batch needs little padding."""
        order = sorted(range(len(rows)), key=lambda at: -len(rows[at]["input_ids"]))
        scores: dict[int, float] = {}
        while len(scores) < len(rows):
            self._world.progress()
            done, node = len(scores), self._node
            width = len(rows[order[done]]["input_ids"])
            most = None if node.use_dynamic_bsz else node.micro_batch_size_per_gpu
            part = order[done : done + max(1, min(self._tokens // width, most or len(rows)))]
            try:
                scores |= zip(part, self._forward([rows[at] for at in part], width), strict=True)
            except (RuntimeError, MemoryError) as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
                self._tokens = width * len(part) // 2
        return [scores[at] for at in range(len(rows))]

    @torch.no_grad()
    def _forward(self, rows: list[dict[str, list[int]]], width: int) -> list[float]:
        """A decoder scores its last token that is not padding, so no row may end in the id that pads."""
        ends, text = {row["input_ids"][-1] for row in rows}, self.model.config.get_text_config()
        usual = getattr(self._config.get_text_config(), "pad_token_id", None)
        pad = next(i for i in (usual, *range(len(rows) + 1)) if i is not None and i not in ends)
        self.model.config.pad_token_id = text.pad_token_id = pad
        inputs = {
            name: torch.tensor(
                [row[name] + [pad * (name == "input_ids")] * (width - len(row[name])) for row in rows]
            )
            for name in rows[0]
        }
        logits = self.model(**{name: x.to(self._world.device) for name, x in inputs.items()}).logits
        return logits[:, self._output].tolist()
