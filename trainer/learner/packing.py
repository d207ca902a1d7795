"""From episodes to forwards without padding, in which each prompt appears once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorClass
from torch import Tensor

from rollout.media.insets import Piece, lay, marked
from trainer.batch import Batch
from trainer.records import Trajectory, common_start


@dataclass(frozen=True)
class PackedMedia:
    pieces: list[Piece]
    patches: int  # The encoder's work.


class PackedBatch(TensorClass):
    """L tokens in S segments, and the N predictions that are read off them.

    A token sees the earlier ones of its segment and all of that segment's ancestors. Segments are
    in depth-first order: a prompt, its responses, the next prompt. The rows of one episode form a tree.
    """

    token_ids: Tensor  # [L]
    positions: Tensor  # [L]
    starts: Tensor  # [S + 1] Segment s owns tokens starts[s]:starts[s + 1].
    parents: Tensor  # [S] A segment with no parent names itself.
    sources: Tensor  # [N] The token at which each prediction is made.
    targets: Tensor  # [N] The id that was sampled next.
    index: Tensor  # [N] That sampled token's place in the Batch.
    media: PackedMedia | None = None
    rotary: Tensor | None = None  # [3, L] Where media make them differ from `positions`.
    routes: Tensor | None = None  # [L, layers, experts a token uses] The engine's, or -1.
    local_indices: Tensor | None = None  # Under Ulysses, the predictions whose source is on this rank.


@dataclass(frozen=True)
class PackLimit:
    """The most in one forward. A row that exceeds it goes alone."""

    tokens: float = np.inf
    responses: float = np.inf

    def at_most(self, tokens: int) -> "PackLimit":
        return PackLimit(min(tokens, self.tokens), self.responses)


class _Row(NamedTuple):
    number: int  # In the order walked.
    episode: int
    trajectory: Trajectory
    place: int  # Of its first sampled token, in the batch.
    shared: int  # Tokens that it has in common with the row before.


def make_packs(
    batch: Batch, tokens: Tensor, limit: PackLimit, rank: int, ranks: int, multiple: int = 1
) -> Iterator[PackedBatch]:
    """This rank's forwards for the `tokens` [T] of a batch. All ranks get as many, and at least one.

    Each pack's length is a multiple of `multiple`.
    """
    plans = [_fill(batch, share, limit) for share in _shares(batch, batch.episodes_in(tokens), ranks)]
    for number in range(max(1, *map(len, plans))):
        mine = plans[rank]
        yield _pack(mine[number], tokens.numpy(), multiple) if number < len(mine) else filler(multiple)


def filler(length: int) -> PackedBatch:
    """Predicts nothing, but takes a rank through the same collectives as the others."""
    return _pack([], np.empty(0), length)


def find_local_predictions(pack: PackedBatch, rank: int, rank_count: int) -> Tensor:
    """Indices of the predictions whose source token is in shard `rank` of `rank_count` equal shards.

    `pack` must be on the host, because the size of the result depends on its values.
    """
    shard_length = len(pack.token_ids) // rank_count
    return (pack.sources // shard_length == rank).nonzero()[:, 0]


def divided(batch: Batch, tokens: Tensor, limit: PackLimit) -> Tensor:
    """Those of the `tokens` whose episode is spread over several packs."""
    several = [episode for episode in batch.episodes_in(tokens) if len(batch.episodes[episode].rows) > 1]
    large = [episode for episode in several if count_tokens(batch, [episode]) > limit.tokens]
    return tokens & torch.isin(batch.response, torch.tensor(large, dtype=torch.int64))


def share_out(batch: Batch, episodes: Sequence[int], ranks: int) -> list[list[int]]:
    return [[rows[0].episode for rows in share] for share in _shares(batch, episodes, ranks)]


def count_tokens(batch: Batch, episodes: Sequence[int]) -> int:
    """The size of one pack of these episodes."""
    return sum(map(_added, _walk(batch, episodes)))


def _shares(batch: Batch, episodes: Sequence[int], ranks: int) -> list[list[list[_Row]]]:
    """Cut the episodes into runs of equal cost. Runs, so that few prompts are repeated."""
    walked = list(_walk(batch, episodes))
    costs = np.array(list(map(_added, walked)), dtype=np.int64)
    owners = (costs.cumsum() - costs / 2) * ranks // max(1, int(costs.sum()))
    return [[walked[i] for i in np.flatnonzero(owners == rank).tolist()] for rank in range(ranks)]


def _added(rows: list[_Row]) -> int:
    """The tokens that a run of rows adds to those before it."""
    return sum(len(row.trajectory) - row.shared for row in rows)


def _walk(batch: Batch, episodes: Sequence[int]) -> Iterator[list[_Row]]:
    """The rows of each episode, in an order in which each shares the most with the one before.

    Within an episode that is any common start. Between episodes it is only a whole prompt, since chance
    matches would save little and deepen the tree.
    """
    before: list[int] = []
    numbers = count()
    for episode in episodes:
        rows, walked = batch.episodes[episode].rows, list[_Row]()
        places = accumulate((row.response_mask.count(1) for row in rows[:-1]), initial=batch.starts[episode])
        # Nothing is predicted from the last token.
        runs = [marked(row.tokens[:-1] if len(rows) > 1 else row.prompt_ids, row.insets) for row in rows]
        for run, row, place in sorted(zip(runs, rows, places, strict=True), key=itemgetter(0)):
            size = len(row.prompt_ids)
            shared = common_start(run, before) if walked else size * (before[:size] == run[:size])
            walked.append(_Row(next(numbers), episode, row, place, shared))
            before = run
        yield walked


def _fill(batch: Batch, episodes: list[list[_Row]], limit: PackLimit) -> list[list[_Row]]:
    """First fit, of whole groups or of the largest parts of a group that fit in a pack."""
    packs: list[list[list[_Row]]] = []
    sizes: list[int] = []
    groups = batch.group.tolist()
    for _, members in groupby(episodes, key=lambda rows: groups[rows[0].episode]):
        for part, size in _parts(members, limit):
            for number, pack in enumerate(packs):
                if sizes[number] + size <= limit.tokens and len(pack) + len(part) <= limit.responses:
                    pack += part
                    sizes[number] += size
                    break
            else:
                packs.append(part)
                sizes.append(size)
    return [list(chain(*pack)) for pack in packs]


def _parts(group: Iterable[list[_Row]], limit: PackLimit) -> Iterator[tuple[list[list[_Row]], int]]:
    """An episode is taken apart into its rows only if it is too large for any pack."""
    part: list[list[_Row]] = []
    size = 0
    for episode in group:
        fits = episode[0].shared + _added(episode) <= limit.tokens
        for rows in [episode] if fits else [[row] for row in episode]:
            if part and (size + _added(rows) > limit.tokens or len(part) >= limit.responses):
                yield part, size
                part = []
            size = (size if part else rows[0].shared) + _added(rows)
            part.append(rows)
    yield part, size


def _pack(rows: list[_Row], wanted: np.ndarray, multiple: int) -> PackedBatch:
    runs: list[np.ndarray] = []  # Token ids and positions.
    follows: dict[int, int] = {}  # From the first token of each run to the one that it follows, or -1.
    picks = [np.empty((3, 0), dtype=np.int64)]  # Sources, targets and index.
    added: list[tuple[Trajectory, int, int]] = []  # Each row, its first new token, and where that is.
    path, size = np.empty(0, dtype=np.int64), 0  # Where the latest row's tokens are.
    for at, (number, _, row, place, shared) in enumerate(rows):
        shared *= at > 0 and rows[at - 1].number == number - 1
        tokens = np.concatenate((row.prompt_ids, row.response_ids), dtype=np.int64)
        positions = np.arange(shared, len(tokens) - 1)
        if len(positions):
            added.append((row, shared, size))
            runs.append(np.stack((tokens[positions], positions)))
            follows[size] = int(path[shared - 1]) if shared else -1
        path, size = np.append(path[:shared], positions + size - shared), size + len(positions)
        sampled = len(row.prompt_ids) + np.flatnonzero(row.response_mask)
        index = place + np.arange(len(sampled))
        picks.append(np.stack((path[sampled - 1], tokens[sampled], index))[:, wanted[index]])
    if padding := -size % multiple if size else multiple:
        runs.append(np.stack((np.zeros(padding, dtype=np.int64), np.arange(padding))))
        follows[size] = -1

    # A run is cut wherever another branches off.
    starts = np.unique([*follows, *(token + 1 for token in follows.values()), size + padding])
    before = np.array([follows.get(start, start - 1) for start in starts[:-1].tolist()])
    parents = np.where(before < 0, np.arange(len(before)), np.searchsorted(starts, before, side="right") - 1)
    token_ids, positions = np.concatenate(runs, axis=1)
    sources, targets, index = np.concatenate(picks, axis=1)
    fields: Any = map(torch.from_numpy, (token_ids, positions, starts, parents, sources, targets, index))
    extras = _media(added, positions) | _routes(added, len(positions))
    return PackedBatch(*fields, **extras)


def _media(added: list[tuple[Trajectory, int, int]], positions: np.ndarray) -> dict[str, Any]:
    layouts = {inset.media: inset.layout for row, *_ in added for inset in row.insets}
    if not layouts:
        return {}
    rotary, pieces = np.tile(positions, (3, 1)), list[Piece]()
    for row, first, at in added:
        rotary[:, at : at + len(row) - 1 - first], own = lay(row.insets, first, len(row) - 1, at)
        pieces += own
    media = PackedMedia(pieces, sum(layout.patches for layout in layouts.values()))
    has_grids = any(layout.grid for layout in layouts.values())
    return {"media": media, "rotary": torch.from_numpy(rotary) if has_grids else None}


def _routes(added: list[tuple[Trajectory, int, int]], length: int) -> dict[str, Any]:
    known = [(row.routes[first:], at) for row, first, at in added if row.routes is not None]
    if not known:
        return {}
    routes = np.full((length, *known[0][0].shape[1:]), -1, np.int16)
    for own, at in known:
        routes[at : at + len(own)] = own
    return {"routes": torch.from_numpy(routes)}
