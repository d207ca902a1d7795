"""The timed parts on two layers. They give the first profiles, and warm the compile caches for the rest."""

from dataclasses import replace

from gpu import decode, training
from gpu.bench import Bench

_LAYER_COUNT = {"num_hidden_layers": 2}


def profile_step(bench: Bench) -> None:
    sizes = bench.sizes
    workload = sizes.step._replace(prompts=sizes.step.prompts // 4, new_tokens=sizes.step.new_tokens // 4)
    sizes = replace(sizes, trained=sizes.trained | _LAYER_COUNT, step=workload)
    training.step(replace(bench, sizes=sizes))


def profile_decode(bench: Bench) -> None:
    sizes = bench.sizes
    sizes = replace(sizes, trained=sizes.trained | _LAYER_COUNT, served=sizes.served | _LAYER_COUNT)
    decode.profile(replace(bench, sizes=sizes))
