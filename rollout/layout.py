"""Which part of the model each rank of a replica holds. Works on the config and meta tensors alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollout.families import Family, Shape
from rollout.model import ModelSource
from sharding.errors import UserError
from sharding.pipeline import Elsewhere, Inlet, Replica
from sharding.tensor import portion, share_lookup, sum_output
from sharding.world import Team


@dataclass
class Share:
    """What this rank has of one parameter. One that only other ranks hold stays on the meta device."""

    parameter: Tensor
    shape: torch.Size  # Of the whole, as it is sent.
    flipped: bool = False  # It is sent transposed.
    dim: int = 0
    spans: Sequence[range] = ()  # Of the whole along `dim`. They lie end to end here. Empty is all.

    def keep(self, dim: int, spans: Sequence[range]) -> None:
        self.dim, self.spans = 1 - dim if self.flipped else dim, spans
        self.parameter.data = self.parameter.data.narrow(dim, 0, sum(map(len, spans)))

    def overlaps(self, rows: Tensor, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Given the whole's rows from `first` on: each part of the slot that they fill, and its values."""
        spans, whole = (
            self.spans or [range(self.shape[0])],
            self.parameter.T if self.flipped else self.parameter,
        )
        for span, slot in zip(spans, whole.split(list(map(len, spans)), self.dim), strict=True):
            if self.dim:
                yield slot[first : first + len(rows)], rows.narrow(self.dim, span.start, len(span))
            else:
                shift = first - span.start
                low = max(shift, 0)
                high = max(low, min(shift + len(rows), len(slot)))
                yield slot[low:high], rows[low - shift : high - shift]


def check_degrees(source: ModelSource, tensor: int, pipeline: int) -> None:
    layers, heads, kv_heads, *_ = source.shape
    if tensor * pipeline > 1 and not source.family.is_listed:
        raise UserError(
            f"A {source.config.model_type!r} model cannot be split over the ranks of an engine. "
            "Set tensor_model_parallel_size and pipeline_model_parallel_size to 1."
        )
    valid = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)]
    if tensor not in valid:
        raise UserError(
            f"{source.path} has {heads} attention heads and {kv_heads} KV heads, which {tensor} ranks cannot "
            f"share equally. Set tensor_model_parallel_size to one of {', '.join(map(str, valid))}."
        )
    if not 1 <= pipeline <= layers:
        raise UserError(
            f"{source.path} has {layers} layers, which cannot fill {pipeline} stages. "
            f"Set pipeline_model_parallel_size to a number from 1 to {layers}."
        )


def engine_parameters(source: ModelSource, tensor: int, pipeline: int) -> int:
    """How many the fullest rank holds. It is in the first stage or the last."""
    counts = []
    for stage in {0, pipeline - 1}:
        model = source.skeleton(torch.float32)
        cut(model, source.family, _imagined(tensor, pipeline, stage))
        counts.append(sum(parameter.numel() for parameter in model.parameters()))
    return max(counts)


def kv_bytes_per_token(source: ModelSource, dtype: torch.dtype, tensor: int, pipeline: int) -> int:
    """On the fullest rank."""
    return 2 * math.prod(kv_shape(source, _imagined(tensor, pipeline, 0))) * dtype.itemsize


def _imagined(tensor: int, pipeline: int, stage: int) -> Replica:
    return Replica(Team(), Team(0, (0,) * tensor), Team(pipeline - 1 - stage, (0,) * pipeline))


def kv_shape(source: ModelSource, replica: Replica) -> tuple[int, int, int]:
    """This rank's layers, KV heads and head size."""
    shape = source.shape
    own_layers = portion(shape.layers, replica.stage, replica.pipeline.size)
    return len(own_layers), max(1, shape.kv_heads // replica.tensor.size), shape.head_dim


def cut(model: Any, family: Family, replica: Replica) -> dict[str, Share]:
    """Shrink a skeleton to this rank's part. Returns a share for each name in the whole model."""
    shapes, flipped = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False)}, set()
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):  # GPT-2's linear layer, whose weight is [inputs, outputs].
            model.set_submodule(
                name, nn.Linear(module.nx, module.nf, device="meta", dtype=module.weight.dtype)
            )
            flipped.add(f"{name}.weight")
    shares = {id(p): Share(p, shapes[name], name in flipped) for name, p in model.named_parameters()}
    named = {name: shares[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
    if replica.tensor.size > 1:
        _cut_widths(model, family, replica.tensor, shares)
    _cut_depth(model, family, replica)
    return named


def _cut_widths(model: Any, family: Family, team: Team, shares: dict[int, Share]) -> None:
    shape = Shape.of(model.config)
    own = shape._replace(heads=shape.heads // team.size, kv_heads=max(1, shape.kv_heads // team.size))

    def spans(length: int, units: Sequence[str]) -> Iterator[range]:
        start = 0
        for unit in units:
            size = length // len(units) if unit == "mlp" else getattr(shape, unit) * shape.head_dim
            span = portion(size, team.rank, team.size)
            if unit == "kv_heads":  # Neighbours repeat a head where there are too few.
                first = shape.kv_heads * team.rank // team.size
                span = range(first * shape.head_dim, (first + own.kv_heads) * shape.head_dim)
            yield range(start + span.start, start + span.stop)
            start += size

    for layer in family.layers(model):
        for name, parameter in layer.named_parameters():
            if name in family.cuts:
                dim, units = family.cuts[name]
                shares[id(parameter)].keep(dim, list(spans(parameter.shape[dim], units)))
        for name in () if team.is_first else family.summed:
            layer.get_submodule(name).bias = None  # The sum over the team must count it once.
        family.after_cut(layer, own, team)
    ends = model.get_submodule(family.embedding_name), family.head(model)
    for key in {id(parameter) for module in ends for parameter in module.parameters()}:
        shares[key].keep(0, [portion(shape.vocab, team.rank, team.size)])


def _cut_depth(model: Any, family: Family, replica: Replica) -> None:
    layers = family.layers(model)
    own = portion(len(layers), replica.stage, replica.pipeline.size)
    others = [f"{family.layers_name}.{index}" for index in range(len(layers)) if index not in own]
    if not replica.is_last_stage:
        others += [f"{family.body_name}.{family.norm}", family.head_name]
    if not _reads_media(model.config, family, own.start):
        others += family.encoder_names
    for name in others:
        model.set_submodule(name, Elsewhere())
    if replica.stage > 0:
        inlet = Inlet(replica.pipeline)
        model.set_submodule(family.embedding_name, inlet)
        model.set_submodule(f"{family.layers_name}.{own.start - 1}", inlet)
    for module in model.modules():
        if hasattr(module, "layer_number"):  # It indexes this rank's KV cache.
            module.layer_number = module.layer_number - own.start


def _reads_media(config: Any, family: Family, first_layer: int) -> bool:
    """Whether a stage needs features. Each rank that does has the whole encoder."""
    deeper = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ())
    return bool(family.sense) and first_layer < max(1, len(deeper))


def connect(model: Any, family: Family, replica: Replica) -> None:
    """Add the sums over the tensor team. Comes last, as fusing replaces the projections."""
    team = replica.tensor
    if team.size == 1:
        return
    if replica.stage == 0:
        rows = portion(Shape.of(model.config).vocab, team.rank, team.size)
        share_lookup(model.get_submodule(family.embedding_name), rows, team)
    for layer in family.layers(model):
        for name in () if isinstance(layer, Elsewhere) else family.summed:
            sum_output(layer.get_submodule(name), team)
