"""Checks the GPU path on one GPU, offline, and measures it against its targets. See docs/correctness.md.

python benchmarks/gpu_check.py [--device cpu] [--report FILE.json] [--minutes N] [PART ...]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

from gpu.plan import DEFAULT_MINUTES, ROOT, Card, select
from gpu.processes import run_parts
from gpu.report import Report

_CLEANUP_SECONDS = 15
_PROBE = """
import json, os, torch
card = torch.cuda.get_device_properties(0)
has_bytecode = os.path.exists(torch.__spec__.cached)
print(json.dumps([has_bytecode, card.name, card.total_memory / 1e9, card.major >= 8]))
"""


def prepare_environment(device: str, scratch: Path) -> None:
    directories = [ROOT, ROOT / "benchmarks"]
    if not find_spec("hydra"):  # The project is not installed, so the kit's wheels stand in.
        wheels = list(ROOT.glob(".gpu-kit/*.whl")) or sys.exit(
            "Run `make install`, or bring `make gpu-kit`'s folder."
        )
        directories.append(scratch / "kit")
        for wheel in wheels:
            with ZipFile(wheel) as archive:
                archive.extractall(directories[-1])
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, directories), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        * (device == "cuda"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def find_card(scratch: Path) -> Card:
    """Asked of another process, so that this one holds no memory on the card."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=120)
    if probe.returncode:
        sys.exit(
            f"{probe.stderr[-300:]}\ntorch finds no GPU. To rehearse without one: make gpu-check DEVICE=cpu"
        )
    has_bytecode, *card = json.loads(probe.stdout.splitlines()[-1])
    if not has_bytecode:  # In a read-only installation, every part would compile torch's Python anew.
        os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return Card(*card)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at toy size")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    parser.add_argument(
        "--minutes", type=float, help=f"the time limit; default on an H100: {DEFAULT_MINUTES}"
    )
    options, start = parser.parse_args(), time.monotonic()
    parts = select(" ".join(options.parts).replace(",", " ").split())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the parts are ended too.
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        scratch = Path(temporary)
        prepare_environment(options.device, scratch)
        card = find_card(scratch) if options.device == "cuda" else Card("cpu")
        report = Report(options.report, card, parts)
        minutes = options.minutes or card.timeout_factor * DEFAULT_MINUTES
        try:
            run_parts(parts, card, scratch, report, end=start + 60 * minutes - _CLEANUP_SECONDS)
        finally:
            print(f"\n===== Summary\n{report.table()}", flush=True)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
