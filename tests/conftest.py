import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, which transformers may do.

from tiny import make_model

pytest.register_assert_rewrite("cuda_emulation")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.register_profile(
    "long", database=None, deadline=None, derandomize=False, max_examples=10_000, print_blob=True
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    """The soak's figures, which a worker cannot print itself."""
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        if figures := [text for name, text in report.user_properties if name == "figure"]:
            terminalreporter.write_sep("-", report.head_line)
            terminalreporter.write_line("\n".join(figures))


@pytest.fixture
def triton_device(monkeypatch):
    """Where the Triton kernels run: a GPU if there is one, and otherwise the interpreter."""
    import triton_aot

    monkeypatch.setenv("HOTBUNK_KERNELS", "triton")
    triton_aot.mend_interpreter(monkeypatch)
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a Llama with tied embeddings. Tests must not change it."""
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """The folder of a Qwen2 with biases, an untied head and a sliding window in its second layer."""
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
    return make_model(tmp_path_factory.mktemp("qwen"), "qwen2", **window)


@pytest.fixture(scope="session")
def tiny_caller(tmp_path_factory):
    """The folder of a model that often calls tools, well and badly."""
    from callers import make_caller

    return make_caller(tmp_path_factory.mktemp("caller"))
