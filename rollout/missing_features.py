"""Names the feature that an unsupported architecture needs, from its config alone."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

_RECURRENT_LAYER_TYPES = {"linear_attention", "hybrid", "conv", "mamba", "recurrent"}
_RECURRENT_MODEL_FIELDS = ("state_size", "rescale_every", "lru_width", "mamba_d_state")
_ALIBI_MODEL_TYPES = ("bloom", "mpt")
_SINK_MODEL_TYPES = ("gpt_oss",)


def has_recurrent_layers(config: Any) -> bool:
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    return not _RECURRENT_LAYER_TYPES.isdisjoint(layer_types)


def list_missing_features(config: Any) -> list[str]:
    """The features in `config` that the engine or the trainer lacks. It may be empty for any model."""
    text_config = config.get_text_config()
    fields = text_config.to_dict()  # Attribute access raises for a field that varies by layer.
    is_recurrent = has_recurrent_layers(config) or any(map(fields.get, _RECURRENT_MODEL_FIELDS))
    is_used_by_feature = {
        "an encoder-decoder architecture": config.is_encoder_decoder,
        "an image or audio encoder without a registered adapter": (
            text_config is not config and not config.is_encoder_decoder
        ),
        "recurrent or linear attention layers": is_recurrent,
        "multi-head latent attention": fields.get("kv_lora_rank"),
        "attention sinks": config.model_type in _SINK_MODEL_TYPES,
        "ALiBi position biases": config.model_type in _ALIBI_MODEL_TYPES or fields.get("alibi"),
        "bidirectional attention": (
            fields.get("use_bidirectional_attention")
            or (fields.get("is_decoder") is False and config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES)
        ),
        "chunked attention": "chunked_attention" in (fields.get("layer_types") or ()),
        "per-layer input embeddings": fields.get("hidden_size_per_layer_input"),
        "a KV cache shared between layers": fields.get("num_kv_shared_layers"),
    }
    return [feature for feature, is_used in is_used_by_feature.items() if is_used]
