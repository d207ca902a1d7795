"""Admits a family that is on no list, if our forward matches plain `transformers` on a small copy of it.

The copy has the model's own layers and options, but is narrow and random. So the check takes no weights,
and is as quick for a large model as for a small one.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from rollout.attention import ATTENTION_NAME, Backend, Scoring, number_layers
from rollout.families import FAMILIES, Family, Shape, cap_and_scale, context_length
from rollout.missing_features import has_recurrent_layers, list_missing_features
from sharding.errors import UserError, brief

_TOKENS, _VOCAB = 12, 64
# Set where the config has them. The windows are short, so that one which only a mask applies is noticed.
_SMALL = {"sliding_window": 4, "attention_chunk_size": 4, "window_size": 4, "vocab_size": _VOCAB}
_SMALL |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 16)
_SMALL |= dict.fromkeys(("n_inner", "ffn_dim"), 16) | {f"{n}_token_id": 1 for n in ("pad", "bos", "eos")}
_LARGEST = 300_000_000  # Parameters in the copy.


def family_of(config: Any, trust_remote_code: bool) -> Family:
    if getattr(config, "quantization_config", None):
        raise UserError(f"{config.name_or_path} is quantised. Use the model's full-precision checkpoint.")
    if config.model_type in FAMILIES and not getattr(config, "use_bidirectional_attention", False):
        return FAMILIES[config.model_type]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            return _checked(config, trust_remote_code)
    except Exception as error:  # It runs a model that we know nothing of.
        raise UserError(
            f"{config.name_or_path} is a {config.model_type!r} model, which is not supported: "
            f"{_explain_failure(config, error)}. Use a model of type {', '.join(FAMILIES)}."
        ) from None


class _ParityError(Exception):
    """A finding of the check, whose message is meant for the user."""


def _explain_failure(config: Any, error: Exception) -> str:
    if features := list_missing_features(config):
        return f"it needs {', and '.join(features)}"
    if isinstance(error, _ParityError):
        return str(error)
    return (
        "it needs decoder layers that accept a custom attention function, and a reduced copy of it "
        f"failed to run with ours ({type(error).__name__}: {brief(error)})"
    )


def _checked(config: Any, trust_remote_code: bool) -> Family:
    if config.get_text_config() is not config or config.is_encoder_decoder or has_recurrent_layers(config):
        raise _ParityError("it is more than a decoder of attention layers")
    context_length(config)
    small = _narrowed(config)
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(small, **options).num_parameters()
    if parameter_count > _LARGEST:
        raise _ParityError(
            f"its reduced test model has {parameter_count:,} parameters, above the limit of {_LARGEST:,}"
        )
    model = AutoModelForCausalLM.from_config(small, **options).eval()
    if extra := model.state_dict().keys() - dict(model.named_parameters(remove_duplicate=False)):
        raise _ParityError(f"it needs persistent buffers, such as {min(extra)}")
    for parameter in model.parameters():  # Many start at zero or one, where they would hide a difference.
        parameter += torch.randn_like(parameter) * (
            parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
        )
    family, ids = _described(model), torch.randint(2, _VOCAB, (2, _TOKENS))
    expected = model(ids, use_cache=False).logits.log_softmax(-1)

    model.config._attn_implementation = ATTENTION_NAME
    number_layers(model)
    # Two sequences take turns in one row, which any layer that mixes tokens by itself gets wrong.
    attention, positions = _Interleaved(Shape.of(small)), torch.arange(2 * _TOKENS) // 2
    hidden = family.hidden_states(model, ids.T.flatten(), positions, attention)
    actual = family.after_head(small, family.head(model)(hidden)).log_softmax(-1)
    if attention.layers != list(range(small.num_hidden_layers)):
        raise _ParityError("not every layer of it has attention that can be replaced")
    if not (gap := float((actual - expected.transpose(0, 1).flatten(0, 1)).abs().max())) < 1e-3:
        raise _ParityError(f"with our attention its log-probs differ from transformers' by {gap:.2g}")
    return family


def _narrowed(config: Any) -> Any:
    small, shape = copy.deepcopy(config), Shape.of(config)
    kv_heads = 2 if shape.kv_heads == shape.heads else 1
    sizes = {"hidden_size": 2 * shape.head_dim, "num_attention_heads": 2, "num_key_value_heads": kv_heads}
    sizes |= {"word_embed_proj_dim": 2 * shape.head_dim} if _same(config, "word_embed_proj_dim") else {}
    for name, value in (_SMALL | sizes).items():
        if getattr(small, name, None):
            setattr(small, name, value)
    return small


def _same(config: Any, name: str) -> bool:
    return getattr(config, name, None) == config.hidden_size


def _described(model: Any) -> Family:
    """Nothing is fused or cut, as that rests on knowing the code of a layer."""
    names = {module: name for name, module in model.named_modules()}
    body, depth = names[model.base_model], model.config.num_hidden_layers
    stack = next(m for m in model.base_model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
    embedding, layers = (names[m].removeprefix(f"{body}.") for m in (model.get_input_embeddings(), stack))
    head = names[model.get_output_embeddings()]
    return Family(body, embedding, layers, "", head, fused=(), cuts={}, after_head=cap_and_scale)


class _Interleaved(Backend):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.layers: list[int] = []
        self._shape = shape

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
        self.layers.append(layer)
        if not k.shape[1:] == v.shape[1:] == (self._shape.kv_heads, self._shape.head_dim):
            raise _ParityError("its keys and values do not have the shape that its config gives")
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
        scores = (scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores
        back = torch.arange(len(q))[:, None] - torch.arange(len(q))
        seen = (back >= 0) & (back % 2 == 0) & (back < 2 * (scoring.window or len(q)))
        scores = scores.masked_fill(~seen, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1).T
