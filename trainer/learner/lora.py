"""LoRA (arXiv:2106.09685). `peft` builds the layers. The engine and exports get merged weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollout.compiler import has_experts
from rollout.model import locate, reading
from sharding.errors import UserError
from sharding.sync import Rows
from trainer.config.schema import Checkpoint

_NAME = "default"
_VARIANTS = "use_dora lora_bias modules_to_save target_parameters trainable_token_indices layer_replication"
_VARIANTS += " alora_invocation_tokens use_qalora"


class Lora:
    """The adapters that the config's `node` asks for, or those of a folder."""

    def __init__(self, node: Checkpoint, key: str) -> None:
        try:
            import peft
        except ImportError:
            raise UserError("LoRA needs the peft library. Run `pip install 'hotbunk[lora]'`.") from None
        self._peft, self._key, self._base = peft, key, node.path
        self._path = node.lora_adapter_path and locate(node.lora_adapter_path, "adapter_config.json")
        self._config: Any
        if self._path:
            self._config = self._read(self._path, node.lora_rank)
        else:
            targets, others = node.target_modules, node.exclude_modules
            self._config = peft.LoraConfig(
                r=node.lora_rank, lora_alpha=node.lora_alpha, target_modules=targets, exclude_modules=others
            )

    def _read(self, path: str, rank: int) -> Any:
        with reading("adapter", path):
            config: Any = self._peft.PeftConfig.from_pretrained(path)
        variants = [name for name in _VARIANTS.split() if getattr(config, name, None)]
        # Some ways to start an adapter change the base weights too.
        if not isinstance(config, self._peft.LoraConfig) or config.bias != "none":
            variants.append("another method, or trained biases")
        elif config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
            variants.append(f"init_lora_weights={config.init_lora_weights}")
        if variants:
            raise UserError(
                f"The adapter in {path} uses {variants[0]}, and only plain LoRA can be continued. "
                f"Merge it into its model, and give that as {self._key}.path."
            )
        if Path(path).resolve() == Path(self._base, "lora_adapter").expanduser().resolve():
            raise UserError(
                f"{self._base} has its adapter merged in, which would apply twice. Set {self._key}.path to "
                f"{config.base_model_name_or_path}, or remove lora_adapter_path."
            )
        if rank not in (0, config.r):
            raise UserError(
                f"The adapter in {path} has rank {config.r}. Remove {self._key}.lora_rank={rank}."
            )
        config.inference_mode, config.init_lora_weights = False, True
        return config

    def inject(self, model: Any, spared: tuple[str, ...]) -> None:
        """Adds adapters on the meta device, outside the `spared` modules, and freezes all else."""
        from peft.tuners.tuners_utils import check_target_module_exists

        config, prefixes = deepcopy(self._config), tuple(f"{name}." for name in spared)
        config.target_modules = ".*" if config.target_modules == "all-linear" else config.target_modules
        linears = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and not f"{name}.".startswith(prefixes)
        }
        targets = {name for name in linears if check_target_module_exists(config, name)}
        wanted = () if isinstance(config.target_modules, str) or self._path else config.target_modules
        absent = [name for name in wanted if not any(f".{other}".endswith(f".{name}") for other in linears)]
        if absent or not targets:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linears}))
            raise UserError(
                f"{self._key}.target_modules: no adapter can go on "
                f"{min(absent, default=self._config.target_modules)}. Use all-linear, or choose from {known}."
                + " Experts get none."
                * has_experts(model.config)
            )
        config.target_modules, config.exclude_modules = targets, None
        config.layers_to_transform = config.layers_pattern = None
        config.fan_in_fan_out = any(isinstance(linears[name], Conv1D) for name in targets)
        self._saved = deepcopy(config)
        self._peft.inject_adapter_in_model(config, model, _NAME, low_cpu_mem_usage=True)
        for layer in adapted_layers(model).values():
            layer.forward = partial(_forward, layer)
        model.eval()

    def first_weights(self, model: nn.Module, seed: int) -> dict[str, Tensor]:
        """The same on every rank. B starts at zero, so that the model starts as its base."""
        shapes = {name: p.shape for name, p in model.named_parameters() if ".lora_" in name}
        if not self._path:
            generator = torch.Generator().manual_seed(seed)
            return {
                name: nn.init.kaiming_uniform_(torch.empty(shape), math.sqrt(5), generator=generator)
                if ".lora_A." in name
                else torch.zeros(shape)
                for name, shape in shapes.items()
            }
        with reading("adapter", self._path):
            stored = self._peft.load_peft_weights(self._path, device="cpu")
            wanted = {_stored_name(name): shape for name, shape in shapes.items()}
            if odd := wanted.items() ^ {name: weight.shape for name, weight in stored.items()}.items():
                raise OSError(f"it does not suit the trained layers of {self._base} at {min(odd)[0]}")
        return {name: stored[_stored_name(name)] for name in shapes}

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """For `PeftModel.from_pretrained`."""
        self._saved.base_model_name_or_path = self._base
        self._saved.save_pretrained(folder)
        save_file(
            {_stored_name(name): x for name, x in weights.items()}, folder / "adapter_model.safetensors"
        )


def _stored_name(name: str) -> str:
    return f"base_model.model.{name.replace(f'.{_NAME}.', '.')}"


def plain_name(name: str) -> str:
    """Of a base weight, in the model without adapters."""
    return name.replace(".base_layer.", ".")


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """By their scale. peft's own switch changes which parameters need gradients, which FSDP remembers."""
    layers = adapted_layers(model).values()
    for layer in layers:
        layer.set_scale(_NAME, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1)


def merged(name: str, base: Tensor | Rows, layer: Any, adapters: Mapping[str, Tensor]) -> Tensor | Rows:
    """A new tensor of the adapters' type, for the layer of that `name`. The base is only read."""
    down, up = (adapters[f"{name}.lora_{side}.{_NAME}.weight"] for side in "AB")
    left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
    values, first = base if isinstance(base, Rows) else (base, 0)
    total = torch.addmm(values.to(left), left[first : first + len(values)], right, alpha=layer.scaling[_NAME])
    return Rows(total, first) if isinstance(base, Rows) else total


def _forward(layer: Any, x: Tensor) -> Tensor:
    base = layer.base_layer
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
    return _AsMerged.apply(x, weight, base.bias, down, up, layer.scaling[_NAME])


class _AsMerged(torch.autograd.Function):
    """LoRA's gradient, but the output of the merged weight, which is what the engine samples with.

    In 16 bits, merging rounds every weight anew. That alone doubles the gap between their log-probs.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight, down, up)
        ctx.scale = scale
        return F.linear(x, torch.addmm(weight, up, down, alpha=scale), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, down, up = ctx.saved_tensors
        rows, slopes = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        inner = slopes @ up * ctx.scale
        of_x = (slopes @ weight).addmm_(inner, down).view(x.shape) if ctx.needs_input_grad[0] else None
        return of_x, None, None, inner.T @ rows, slopes.T @ (rows @ down.T * ctx.scale), None
