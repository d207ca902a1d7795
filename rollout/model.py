"""A checkpoint on disk or on the hub: its config and tokenizer at once, its weights on demand."""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    GenerationConfig,
    ProcessorMixin,
)
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from rollout.admission import family_of
from rollout.attention import ATTENTION_NAME, number_layers
from rollout.families import FAMILIES, Family, Shape, context_length
from sharding.errors import UserError, brief, nearest
from sharding.pipeline import Elsewhere

if TYPE_CHECKING:
    from rollout.media.reader import Reader

MEDIA_LIMIT = 64  # Images or clips in a prompt, unless the user says otherwise.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class ModelSource:
    path: str
    config: Any
    tokenizer: Any
    family: Family
    files: dict[str, str]  # The text of those that an export copies. Of the first, only end ids are used.
    media: "Reader | None" = None
    trust_remote_code: bool = False

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        tokenizer_path: str | None = None,
        override_config: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        processor_options: Mapping[str, Any] | None = None,
        media_limit: int | None = None,
    ) -> Self:
        """Read everything but the weights."""
        path = locate(path)
        _check_is_full_model(path)
        with reading("model", path):
            config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
            if (
                trust_remote_code and config.model_type in FAMILIES
            ):  # A checkpoint's copy predates our attention.
                config = AutoConfig.from_pretrained(path, trust_remote_code=False)
            names = GENERATION_CONFIG_NAME, *(_PROCESSOR_FILES if config.sub_configs else ())
            found = {n: cached_file(path, n, _raise_exceptions_for_missing_entries=False) for n in names}
            files = {name: Path(file).read_text(encoding="utf-8") for name, file in found.items() if file}
            json.loads(files.get(GENERATION_CONFIG_NAME) or "{}")
        config = _patched(config, override_config) if override_config else config
        family = family_of(config, trust_remote_code)
        tokenizer_path = locate(tokenizer_path or path)
        with reading("tokenizer", tokenizer_path):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer_path, trust_remote_code=trust_remote_code)
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
                raise OSError("it has no vocabulary")
        limit = MEDIA_LIMIT if media_limit is None else media_limit
        media = _reader(path, config, tokenizer, family, processor_options or {}, limit)
        return cls(path, config, tokenizer, family, files, media, trust_remote_code and not family.is_listed)

    @property
    def shape(self) -> Shape:
        return Shape.of(self.config)

    @property
    def eos_ids(self) -> frozenset[int]:
        """Every id that the generation config, the model config or the tokenizer calls an end."""
        named = [json.loads(self.files.get(GENERATION_CONFIG_NAME) or "{}").get("eos_token_id")]
        named += [getattr(x, "eos_token_id", None) for x in (self.config, self.config.get_text_config())]
        named += [self.tokenizer.eos_token_id]
        return frozenset(
            i for ids in named for i in (ids if isinstance(ids, list) else [ids]) if i is not None
        )

    @property
    def unsampled_ids(self) -> list[int]:
        """Rows of the output head that no token stands for, and the placeholders of media."""
        placeholders = {
            getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")
        }
        return sorted(
            set(range(self.shape.vocab)) - (set(self.tokenizer.get_vocab().values()) - placeholders)
        )

    @property
    def context_length(self) -> int:
        return context_length(self.config)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype or self.config.get_text_config().dtype or torch.float32

    def mapped_weights(self, *, value_head: bool = False) -> dict[str, Tensor]:
        """By module name, in the type stored. They are mapped from the files, and cost memory only as read.

        A value head, `score`, replaces the output head. It starts at zero if the checkpoint has none.
        """
        head = f"{self.family.head_name}." if value_head else ()
        weights, extra = self._load(self._architecture(), optional=head)
        if value_head and "score.weight" in extra:
            kind = (
                AutoModelForTokenClassification
                if "score.bias" in extra
                else AutoModelForSequenceClassification
            )
            weights, _ = self._load(kind, optional=(), num_labels=1)
        zeros = {"score.weight": torch.zeros(1, self.shape.hidden), "score.bias": torch.zeros(1)}
        return (zeros if value_head else {}) | weights

    def _load(self, kind: Any, optional: Any, **fields: Any) -> tuple[dict[str, Tensor], set[str]]:
        """Also gives the files' names that `kind` has no use for. Those under `optional` may lack."""
        config = copy.deepcopy(self.config)
        # Any other type than the files' own would round the weights, and copy them all.
        config.update(fields | {"dtype": None})
        with reading("weights", self.path):
            model, report = kind.from_pretrained(
                self.path,
                config=config,
                dtype="auto",
                generation_config=GenerationConfig(),  # The checkpoint's is unused, and may be invalid.
                ignore_mismatched_sizes=True,  # Refused below, by name.
                output_loading_info=True,
                trust_remote_code=self.trust_remote_code,
            )
            absent = set(report["missing_keys"])  # transformers fills them with noise.
            if missing := [name for name in sorted(absent) if not name.startswith(optional)]:
                raise OSError(f"it lacks {', '.join(missing[:3])}")
            if report["mismatched_keys"]:
                name, stored, wanted = min(report["mismatched_keys"])
                raise OSError(f"{name} has shape {tuple(stored)}, but the config asks for {tuple(wanted)}")
        weights = {
            name: parameter.detach() for name, parameter in model.named_parameters() if name not in absent
        }
        return weights, set(report["unexpected_keys"])

    def skeleton(self, dtype: torch.dtype, *, value_head: bool = False) -> Any:
        """The model with its parameters on the meta device. Rotary tables and other buffers are real."""

        def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
            return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

        config, kind = copy.deepcopy(self.config), self._architecture()
        # Encoders attend in both directions, and keep torch's attention.
        attention: Any = dict.fromkeys(("", *config.sub_configs), "sdpa") | {"text_config": ATTENTION_NAME}
        options = {"attn_implementation": attention if self.family.encoder_names else ATTENTION_NAME}
        with register_module_parameter_registration_hook(to_meta):
            if kind is AutoModelForCausalLM:
                model = kind.from_config(
                    config, dtype=dtype, trust_remote_code=self.trust_remote_code, **options
                )
            else:
                model = kind._from_config(config, dtype=dtype, **options)
            if value_head:
                model.set_submodule(self.family.head_name, Elsewhere())
                model.score = nn.Linear(self.shape.hidden, 1, dtype=dtype)
        number_layers(model.get_submodule(self.family.body_name))
        for module in model.modules():
            # These would ask the device for the longest position in every forward, which no graph can
            # capture. Within `context_length` they never change their tables.
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"
        return model.eval()

    def _architecture(self) -> Any:
        if not self.family.encoder_names:
            return AutoModelForCausalLM
        return getattr(transformers, type(self.config).__name__.replace("Config", "ForConditionalGeneration"))

    def export(self, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """Write `weights` as a checkpoint like this one, in its type and with its ties."""
        model = self.skeleton(self.stored_dtype)
        for name, tensor in weights:
            fill(model.get_parameter(name), tensor.to("cpu", self.stored_dtype))
        # transformers refuses to save many a generation config that it agreed to load.
        model.generation_config = type(model.generation_config)()
        model.save_pretrained(folder)
        (folder / GENERATION_CONFIG_NAME).unlink(missing_ok=True)
        for name, text in self.files.items():
            (folder / name).write_text(text, encoding="utf-8")
        self.tokenizer.save_pretrained(folder)


def _reader(
    path: str, config: Any, tokenizer: Any, family: Family, options: Mapping[str, Any], limit: int
) -> "Reader | None":
    """It also gives the tokenizer the processor's chat template, which is the one that knows of media."""
    if not family.sense:
        return None
    if not all(map(find_spec, ("cachetools", "PIL"))):
        raise UserError(f"{path} takes images or audio. Run `pip install 'hotbunk[media]'`.")
    from rollout.media.reader import Reader

    with reading("processor", path):
        sense = family.sense(path, config, tokenizer, options)
        template = ProcessorMixin.get_processor_dict(path)[0].get("chat_template") or sense.default_template
    tokenizer.chat_template = template or tokenizer.chat_template
    return Reader(sense, tokenizer, limit)


def fill(parameter: Tensor, data: Tensor) -> None:
    """Give a meta parameter its storage. It stays the same object, so ties survive."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, requires_grad=False))


def locate(path: str | os.PathLike[str], file: str = "config.json") -> str:
    local = Path(path).expanduser()
    if local.is_dir():
        return str(local)
    if local.exists() or str(path).startswith(("/", ".", "~")) or str(path).count("/") > 1:
        raise UserError(
            f"There is no model folder at {path}. Give a folder that holds {file}, "
            "or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return str(path)


def _check_is_full_model(path: str) -> None:
    """Raise UserError for the other things that a run writes: checkpoints, run directories and adapters."""
    directory = Path(path)
    if directory.is_dir() and not (directory / CONFIG_NAME).exists():
        for checkpoint in (directory, directory.resolve().parent):
            if (checkpoint / "checkpoint.json").exists() and not (directory / ADAPTER_CONFIG_NAME).exists():
                raise UserError(
                    f"{path} is a training checkpoint, not a model. To continue from it, keep the original "
                    f"model and set trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}. "
                    "To start from its weights, use the run's huggingface directory."
                )
        if (directory / "actor").is_dir():
            raise UserError(
                f"{path} is a checkpoint of verl's, not a model. Merge it with verl's model merger, and "
                "use the result. trainer.resume_from_path takes only hotbunk's own checkpoints."
            )
        if (directory / "huggingface" / CONFIG_NAME).exists():
            raise UserError(f"{path} holds no model itself. Use {directory / 'huggingface'}.")
    with reading("model", path):
        adapter_config = cached_file(path, ADAPTER_CONFIG_NAME, _raise_exceptions_for_missing_entries=False)
        if adapter_config is None:
            return
        base_model = json.loads(Path(adapter_config).read_bytes()).get("base_model_name_or_path")
    raise UserError(
        f"{path} holds a LoRA adapter ({ADAPTER_CONFIG_NAME}). To train it further, use its base model "
        f"({base_model or 'not recorded'}) and set actor_rollout_ref.model.lora_adapter_path={path}. "
        "If the directory also holds merged weights, move the adapter's files out of it to use those."
    )


@contextmanager
def reading(what: str, path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers, the hub client and safetensors share no base class.
        raise UserError(
            f"Cannot load the {what} from {path}: {brief(error)}. {_get_remedy(error)}"
        ) from error


def _get_remedy(error: BaseException | None) -> str:
    """transformers wraps the hub's errors, and puts its own advice on lines that `brief` drops."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            return "Accept its terms on its hub page, and log in with `hf auth login` or set HF_TOKEN."
        if isinstance(error, RepositoryNotFoundError):
            return "Check the name. If the model is private, log in with `hf auth login` or set HF_TOKEN."
        error = error.__cause__
    return "Check the name, and that the checkpoint is complete and within reach."


def _patched(config: Any, changes: Mapping[str, Any]) -> Any:
    """Rebuilt rather than assigned to, so that the fields derived from a changed one follow it."""
    fields, rope = config.to_dict(), getattr(config, "rope_parameters", None) or {}
    if "text_config" in config.sub_configs:  # What the whole lacks is meant for its language model.
        inner = {name: value for name, value in changes.items() if not hasattr(config, name)}
        changes = {name: value for name, value in changes.items() if name not in inner}
        changes |= {"text_config": inner | changes.get("text_config", {})}
    if changes.keys() & {"num_hidden_layers", "use_sliding_window", "max_window_layers"}:
        fields.pop("layer_types", None)  # Derived from those, but only when it is absent.
    for name, value in changes.items():
        if not hasattr(config, name) and name not in rope:
            raise UserError(
                f"override_config.{name} is not a field of this model's config. "
                f"The nearest is {nearest(name, fields) or 'none'}."
            )
        if name in config.sub_configs:
            fields[name] = _patched(getattr(config, name), value).to_dict()
        elif name in rope:
            fields["rope_parameters"][name] = value
        elif name in ("rope_scaling", "rope_parameters"):
            scaling = {("rope_type" if key == "type" else key): v for key, v in (value or {}).items()}
            fields["rope_parameters"] |= scaling or {"rope_type": "default"}
        else:
            fields[name] = value
    with reading("model with override_config", config.name_or_path):
        return type(config).from_dict(fields)
