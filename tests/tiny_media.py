"""Tiny random models that see or hear, files for them, and plain `transformers` as their reference."""

import io

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from tiny import END, make_tokenizer, roughen
from transformers import AutoConfig, AutoTokenizer

QWEN_VL = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
SENSING = [*QWEN_VL, "idefics3", "qwen2_audio"]
_SPECIAL = {
    "idefics3": ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    "qwen2_audio": ("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "<|spare|>"),
    "qwen": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
}
# Like that of the first SmolVLM, it reads only lists of parts.
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'ITEM' }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def make_sensing(folder, family, seed=0, callers=()):
    """Its head favours the placeholder (F24), and any `callers`, which become tokens."""
    tokenizer, special = make_tokenizer(), _SPECIAL.get(family, _SPECIAL["qwen"])
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    tokenizer.add_tokens(list(callers))
    item = special[0] if family == "idefics3" else special[1] + special[0] + special[2]
    tokenizer.chat_template = _TEMPLATE.replace("ITEM", item)
    ids = tokenizer.convert_tokens_to_ids(list(special))
    text = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    text |= {"bos_token_id": None, "eos_token_id": END, "pad_token_id": END, "max_position_embeddings": 4096}
    fields, processor = {"idefics3": _smolvlm, "qwen2_audio": _audio}.get(family, _qwen_vl)(family, text, ids)
    config = AutoConfig.for_model(family, **fields, tie_word_embeddings=False, initializer_range=0.2)
    torch.manual_seed(seed)
    model = roughen(architecture(config)(config))
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 1.5
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[ids[0], END, *tokenizer.convert_tokens_to_ids(list(callers))], 0] = 1.5
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def _qwen_vl(family, text, ids):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 16, "hidden_size": 32}
    else:
        vision |= {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl":
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        text, rope = text | {"head_dim": 16}, rope | {"mrope_interleaved": True}
    names = ("image", "vision_start", "vision_end", "video")
    fields = {f"{name}_token_id": number for name, number in zip(names, ids, strict=True)}
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=2048)
    return fields | {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}, processor


def _smolvlm(_, text, ids):
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
    fields = {"text_config": text | {"model_type": "llama"}, "vision_config": vision, "scale_factor": 2}
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return fields | {"image_token_id": ids[0], "pad_token_id": END}, transformers.Idefics3ImageProcessorPil(
        **sizes
    )


def _audio(_, text, ids):
    """It hears two seconds."""
    audio = {"num_mel_bins": 16, "d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2}
    audio |= {"encoder_ffn_dim": 24, "max_source_positions": 100, "initializer_range": 0.2}
    fields = {
        "text_config": text | {"model_type": "qwen2"},
        "audio_config": audio,
        "audio_token_index": ids[0],
    }
    return fields, transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)


def architecture(config):
    return getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))


def picture(seed):
    """Of a size and content that follow the seed."""
    random = np.random.default_rng(seed)
    return Image.fromarray(random.integers(0, 256, (*random.integers(9, 50, 2), 3), dtype=np.uint8))


def sound(seed):
    random = np.random.default_rng(seed)
    time = np.arange(random.integers(2000, 12_000)) / 16_000
    return (0.3 * np.sin(time * random.uniform(500, 20_000)) + 0.01 * random.normal(size=len(time))).astype(
        "f"
    )


def item(family, seed):
    return sound(seed) if family == "qwen2_audio" else picture(seed)


def as_file(value, **options):
    file = io.BytesIO()
    if isinstance(value, np.ndarray):
        soundfile.write(file, value, **{"samplerate": 16_000, "format": "WAV", "subtype": "FLOAT"} | options)
    else:
        value.save(file, **{"format": "PNG"} | options)
    return file.getvalue()


class Plain:
    """The model's own forward, on inputs from its own processor."""

    def __init__(self, folder):
        self.config, self.tokenizer = (
            AutoConfig.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder),
        )
        self.model = architecture(self.config).from_pretrained(folder, dtype=torch.float32)
        self.family = self.config.model_type
        self.kind = "audio" if self.family == "qwen2_audio" else "image"
        if self.kind == "audio":
            extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
            self.processor = transformers.Qwen2AudioProcessor(extractor, self.tokenizer)
            self.model.model.audio_tower.embed_positions.requires_grad_(False)
        elif self.family == "idefics3":
            images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
            self.processor = transformers.Idefics3Processor(
                images, self.tokenizer, self.model.model.image_seq_len
            )
        else:  # The whole processor needs torchvision.
            self.images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)

    def text(self, question, count):
        parts = [*[{"type": self.kind}] * count, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": parts}]
        return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    def inputs(self, text, items):
        """The prompt's ids, and the model's other inputs."""
        if not items:
            return self.tokenizer.encode(text, add_special_tokens=False), {}
        if self.family in QWEN_VL:
            inputs, parts = dict(self.images(items, return_tensors="pt")), text.split("<|image_pad|>")
            pads = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
            return self.tokenizer.encode(
                "".join(a + b for a, b in zip(parts, [*pads, ""], strict=True))
            ), inputs
        given = {"audio": items, "sampling_rate": 16_000} if self.kind == "audio" else {"images": [items]}
        inputs = dict(self.processor(text=[text], return_tensors="pt", **given))
        del inputs["attention_mask"]
        return inputs.pop("input_ids")[0].tolist(), inputs

    def log_probs(self, prompt_ids, response_ids, items):
        ids, inputs = (
            torch.tensor([[*prompt_ids, *response_ids]]),
            self.inputs(self.text("", len(items)), items)[1],
        )
        if items and self.family in QWEN_VL:
            inputs["mm_token_type_ids"] = (ids == self.config.image_token_id).int()
        self.model.model.rope_deltas = None
        logits = self.model(input_ids=ids, **inputs, use_cache=False).logits[0, len(prompt_ids) - 1 : -1]
        return logits.log_softmax(dim=1).gather(1, ids[0, len(prompt_ids) :, None])[:, 0]
