"""Images and clips as people save them, and rows that hold them."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
from PIL import Image, ImageCms
from tiny import TEMPLATE
from tiny_media import as_file, make_sensing, picture, sound

from rollout.chat import ChatFormat
from rollout.media.files import BadMedia, decode_audio, decode_image, open_media
from rollout.model import ModelSource
from sharding.errors import UserError
from trainer.config.schema import Config
from trainer.data import load_prompts

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def seen(value):
    media = open_media("image", value)
    pixels = np.asarray(decode_image(media))
    assert (
        pixels.shape == (*media.size, 3) and open_media("image", value, header_only=True).size == media.size
    )
    return pixels.astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_a_photo_is_upright(kind, orientation, turns):
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, orientation
    file = as_file(Image.fromarray(stored), format=kind, exif=exif, quality=100)
    for value in (file, Image.open(io.BytesIO(file))):
        assert np.abs(seen(value) - np.rot90(stored, turns)).mean() < 3


def with_palette():
    image = Image.new("P", (8, 8))
    image.putpalette([0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("L", (8, 8), 128), {}, GREY),
        (Image.new("1", (8, 8), 1), {}, WHITE),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), {}, WHITE),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 127)), {}, GREY),
        (Image.new("LA", (8, 8), (0, 0)), {}, WHITE),
        (Image.new("RGB", (8, 8)), {"transparency": (0, 0, 0)}, WHITE),
        (with_palette(), {"transparency": 0}, WHITE),
        (with_palette(), {"transparency": 0, "format": "GIF"}, WHITE),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"format": "JPEG"}, RED),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"format": "TIFF"}, RED),
        (Image.new("I;16", (8, 8), 128 * 257), {}, GREY),
        (Image.new("I;16B", (8, 8), 128 * 257), {"format": "TIFF"}, GREY),
        (Image.new("F", (8, 8), 0.5), {"format": "TIFF"}, GREY),
        (Image.new("RGB", (8, 8), RED), {"icc_profile": b"damaged"}, RED),
    ],
)
def test_a_picture_has_the_colour_that_a_viewer_shows(image, options, colour):
    file = as_file(image, **options)
    for value in (file, Image.open(io.BytesIO(file))):
        assert np.abs(seen(value) - colour).max() <= 2


def test_a_colour_profile_is_applied():
    """This one has its red and blue primaries swapped."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert np.abs(seen(as_file(Image.new("RGB", (8, 8), RED), icc_profile=swapped)) - RED[::-1]).max() <= 2


def test_every_way_to_give_an_image(tmp_path):
    image, path = picture(0), tmp_path / "a b.png"
    path.write_bytes(file := as_file(image))
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    forms = [image, np.asarray(image), path, str(path), f"file://{path}", url, {"image_url": {"url": url}}]
    for value in (
        *forms,
        {"bytes": None, "path": str(path)},
        {"bytes": file, "path": "gone"},
        {"image": image},
    ):
        assert np.array_equal(seen(value), image)


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 48_000])
def test_a_tone_is_the_same_at_any_rate_and_in_any_form(rate):
    stereo = np.stack((1.5 * tone(rate), 0.5 * tone(rate)), axis=1)
    forms = [(tone(rate), rate), (stereo.T, rate), {"array": stereo.tolist(), "sampling_rate": rate}]
    forms += [((tone(rate) * 2**15).astype(np.int16), rate)]
    for kind, subtype in ("WAV", "PCM_16"), ("WAV", "PCM_24"), ("FLAC", "PCM_16"):
        forms.append(as_file(stereo, samplerate=rate, format=kind, subtype=subtype))
    for value in forms:
        heard = decode_audio(open_media("audio", value), 16_000)
        assert np.abs(heard - tone(16_000))[200:-200].max() < 2e-3


@pytest.mark.parametrize(("kind", "subtype"), [("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS")])
def test_compressed_audio(kind, subtype):
    file = as_file(tone(44_100), samplerate=44_100, format=kind, subtype=subtype)
    assert np.abs(decode_audio(open_media("audio", file), 16_000)[:8000] - tone(16_000)).mean() < 0.02


def test_a_clip_that_is_cut_short_is_found_when_it_is_decoded():
    file = as_file(sound(0), format="FLAC", subtype="PCM_16")
    with pytest.raises(BadMedia):
        decode_audio(open_media("audio", file[: len(file) // 2]), 16_000)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    families = {"image": "idefics3", "audio": "qwen2_audio"}
    return {
        k: ModelSource.open(make_sensing(tmp_path_factory.mktemp(k), f), media_limit=3)
        for k, f in families.items()
    }


@pytest.fixture
def load(tmp_path, sources, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {
        "a.png": as_file(picture(0)),
        "b.png": as_file(picture(1)),
        "a.wav": as_file(sound(0)),
    }.items():
        (tmp_path / name).write_bytes(content)

    def load(rows, kind="image", name="rows.jsonl", **data):
        if rows:
            (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        source = sources[kind]
        return load_prompts(
            Config(data={"train_files": name} | data), source.tokenizer, "train", media=source.media
        ).all()

    return load


def chat(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


def test_verls_trls_and_openais_forms_give_one_prompt(load, tmp_path):
    prompts = load(
        [
            {"prompt": [{"role": "user", "content": "<image>What?"}], "images": ["a.png"]},
            {"prompt": "<image>What?", "images": [{"path": "a.png"}]},
            {"prompt": "What?", "image": "a.png"},
            {"prompt": chat({"type": "image"}, "What?"), "images": "a.png"},
            {"prompt": chat({"type": "image", "image": "a.png"}, "What?")},
            {"prompt": chat({"type": "image_url", "image_url": {"url": "a.png"}}, "What?")},
        ]
    )
    prompts += load("prompt,images\r\nWhat?,a.png\r\nWhat?,['a.png']\r\n", name="rows.csv")
    table = datasets.Dataset.from_dict({"prompt": ["What?"], "images": [[str(tmp_path / "a.png")]]})
    table.cast_column("images", [datasets.Image()]).save_to_disk(tmp_path / "saved")
    prompts += load(None, name="saved")
    assert len(prompts) == 9
    assert len({(*p.token_ids, p.insets[0].media.key, len(p.insets)) for p in prompts}) == 1


def test_a_prompt_may_spell_the_models_own_placeholder(load):
    framed = "<|audio_bos|><|AUDIO|><|audio_eos|>"
    texts = ["Hear: <audio>", f"Hear: {framed}", f"<|user|>Hear: {framed}<|end|><|assistant|>"]
    assert (
        len({tuple(p.token_ids) for p in load([{"prompt": t, "audios": "a.wav"} for t in texts], "audio")})
        == 1
    )


def test_a_message_that_spells_a_placeholder_stays_text(sources):
    source = sources["image"]
    [ids] = ChatFormat(source.tokenizer, source.media).encode(["What does <image> do in SVG?"])
    assert source.media.sense.placeholder not in ids


def test_a_template_for_text_gets_strings(load, sources, monkeypatch):
    rows = [{"prompt": "A <image>?", "images": "a.png"}]
    [expected] = load(rows)
    monkeypatch.setattr(sources["image"].tokenizer, "chat_template", TEMPLATE)
    assert load(rows)[0].token_ids == expected.token_ids


def test_the_filter_drops_a_clip_that_is_too_long(load, tmp_path):
    for name, samples in ("padded.wav", 32_500), ("long.wav", 48_000):
        (tmp_path / name).write_bytes(as_file(np.zeros(samples)))
    rows = [{"prompt": "What?", "audio": name} for name in ("long.wav", "padded.wav")]
    [kept] = load(rows, "audio", filter_overlong_prompts=True)
    assert kept.row["audio"] == "padded.wav" and len(kept.insets[0].layout.slots) == 50


def test_a_size_wins_over_the_checkpoints_own_limit(tmp_path):
    file = make_sensing(tmp_path, "qwen2_vl") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 4096}))
    media = ModelSource.open(tmp_path, processor_options={"size": {"longest_edge": 256}}).media
    assert media.layout((100, 100)).grid == (2, 2)


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        ("image", {"images": ["gone.png"]}, "there is no file"),
        ("image", {"images": ["a.wav"]}, "a.wav cannot be used: it is damaged"),
        ("image", {"images": ["huge.png"]}, "9,000 x 9,000 pixels"),
        ("image", {"images": ["https://example.com/a.png"]}, "nothing is downloaded"),
        ("image", {"images": ["a.png"] * 4}, "limit of 3"),
        ("image", {"images": [7]}, "not a path"),
        ("image", {"images": ["a.png", "b.png"], "prompt": "<image>?"}, "1 <image> tag.*2 image"),
        ("image", {"picture": "a.png", "prompt": "<image>?"}, "0 image item.*data.image_key"),
        ("image", {"audios": ["a.wav"]}, "takes text and image"),
        ("image", {"videos": ["a.mp4"]}, "video input"),
        ("audio", {"audios": ["a.png"]}, "no known format"),
        ("audio", {"audios": ["long.wav"]}, "lasts 3.000 s"),
        ("audio", {"audios": [[0.1, 0.2, 0.3]]}, "needs its rate"),
    ],
)
def test_a_bad_file_names_its_row_at_the_start(load, tmp_path, kind, row, words):
    if "huge.png" in str(row):
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "long.wav").write_bytes(as_file(np.zeros(48_000)))
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{words}"):
        load([{"prompt": "Fine."}, {"prompt": "What?"} | row], kind)


def test_checksums_tell_pictures_apart_wherever_they_are_kept(sources, tmp_path):
    source, file = sources["image"], tmp_path / "rows.jsonl"
    for name, colour in {"a.png": RED, "b.png": GREY, "c.png": RED}.items():
        Image.new("RGB", (9, 9), colour).save(tmp_path / name)
    rows = [{"prompt": "q", "images": [str(tmp_path / f"{name}.png")]} for name in "abc"]
    file.write_text("\n".join(map(json.dumps, rows)))
    config = Config(data={"train_files": str(file)})
    a, b, c = load_prompts(config, source.tokenizer, "train", media=source.media).checksums
    assert a == c != b
