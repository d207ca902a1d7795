"""Our calls of the real flash-attn-4, compiled on fake tensors. Needs the `flash` extra, and no GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rollout.attention import Scoring
from trainer.learner import varlen

TOKEN_COUNT = 300
HEAD_COUNT = 8
KV_HEAD_COUNT = 4
# (causal, window, cap): a response on itself, on its prompt under a soft cap, and in a sliding window.
VARIANTS = [(True, 0, 0.0), (False, 0, 50.0), (True, 50, 50.0)]


def upload_fake(values, device):
    return torch.empty(values.shape, dtype=getattr(torch, str(values.dtype)), device=device)


def compile_variants(major_capability, head_dim):
    """Compile the forward and backward of each variant, and check the shapes of their results."""
    device = torch.device("cuda", 0)
    with (
        FakeTensorMode(),
        patch.object(varlen, "upload", upload_fake),
        patch.object(torch.cuda, "get_device_capability", return_value=(major_capability, 0)),
    ):
        query = torch.empty(TOKEN_COUNT, HEAD_COUNT, head_dim, dtype=torch.bfloat16, device=device)
        key = torch.empty(TOKEN_COUNT, KV_HEAD_COUNT, head_dim, dtype=torch.bfloat16, device=device)
        assert varlen.select_flash_attn(query) is not None
        for causal, window, cap in VARIANTS:
            runs = [(100, np.arange(100)), (200, np.arange(100, TOKEN_COUNT))]
            call = varlen._Call(runs, device, causal=causal, window=window)
            scoring = Scoring(0.1, window, cap)
            output, lse = call.forward(query, key, key, scoring)
            gradients = call.backward(query, query, key, key, output, lse, scoring)
            assert (output.shape, lse.shape) == (query.shape, (HEAD_COUNT, TOKEN_COUNT))
            assert [gradient.shape for gradient in gradients] == [query.shape, key.shape, key.shape]


@pytest.mark.long
@pytest.mark.skipif(not find_spec("flash_attn"), reason="flash-attn-4 is not installed.")
@pytest.mark.parametrize(
    ("major_capability", "head_dim"),
    [(major, head_dim) for major, head_dims in varlen.FLASH_HEAD_DIMS.items() for head_dim in head_dims],
)
def test_every_selected_head_size_compiles(major_capability, head_dim):
    env = os.environ | {
        "FLASH_ATTENTION_ARCH": f"sm_{major_capability}0",
        "CUTE_DSL_ARCH": f"sm_{major_capability}0a",
        "FLASH_ATTENTION_NUM_SMS": "132",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, __file__, str(major_capability), str(head_dim)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    compile_variants(*map(int, sys.argv[1:]))
