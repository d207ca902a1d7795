"""One image or clip as the bytes of a file. Opening reads its header, and decoding comes later."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rollout.media.memory_budget import DECODE_BUDGET
from sharding.errors import UserError, brief

Kind = Literal["image", "audio"]

MOST_BYTES = 256 << 20
MOST_PIXELS = 8192 * 8192
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # Others may run a program.
_SOURCES = ("bytes", "image", "audio", "image_url", "audio_url", "input_audio", "url", "path")
_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_ORIENTATION = 0x0112
_DECODE_BYTES_PER_PIXEL = 16  # Pillow stores 4, and conversion holds up to four images at once.
_DECODE_BYTES_PER_SAMPLE = 16  # The float32 sample, the mean over channels, and its resampled copies.


class BadMedia(UserError):
    """An image or clip cannot be used. Only what holds it is affected."""


class TooLong(BadMedia):
    pass


@dataclass(frozen=True)
class Media:
    kind: Kind
    size: tuple[int, int]  # Height and width as a viewer shows them, or samples and their rate.
    key: bytes  # A digest of `data`.
    data: bytes = field(repr=False, compare=False)


def open_media(kind: Kind, value: Any, *, header_only: bool = False) -> Media:
    """From a path, a data URL, bytes, a PIL image, an array, or a dict that holds one of those."""
    with _blaming(kind, value):
        source = _source(value)
        if isinstance(source, bytes | Path):
            _check_byte_count(len(source) if isinstance(source, bytes) else source.stat().st_size)
            source = source.read_bytes() if isinstance(source, Path) and not header_only else source
        else:
            source = _image_file(source, header_only) if kind == "image" else _audio_file(source)
        size = (_image_size if kind == "image" else _audio_size)(source)
    data = b"" if header_only else source
    return Media(kind, size, hashlib.blake2b(data, digest_size=16).digest(), data)


def estimate_decode_bytes(media: Media) -> int:
    """The peak memory of decoding `media`, from its header."""
    if media.kind == "image":
        return _DECODE_BYTES_PER_PIXEL * media.size[0] * media.size[1]
    import soundfile

    with _blaming("audio", None):
        channel_count = soundfile.info(io.BytesIO(media.data)).channels
    return _DECODE_BYTES_PER_SAMPLE * media.size[0] * channel_count


def decode_image(media: Media) -> Any:
    reservation = DECODE_BUDGET.reserve(estimate_decode_bytes(media))
    with reservation, _blaming("image", None), _open_image(media.data) as image:
        return _as_viewed(image)


def decode_audio(media: Media, rate: int) -> np.ndarray:
    """Mono, with exactly `samples_at` samples."""
    with DECODE_BUDGET.reserve(estimate_decode_bytes(media)):
        return _read_mono_samples(media, rate)


def _read_mono_samples(media: Media, rate: int) -> np.ndarray:
    import soundfile
    import soxr

    with _blaming("audio", None):
        samples, own_rate = soundfile.read(io.BytesIO(media.data), dtype="float32", always_2d=True)
        # An MP3's header only estimates its length.
        if len(samples) < 0.9 * media.size[0] or not np.isfinite(samples).all():
            raise ValueError("it is cut short, or holds numbers that are not finite")
    mono, wanted = samples.mean(axis=1), samples_at(media.size, rate)
    mono = (mono if own_rate == rate else soxr.resample(mono, own_rate, rate))[:wanted]
    return np.pad(mono, (0, wanted - len(mono)))


def samples_at(size: tuple[int, int], rate: int) -> int:
    return -(-size[0] * rate // size[1])


@contextmanager
def _blaming(kind: Kind, value: Any) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise UserError("Images and audio need more packages. Run `pip install 'hotbunk[media]'`.") from None
    except Exception as error:  # Each decoder has its own.
        path = value.get("path") if isinstance(value, Mapping) else value
        name = f" {path}" * (isinstance(path, str | os.PathLike) and not str(path).startswith("data:"))
        unknown = type(error).__name__ in ("UnidentifiedImageError", "LibsndfileError")
        cause = "it is damaged, or in no known format" if unknown else brief(error)
        raise BadMedia(f"the {kind}{name[:200]} cannot be used: {cause}. Replace or remove it.") from None


def _source(value: Any) -> Any:
    """Bytes, a path, or what is decoded already."""
    if isinstance(value, Mapping):
        if options := [key for key in _SIZES if value.get(key) is not None]:
            raise ValueError(f"{options[0]} cannot be set for one image. Use data.mm_processor_kwargs")
        if value.get("array") is not None:
            return value["array"], value.get("sampling_rate")
        if isinstance(value.get("data"), str):
            return _decode_base64(value["data"])
        if not (keys := [key for key in _SOURCES if value.get(key) is not None]):
            raise ValueError(f"it has none of the keys {', '.join(_SOURCES)}")
        return _source(value[keys[0]])
    if isinstance(value, str | os.PathLike):
        text = str(value)
        if text.startswith("data:"):
            prefix = re.match(r"data:.*?;base64,", text)
            return _decode_base64(text, prefix.end()) if prefix else b""
        if text.startswith(("http://", "https://")):
            raise ValueError("nothing is downloaded. Give the file")
        if not (path := Path(text.removeprefix("file://")).expanduser()).is_file():
            raise ValueError(f"there is no file {path.absolute()}")
        return path
    return bytes(value) if isinstance(value, bytearray) else value


def _decode_base64(text: str, start: int = 0) -> bytes:
    ignored_count = sum(text.count(character, start) for character in "\r\n =")
    _check_byte_count((len(text) - start - ignored_count) * 3 // 4)
    return base64.b64decode(text[start:])


def _check_byte_count(byte_count: int) -> None:
    if byte_count > MOST_BYTES:
        raise ValueError(f"it has {byte_count:,} bytes, over the limit of {MOST_BYTES:,}")


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"it has {width:,} x {height:,} pixels, over the limit of {MOST_PIXELS:,}")


def _check_sample_count(frame_count: int, channel_count: int) -> None:
    if 4 * frame_count * channel_count > MOST_BYTES:
        raise ValueError(
            f"it has {frame_count:,} samples in {channel_count} channel(s), "
            f"over the limit of {MOST_BYTES // 4:,} in all"
        )


def _open_image(source: bytes | Path) -> Any:
    from PIL import Image

    Image.init()
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:  # Its message gives Pillow's own limit, which is higher.
        raise ValueError(f"its pixel count is over the limit of {MOST_PIXELS:,}") from None


def _image_size(source: Any) -> tuple[int, int]:
    if isinstance(source, bytes | Path):
        with _open_image(source) as image:
            return _image_size(image)
    width, height = source.size
    _check_pixel_count(width, height)
    # Asking a PNG that has shown none would decode it. A TIFF's size is given as turned already.
    has_exif = source.format != "TIFF" and (source.format != "PNG" or "exif" in source.info)
    return (
        (width, height)
        if has_exif and source.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
        else (height, width)
    )


def _image_file(image: Any, header_only: bool) -> Any:
    from PIL import Image

    if not isinstance(image, Image.Image):
        if not hasattr(image, "__array__"):
            raise ValueError(f"it is {image!r:.60}, and not a path, bytes, a PIL image or an array")
        pixels = np.asarray(image)
        if pixels.ndim > 1:
            _check_pixel_count(pixels.shape[1], pixels.shape[0])
        image = Image.fromarray(pixels)
    if header_only:
        return image
    file = io.BytesIO()
    with DECODE_BUDGET.reserve(_DECODE_BYTES_PER_PIXEL * image.width * image.height):
        _as_viewed(image).save(file, "PNG", compress_level=1, icc_profile=None, exif=b"")
    return file.getvalue()


def _as_viewed(image: Any) -> Any:
    """Upright, in 8-bit sRGB, and on white where it is transparent."""
    from PIL import Image, ImageCms, ImageOps

    _image_size(image)
    turns = image.format != "PNG" or "exif" in image.info
    profile = image.info.get("icc_profile")
    if turns:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip them at 255.
        levels = np.array(image, dtype=np.float32)
        whites = {"F": (1, 255), "I": (255,)}.get(image.mode, ())  # These two modes have no fixed range.
        white = next((level for level in whites if levels.max() <= level), 65535)
        levels *= 255 / white
        levels.round(out=levels).clip(0, 255, out=levels)
        image = Image.fromarray(levels.astype(np.uint8))
        del levels
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = image.convert(image.mode if image.mode in ("L", "CMYK") else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers pass over a profile that does not suit the image.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image, mask=alpha)  # It converts to RGB only if the mode differs.
    return shown


def _audio_size(source: bytes | Path) -> tuple[int, int]:
    import soundfile

    info = soundfile.info(io.BytesIO(source) if isinstance(source, bytes) else source)
    _check_sample_count(info.frames, info.channels)
    return info.frames, info.samplerate


def _audio_file(pair: Any) -> bytes:
    import soundfile

    if not (isinstance(pair, tuple | list) and len(pair) == 2 and np.ndim(pair[0]) and pair[1]):
        raise ValueError('an array needs its rate, as in {"array": ..., "sampling_rate": 16000}')
    samples, file = np.asarray(pair[0]), io.BytesIO()
    _check_sample_count(max(samples.shape), min(samples.shape) if samples.ndim > 1 else 1)
    if samples.dtype.kind != "f":
        if samples.dtype != np.int32 and (samples.dtype.kind != "i" or np.abs(samples).max() > 2**15):
            raise ValueError("its samples must be floats, or 16- or 32-bit PCM")
        samples = samples / 2 ** (31 if samples.dtype == np.int32 else 15)
    samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
    soundfile.write(file, samples.astype(np.float32), int(pair[1]), "FLOAT", format="AU")  # WAV has a date.
    return file.getvalue()
