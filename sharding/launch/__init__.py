"""Starts ranks through Ray, relays their output, and restarts them after a loss."""

import importlib.util

from sharding.errors import UserError


def require_ray() -> None:
    """Before any module here is imported."""
    if importlib.util.find_spec("ray") is None:
        raise UserError(
            "Several ranks need Ray. Run `pip install 'hotbunk[ray]'` in Python 3.14, or use torchrun."
        )
