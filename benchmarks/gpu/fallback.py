"""Reruns a part without CUDA graphs or compiled layers if they fail, so that it still gives its figures."""

import os
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from rollout.compiler import CompiledLayer
from rollout.runner import Runner
from sharding.hardware import is_out_of_memory

_DISABLED_VARIABLE = "GPU_CHECK_DISABLED_FEATURES"
# The source paths whose presence in a traceback attributes an error to each feature. Graphs come first:
# a capture runs the compiled layers, and those fall back by themselves if they fail to compile.
_FEATURE_PATHS = {
    "graphs": ("rollout/graphs.py",),
    "compile": ("torch/_inductor/", "torch/_functorch/"),
}


def disable_failed_features() -> list[str]:
    """Switch off, in this process, the features that failed in an earlier attempt. Returns their names."""
    disabled = os.environ.get(_DISABLED_VARIABLE, "").split()
    if "compile" in disabled:
        CompiledLayer.failed = True
    if "graphs" in disabled:
        Runner._can_capture = lambda _: False
    return disabled


def run_with_fallback(run_part: Callable[[], None], part_directory: Path) -> None:
    """Call `run_part`, and exit with an error afterwards if it ran without one of the features.

    An error from a child process is attributed too, if its message holds the child's traceback.
    """
    disabled = disable_failed_features()
    try:
        run_part()
    except Exception as error:
        error_text = traceback.format_exc()
        for feature, paths in {} if is_out_of_memory(error) else _FEATURE_PATHS.items():
            if feature not in disabled and any(path in error_text for path in paths):
                print(f"{error_text}\nRerunning this part without {feature}.", flush=True)
                _restart_process([*disabled, feature], part_directory)
        raise
    if CompiledLayer.failed and "compile" not in disabled:  # The product warned and fell back by itself.
        disabled.append("compile")
    if disabled:
        sys.exit(f"These figures were measured without {' and '.join(disabled)}. The log has the error.")


def _restart_process(disabled: list[str], part_directory: Path) -> None:
    """Replace this process, because a failed capture or kernel can leave the CUDA context unusable."""
    for path in part_directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != "log":
            path.unlink()
    os.execve(sys.executable, sys.orig_argv, os.environ | {_DISABLED_VARIABLE: " ".join(disabled)})
