"""The training loop and everything that feeds it. Start reading at `trainer.loop`."""

from trainer.api import train

__all__ = ["train"]
