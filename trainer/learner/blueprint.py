"""Which parameters one of a run's models has, and which of them learn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.model import ModelSource
from trainer.learner.lora import Lora, plain_name


@dataclass(frozen=True)
class Blueprint:
    source: ModelSource
    learns: bool = True
    value_head: bool = False
    frozen_encoders: bool = False
    lora: Lora | None = None

    def skeleton(self, frozen_dtype: torch.dtype) -> Any:
        """On the meta device. What learns is in fp32."""
        family = self.source.family
        model = self.source.skeleton(torch.float32, value_head=self.value_head)
        frozen = family.encoder_names if self.frozen_encoders or not family.sense else ()
        if self.lora:
            self.lora.inject(model, (family.head_name, "score", *frozen))
        if self.value_head:
            model.score.requires_grad_(True)
        for name in frozen if self.learns else ("",):
            model.get_submodule(name).requires_grad_(False)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else frozen_dtype)
        return model

    def weights(self, model: Any, seed: int) -> dict[str, Tensor]:
        adapters = self.lora.first_weights(model, seed) if self.lora else {}
        return self.source.mapped_weights(value_head=self.value_head) | adapters


def select_frozen_weights(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `weights` whose parameters in `model` do not learn."""
    names = [plain_name(name) for name, parameter in model.named_parameters() if not parameter.requires_grad]
    return {name: weights[name] for name in names}
