"""What differs between families that see or hear: how many tokens an item takes, and how it is encoded.

They use `transformers`' image and audio processors directly, as its whole processors need torchvision.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import vision_utils

from rollout.media.files import BadMedia, Kind, Media, TooLong, decode_audio, decode_image, samples_at
from rollout.media.insets import Layout
from sharding.errors import UserError, nearest
from sharding.hardware import upload

Inputs = dict[str, Tensor]


class Sense(ABC):
    kind: Kind = "image"
    frame = "{}"  # What a chat template puts around a placeholder.
    default_template: str | None = None

    def __init__(self, path: str, config: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.path, self.options, self._config, self._tokenizer = path, options, config, tokenizer
        self.placeholder: int = getattr(config, f"{self.kind}_token_id")
        self._processor = self._processor_class().from_pretrained(path, **options)
        self.settings = self._processor.to_dict()
        known = [*self.settings, "min_pixels", "max_pixels"]
        if odd := [name for name in options if name not in known]:
            raise UserError(
                f"{odd[0]} is no option of the processor. The nearest is {nearest(odd[0], known)}"
            )

    @abstractmethod
    def _processor_class(self) -> Any: ...

    @abstractmethod
    def layout(self, size: tuple[int, int]) -> Layout:
        """From the header alone, so that a prompt can be measured without decoding anything."""

    def decode(self, media: Media) -> Any:
        """As a user's code expects it."""
        return decode_image(media)

    @abstractmethod
    def prepare(self, media: Media) -> Inputs:
        """On any thread."""

    @abstractmethod
    def encode(self, body: Any, inputs: Inputs, device: torch.device) -> Tensor:
        """[features, levels, hidden] on `device`, without a host sync. `inputs` are on the host."""

    def _plain(self, count: int, patches: int, grid: tuple[int, int] | None = None) -> Layout:
        return Layout([self.placeholder] * count, np.arange(count), patches, grid)


class QwenVision(Sense):
    """Any size, in patches that are merged in squares. Qwen3-VL adds features at its first layers too."""

    frame = "<|vision_start|>{}<|vision_end|>"

    def __init__(self, path: str, config: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # A checkpoint's own would win.
        limits = {names.get(name, name): value for name, value in options.get("size", {}).items()}
        super().__init__(path, config, tokenizer, limits | {k: v for k, v in options.items() if k != "size"})

    def _processor_class(self) -> Any:
        return transformers.Qwen2VLImageProcessorPil

    def layout(self, size: tuple[int, int]) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        processor = self._processor
        side, limits = processor.patch_size * processor.merge_size, processor.size
        try:
            height, width = smart_resize(*size, side, limits.shortest_edge, limits.longest_edge)
        except ValueError:
            raise BadMedia(
                f"an image of {size[1]} x {size[0]} is too narrow for the model. Pad it."
            ) from None
        rows, columns = height // side, width // side
        return self._plain(rows * columns, rows * columns * processor.merge_size**2, (rows, columns))

    def prepare(self, media: Media) -> Inputs:
        # The processor would resize it in the same way, but after making copies at full size.
        processor = self._processor
        grid = self.layout(media.size).grid
        assert grid
        side = processor.patch_size * processor.merge_size
        image = decode_image(media).resize((grid[1] * side, grid[0] * side), processor.resample)
        return dict(processor([image], do_resize=False, return_tensors="pt"))

    def encode(self, body: Any, inputs: Inputs, device: torch.device) -> Tensor:
        encoder = body.visual
        grid = inputs["image_grid_thw"]
        pixels = upload(inputs["pixel_values"], device).to(encoder.dtype)
        output = encoder(pixels, grid_thw=grid, **_precompute_grid_inputs(encoder, grid, device))
        return torch.stack((output.pooler_output, *getattr(output, "deepstack_features", ())), dim=1)


def _precompute_grid_inputs(encoder: Any, grid: Tensor, device: torch.device) -> Inputs:
    """The indices that a Qwen-VL encoder would derive from `grid`, computed on the host and uploaded.

    The grid and the sequence boundaries stay on the host, where each attention layer reads them.
    """
    merge_size = encoder.spatial_merge_size
    inputs = {"position_ids": upload(vision_utils.get_vision_position_ids(grid, merge_size), device)}
    if hasattr(encoder, "window_size"):  # Qwen2.5-VL
        window_index, window_boundaries = vision_utils.get_vision_window_index(
            grid, merge_size, encoder.window_size, encoder.patch_size
        )
        inputs["window_index"] = upload(window_index, device)
        inputs["cu_window_seqlens"] = window_boundaries
    if hasattr(encoder, "num_grid_per_side"):  # Qwen3-VL
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            encoder.num_grid_per_side,
            mode=encoder.interpolation_mode,
            align_corners=encoder.interpolation_align_corners,
            spatial_merge_size=merge_size,
        )
        inputs["interp_indices"] = upload(indices, device)
        inputs["interp_weights"] = upload(weights, device)
    return inputs


class TiledVision(Sense):
    """SmolVLM: square tiles, each under a label, and then the whole image as one more."""

    def __init__(self, path: str, config: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        super().__init__(path, config, tokenizer, options)
        tile = self._processor.max_image_size["longest_edge"]
        self._patches = (tile // config.vision_config.patch_size) ** 2
        if self._processor.do_image_splitting and self._processor.size["longest_edge"] % tile:
            raise UserError(f"size.longest_edge must be a multiple of the tiles' {tile} pixels")

    def _processor_class(self) -> Any:
        return transformers.Idefics3ImageProcessorPil

    def layout(self, size: tuple[int, int]) -> Layout:
        _, rows, columns = self._processor.get_number_of_image_patches(*size, {})
        border, tile = (
            "<fake_token_around_image>",
            "<image>" * (self._patches // self._config.scale_factor**2),
        )
        lines = [
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + "\n" * bool(lines) + f"{border}<global-img>{tile}{border}"
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return Layout(
            ids, np.flatnonzero(np.equal(ids, self.placeholder)), (rows * columns + 1) * self._patches
        )

    def prepare(self, media: Media) -> Inputs:
        tiles = self._processor([[decode_image(media)]], do_resize=True, return_tensors="pt")
        return {"pixel_values": tiles["pixel_values"][0]}

    def encode(self, body: Any, inputs: Inputs, device: torch.device) -> Tensor:
        """Tiles have no padding. The encoder's own `forward` would sync with the host to find that out."""
        vision = body.vision_model
        tiles = upload(inputs["pixel_values"], device).to(vision.dtype)
        tile_count, _, height, width = tiles.shape
        mask_shape = (tile_count, height // vision.patch_size, width // vision.patch_size)
        patch_mask = tiles.new_ones(mask_shape, dtype=torch.bool)
        hidden = vision.embeddings(pixel_values=tiles, patch_attention_mask=patch_mask)
        hidden = vision.encoder(inputs_embeds=hidden).last_hidden_state
        return body.connector(vision.post_layernorm(hidden)).flatten(0, 1)[:, None]


class QwenAudio(Sense):
    """Whisper's encoder, which takes one window of 30 seconds and gives a feature for four frames."""

    kind: Kind = "audio"
    frame = "<|audio_bos|>{}<|audio_eos|>"

    @property
    def default_template(self) -> str:  # type: ignore[override]
        return transformers.Qwen2AudioProcessor.default_chat_template.fget(None)  # type: ignore[attr-defined]

    def _processor_class(self) -> Any:
        return transformers.WhisperFeatureExtractor

    def layout(self, size: tuple[int, int]) -> Layout:
        extractor = self._processor
        samples = samples_at(size, extractor.sampling_rate)
        count = (-(-min(samples, extractor.n_samples) // extractor.hop_length) + 1) // 4
        if samples > extractor.n_samples + extractor.sampling_rate // 10 or count < 1:  # Codecs add padding.
            raise (TooLong if count else BadMedia)(
                f"a clip lasts {size[0] / size[1]:.3f} s, but the model hears from 0.03 to "
                f"{extractor.chunk_length} s. Cut it, or set data.filter_overlong_prompts=true."
            )
        return self._plain(count, extractor.nb_max_frames // 2)

    def decode(self, media: Media) -> tuple[np.ndarray, int]:
        return decode_audio(media, self._processor.sampling_rate), self._processor.sampling_rate

    def prepare(self, media: Media) -> Inputs:
        samples, rate = self.decode(media)
        return dict(
            self._processor(samples, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
        )

    def encode(self, body: Any, inputs: Inputs, device: torch.device) -> Tensor:
        frame_mask = inputs["attention_mask"][:, ::2].bool()  # The second convolution has stride 2.
        feature_count = int(frame_mask.sum()) // 2
        # SDPA broadcasts it over heads and queries. `create_bidirectional_mask` would sync with the host.
        key_mask = None if frame_mask.all() else upload(frame_mask, device)[:, None, None]
        spectrogram = upload(inputs["input_features"], device)
        hidden = body.audio_tower(spectrogram, attention_mask=key_mask).last_hidden_state
        return body.multi_modal_projector(hidden[0, :feature_count])[:, None]
