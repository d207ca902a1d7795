"""Everything that differs between model families. The models themselves are `transformers`' own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from rollout.attention import Backend
from rollout.media.insets import Features
from rollout.media.senses import QwenAudio, QwenVision, Sense, TiledVision
from sharding.pipeline import Elsewhere
from sharding.tensor import share_norm
from sharding.world import Team


class Shape(NamedTuple):
    """Of the language model."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    mlp: int  # With experts, over those that a token uses.
    vocab: int

    @classmethod
    def of(cls, config: Any) -> Self:
        text = config.get_text_config()

        def given(*names: str) -> Any:
            return next(filter(None, (getattr(text, name, None) for name in names)), 0)

        heads, hidden = text.num_attention_heads, text.hidden_size
        routed = given("moe_intermediate_size", "intermediate_size") * given("num_experts_per_tok")
        mlp = routed or given("intermediate_size", "n_inner") or 4 * hidden
        kv_heads, head_dim = given("num_key_value_heads") or heads, given("head_dim") or hidden // heads
        return cls(text.num_hidden_layers, heads, kv_heads, head_dim, hidden, mlp, text.vocab_size)


# How tensor parallelism cuts a layer's parameters: the dimension, and what lies along it from end to end.
Cuts = Mapping[str, tuple[int, tuple[str, ...]]]


def _outputs(module: str, *units: str) -> dict[str, Any]:
    return {f"{module}.weight": (0, units), f"{module}.bias": (0, units)}


def _inputs(module: str, unit: str) -> dict[str, Any]:
    return {f"{module}.weight": (1, (unit,))}


_QKV = "heads", "kv_heads", "kv_heads"
_LLAMA_CUTS = {
    **_outputs("self_attn.q_proj", "heads"),
    **_outputs("self_attn.k_proj", "kv_heads"),
    **_outputs("self_attn.v_proj", "kv_heads"),
    **_inputs("self_attn.o_proj", "heads"),
    **_outputs("mlp.gate_proj", "mlp"),
    **_outputs("mlp.up_proj", "mlp"),
    **_inputs("mlp.down_proj", "mlp"),
}


@dataclass(frozen=True)
class Family:
    """The defaults describe a Llama-like decoder. Names in a layer that it does not have are passed over."""

    body_name: str = "model"  # The language model. The next three are inside it.
    embedding: str = "embed_tokens"
    stack: str = "layers"
    norm: str = "norm"
    head_name: str = "lm_head"
    # Projections of one input inside a layer, in the order that the layer calls them.
    fused: tuple[tuple[str, ...], ...] = (
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("mlp.gate_proj", "mlp.up_proj"),
    )
    cuts: Cuts = field(default_factory=_LLAMA_CUTS.copy)  # Empty for a family on no list.
    summed: tuple[str, ...] = ("self_attn.o_proj", "mlp.down_proj")  # Over the ranks that share a layer.
    after_cut: Callable[[Any, Shape, Team], None] = lambda layer, own, team: None
    # A cap or scale that the model applies to the head's output: (config, logits) -> logits.
    after_head: Callable[[Any, Tensor], Tensor] = lambda config, logits: logits
    router: str | None = None  # In a layer. It returns logits, weights and the chosen experts.
    sense: type[Sense] | None = None
    encoder_names: tuple[str, ...] = ()
    rotary_axes: int = 1
    # Pass `inputs_embeds` to a body that searches `input_ids` for padding, which is a host sync.
    passes_embeddings: bool = False

    @property
    def is_listed(self) -> bool:
        return bool(self.cuts)

    @property
    def embedding_name(self) -> str:
        return f"{self.body_name}.{self.embedding}"

    @property
    def layers_name(self) -> str:
        return f"{self.body_name}.{self.stack}"

    def layers(self, model: nn.Module) -> list[Any]:
        return list(model.get_submodule(self.layers_name).children())

    def head(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.head_name)

    def encoders(self, model: nn.Module) -> list[nn.Module]:
        return list(map(model.get_submodule, self.encoder_names))

    def routers(self, model: nn.Module) -> list[nn.Module | None]:
        """One for each layer."""
        return [dict(layer.named_modules()).get(self.router) for layer in self.layers(model)]

    def hidden_states(
        self,
        model: nn.Module,
        token_ids: Tensor,
        positions: Tensor,
        attention: Backend,
        media: Features | None = None,
    ) -> Tensor:
        """What the head reads, [T, hidden], for T tokens in one row. `positions` are [T] or [3, T]."""
        inputs = self._make_inputs(model, token_ids, media)
        with self._add_deepstack_features(model, media) if media else nullcontext():
            output = model.get_submodule(self.body_name)(
                **inputs, position_ids=positions.unsqueeze(-2), use_cache=False, attention=attention
            )
        return output.last_hidden_state.squeeze(0)

    def _make_inputs(self, model: nn.Module, token_ids: Tensor, media: Features | None) -> dict[str, Tensor]:
        if not media and not self.passes_embeddings:
            return {"input_ids": token_ids[None]}
        embedded = model.get_submodule(self.embedding_name)(token_ids[None])
        if media:
            features = media.values[:, 0].to(embedded.dtype)
            embedded = embedded.index_copy(1, media.rows, features[None])
        return {"inputs_embeds": embedded}

    @contextmanager
    def _add_deepstack_features(self, model: nn.Module, media: Features) -> Iterator[None]:
        """Inside, level `i + 1` of the features is added to the output of layer `i`, as in Qwen3-VL.

        The model's own `deepstack_visual_embeds` selects rows with a boolean mask, which is a host sync.
        """
        levels = media.values.unbind(1)[1:]
        with ExitStack() as hooks:
            for layer, features in zip(self.layers(model), levels, strict=False):
                if not isinstance(layer, Elsewhere):
                    hook = partial(_add_features_to_output, media.rows, features)
                    hooks.enter_context(layer.register_forward_hook(hook))
            yield


def _add_features_to_output(
    rows: Tensor, features: Tensor, _layer: Any, _args: Any, hidden: Tensor
) -> Tensor:
    return hidden.index_add(1, rows, features[None].to(hidden.dtype))


def context_length(config: Any) -> int:
    """The longest sequence whose log-probs do not depend on its neighbours in a batch.

    Past the original context, long-context rotary scaling follows the batch's longest sequence.
    The same goes for dynamic scaling, whose original context is `max_position_embeddings`.
    """
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "yarn":
        stretched = rope["original_max_position_embeddings"] * (rope.get("factor") or 1)
        return max(int(stretched), config.max_position_embeddings)
    return int(config.max_position_embeddings)


def cap_and_scale(config: Any, logits: Tensor) -> Tensor:
    config = config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    logits = logits if scale == 1 else logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return (logits / cap).tanh() * cap if cap else logits


def _narrow_gpt2(layer: Any, own: Shape, _: Team) -> None:
    layer.attn.split_size = own.heads * own.head_dim


def _narrow_phi3(layer: Any, own: Shape, _: Team) -> None:
    attention = layer.self_attn
    attention.config, attention.num_key_value_heads = copy(attention.config), own.kv_heads
    attention.config.num_attention_heads = own.heads


def _narrow_olmo2(layer: Any, _: Shape, team: Team) -> None:
    for norm in (layer.self_attn.q_norm, layer.self_attn.k_norm):  # They span all the heads.
        share_norm(norm, team)


_GEMMA = Family(after_head=cap_and_scale)
_QWEN_VL = Family("model.language_model", sense=QwenVision, encoder_names=("model.visual",), rotary_axes=3)
_SMOLVLM = Family(
    "model.text_model", sense=TiledVision, encoder_names=("model.vision_model", "model.connector")
)

FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Family()),
    "qwen3_moe": Family(
        cuts=_LLAMA_CUTS
        | {"mlp.experts.gate_up_proj": (1, ("mlp", "mlp")), "mlp.experts.down_proj": (2, ("mlp",))},
        summed=("self_attn.o_proj", "mlp"),
        router="mlp.gate",
    ),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    # Its images attend in both directions, which our attention does not. So it reads text only.
    "gemma3": Family(
        "model.language_model", encoder_names=("model.vision_tower", "model.multi_modal_projector")
    ),
    "phi3": Family(
        cuts=_LLAMA_CUTS | _outputs("self_attn.qkv_proj", *_QKV) | _outputs("mlp.gate_up_proj", "mlp", "mlp"),
        after_cut=_narrow_phi3,
    ),
    "olmo2": Family(
        cuts=_LLAMA_CUTS | _outputs("self_attn.q_norm", "heads") | _outputs("self_attn.k_norm", "kv_heads"),
        after_cut=_narrow_olmo2,
    ),
    "gpt2": Family(
        *("transformer", "wte", "h", "ln_f"),
        cuts=_outputs("attn.c_attn", *_QKV)
        | _inputs("attn.c_proj", "heads")
        | _outputs("mlp.c_fc", "mlp")
        | _inputs("mlp.c_proj", "mlp"),
        summed=("attn.c_proj", "mlp.c_proj"),
        after_cut=_narrow_gpt2,
        passes_embeddings=True,
    ),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), _QWEN_VL),
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    "qwen2_audio": replace(
        _QWEN_VL,
        sense=QwenAudio,
        encoder_names=("model.audio_tower", "model.multi_modal_projector"),
        rotary_axes=1,
    ),
}
