"""Where media lie among a sequence's tokens. Both the engine's plans and the trainer's packs use it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.media.files import Media
from sharding.hardware import upload


class Layout(NamedTuple):
    """The tokens that an image or clip of one size becomes."""

    token_ids: list[int]
    slots: np.ndarray  # Which of them are placeholders, one for each feature.
    patches: int  # Positions in the encoder, as a measure of its work.
    grid: tuple[int, int] | None = None  # Rows and columns, where rotary positions have three axes.

    @property
    def shift(self) -> int:
        """What it adds to the rotary positions of all later tokens."""
        return max(self.grid) - len(self.slots) if self.grid else 0


class Inset(NamedTuple):
    media: Media
    start: int
    layout: Layout

    @property
    def stop(self) -> int:
        return self.start + len(self.layout.token_ids)


class PromptIds(list[int]):
    def __init__(self, ids: Iterable[int] = (), insets: Iterable[Inset] = ()) -> None:
        super().__init__(ids)
        self.insets = tuple(insets)


class Piece(NamedTuple):
    """Features `first` and up of one item, and the rows of a forward that they go to."""

    media: Media
    first: int
    rows: np.ndarray

    def within(self, start: int, stop: int) -> "Piece":
        """With its rows counted from `start`."""
        low, high = np.searchsorted(self.rows, (start, stop)).tolist()
        return Piece(self.media, self.first + low, self.rows[low:high] - start)


class Features(NamedTuple):
    rows: Tensor  # [M] In ascending order.
    values: Tensor  # [M, levels, hidden] The first level replaces the embedding.


def marked(token_ids: Iterable[int], insets: Iterable[Inset], first: int = 0) -> list[int]:
    """For comparing sequences, whose placeholders look alike. A negative number names each item."""
    ids = list(token_ids)
    for media, start, _ in insets:
        if 0 <= start - first < len(ids):
            ids[start - first] = -1 - (int.from_bytes(media.key[:8], "big") >> 1)
    return ids


def lay(insets: Iterable[Inset], first: int, end: int, row: int) -> tuple[np.ndarray, list[Piece]]:
    """For tokens first:end, which a forward has from `row` on: rotary positions [3, T], and features."""
    rotary, pieces, shift = np.tile(np.arange(first, end), (3, 1)), [], 0
    for inset in insets:
        layout = inset.layout
        piece = Piece(inset.media, 0, inset.start + layout.slots).within(first, end)
        if layout.grid:  # Time, height and width (arXiv:2409.12191).
            down, across = np.divmod(piece.first + np.arange(len(piece.rows)), layout.grid[1])
            rotary[:, piece.rows] = inset.start + shift + np.stack((0 * down, down, across))
            rotary[:, max(0, inset.stop - first) :] += layout.shift
            shift += layout.shift
        if len(piece.rows):
            pieces.append(piece._replace(rows=piece.rows + row))
    return rotary, pieces


def features_of(pieces: Sequence[Piece], encode: Callable[[Media], Tensor]) -> Features | None:
    """Each item is encoded once, however often it appears."""
    if not pieces:
        return None
    encoded = {media: encode(media) for media in dict.fromkeys(piece.media for piece in pieces)}
    values = torch.cat([encoded[media][first : first + len(rows)] for media, first, rows in pieces])
    return Features(upload(np.concatenate([piece.rows for piece in pieces]), values.device), values)
