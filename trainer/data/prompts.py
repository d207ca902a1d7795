"""A split's rows as prompts. All are checked at load, and those that may be overlong are tokenised."""

import hashlib
import json
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, compress
from typing import TYPE_CHECKING, Any

import numpy as np

from rollout.chat import ChatFormat
from rollout.media.files import TooLong, open_media
from rollout.media.insets import PromptIds
from rollout.text.registry import get_tool_parser
from rollout.text.tool_parser import Tool
from sharding.errors import UserError
from trainer.config.keys import R
from trainer.config.schema import Config
from trainer.data.column_names import ColumnNames
from trainer.data.columns import Columns, Fields, check_turn_options, is_missing
from trainer.data.custom import open_custom
from trainer.data.sources import Split, open_table
from trainer.data.tables import Row, Table
from trainer.data.token_limits import (
    MAX_BATCH_CHARACTERS,
    UNKNOWN_TOKEN_COUNT,
    BoundedTokenizer,
    TokenCountEstimator,
)
from trainer.records import Prompt

if TYPE_CHECKING:
    from rollout.media.reader import Reader

# The sample that is tokenised at load whatever its bounds, in bytes of prompt.
LOAD_BUDGET = 16_000_000
ROW_COST = 250  # Fetching a row and running the chat template take as long as this many bytes.
MEDIA_COST = 8000  # And reading an image or a clip.
ENCODE_ROWS = 256
CHECKED_ROWS = 32  # To tell other data from the same data with some rows mended.

Offer = Callable[[dict[str, Any], str], list[Tool] | None]  # From a row and its origin to its tools.


def load_prompts(
    config: Config,
    tokenizer: Any,
    split: Split,
    offer: Offer = lambda *_: None,
    *,
    media: "Reader | None" = None,
    check_all: bool = False,
) -> "Prompts":
    data = config.data
    sources = data.train_files if split == "train" else data.val_files
    max_samples = data.train_max_samples if split == "train" else data.val_max_samples
    if data.custom_cls.path and sources:
        tables = [open_custom(data, tokenizer, media and media.processor, sources, split, max_samples)]
    else:
        tables = [open_table(source, split, data.prompt_key) for source in sources]
    return Prompts(
        tables, tokenizer, media, offer, config, max_samples, check_all=check_all or split == "val"
    )


class Prompts:
    """Rows are numbered across the tables. `rows` lists those that max_samples chose, dropped or not."""

    def __init__(
        self,
        tables: list[Table],
        tokenizer: Any,
        media: "Reader | None",
        offer: Offer,
        config: Config,
        max_samples: int,
        *,
        check_all: bool,
    ) -> None:
        data = config.data
        self._tables = tables
        self._offer = offer
        self._config = config
        self._tokenizer = BoundedTokenizer(tokenizer, config.prompt_limit, media.token if media else None)
        format_name = config.rollout.multi_turn.format
        tool_parser = None if format_name is None else get_tool_parser(format_name, f"{R}.multi_turn.format")
        self._chat = ChatFormat(
            self._tokenizer,
            media,
            template_plain=data.template_plain_prompts,
            options=data.apply_chat_template_kwargs,
            tool_parser=tool_parser,
        )
        self._starts = [0, *accumulate(map(len, tables))]
        self._column_names = ColumnNames(data)
        self._columns = Columns(data, media, str(tokenizer.chat_template))
        self._truncates = data.truncation != "error" and not data.filter_overlong_prompts
        self._has_turns = config.rollout.has_turns
        self._dropped: set[int] = set()
        self.data_sources: set[str] = set()
        self.first_row_without_ground_truth: str | None = None  # Its origin.
        estimator = TokenCountEstimator(self._chat, tokenizer, config.prompt_limit, truncates=self._truncates)
        sizes, token_bounds = self._check_rows(estimator)

        self.rows = np.arange(len(sizes))
        if 0 < max_samples < len(sizes):
            order = self._shuffled(self.rows) if config.data.shuffle else self.rows
            self.rows = np.sort(order[:max_samples])

        longest = self.rows[np.argsort(-sizes[self.rows], kind="stable")]
        if check_all:
            self._check_token_counts(longest, token_bounds, decode=True)
            return
        costs = np.cumsum(sizes[longest] + ROW_COST + (MEDIA_COST if media else 0))
        sample, remaining = np.split(longest, [1 + np.searchsorted(costs, LOAD_BUDGET)])
        # If a row of the sample exceeds its bound, the bounds do not suit this template or tokenizer.
        if self._check_token_counts(sample, token_bounds):
            remaining = remaining[token_bounds[remaining] > config.prompt_limit]
        self._check_token_counts(remaining, token_bounds)

    def __len__(self) -> int:
        return len(self.rows) - self.dropped

    @property
    def has_ground_truth(self) -> bool:
        return self.first_row_without_ground_truth is None

    @property
    def dropped(self) -> int:
        """The number of overlong rows that the filter removed."""
        return len(self._dropped)

    @property
    def columns(self) -> list[str]:
        """Those of the first row. Any that a reward function requires must be among them."""
        return list(self._row(int(self.rows[0])).columns) if len(self.rows) else []

    @cached_property
    def checksums(self) -> list[int]:
        """Of rows from all over those that any seed can choose. A user's class may draw its rows anew."""
        if self._config.data.custom_cls.path:
            return []
        total = self._starts[-1] if self._config.data.shuffle else len(self.rows)
        numbers = np.linspace(0, total - 1, min(total, CHECKED_ROWS), dtype=int)
        return [self._checksum(self._row(number, for_checksum=True)) for number in numbers.tolist()]

    def find_row_without(self, columns: Iterable[str]) -> Row | None:
        """The first row that lacks one of `columns`. JSON rows and different files need not agree."""
        required = set(columns)
        for table, start in zip(self._tables, self._starts, strict=False):
            for number, scanned in enumerate(table.scan() if required else (), start):
                if not required <= self._column_names.normalize_row(scanned).keys():
                    return self._row(number)
                if table.has_fixed_columns:
                    break
        return None

    def compute_fingerprint(self) -> str:
        """A digest of every column of every row, independent of file paths and of the config.

        A file contributes its bytes. A `custom_cls` contributes its length and the bytes of its files.
        """
        digest = hashlib.sha256()
        for table in self._tables:
            digest.update(len(table).to_bytes(8, "big"))
            digest.update(table.compute_digest())
        return digest.hexdigest()

    def all(self) -> list[Prompt]:
        return self.take(self._shuffled(self.rows) if self._config.data.validation_shuffle else self.rows)

    def take(self, numbers: Iterable[int], decode: bool = False) -> list[Prompt]:
        """Fresh prompts for these rows, less the ones that the filter drops. `decode` tries their media."""
        return [prompt for _, prompt in self._build_prompts(numbers, decode)]

    def _build_prompts(self, numbers: Iterable[int], decode: bool) -> Iterator[tuple[int, Prompt]]:
        for batch in self._read_batches(numbers):
            batch_numbers, rows, fields = zip(*batch, strict=True)
            encoded = self._encode(rows, fields)
            for number, row, field, text_ids in zip(batch_numbers, rows, fields, encoded, strict=True):
                with _naming(row.origin):
                    ids = self._place_media(text_ids, field.media)
                is_overlong = ids is None or len(ids) > self._config.prompt_limit
                if ids is None or (is_overlong and self._config.data.filter_overlong_prompts):
                    self._drop(number)
                    continue
                ids = self._fit(ids, row.origin)
                if decode and self._chat.media:
                    with _naming(row.origin):
                        self._chat.media.verify([inset.media for inset in ids.insets])
                prompt = Prompt(
                    token_ids=list(ids),
                    content=field.content,
                    data_source=field.data_source,
                    ground_truth=field.ground_truth,
                    row=row.columns,
                    origin=row.origin,
                    insets=ids.insets,
                    chat=field.chat,
                )
                yield number, prompt

    def _read_batches(self, numbers: Iterable[int]) -> Iterator[list[tuple[int, Row, Fields]]]:
        batch = []
        byte_count = 0
        for number in map(int, numbers):
            if number in self._dropped:
                continue
            row = self._row(number)
            fields = self._read(row)
            batch.append((number, row, fields))
            byte_count += len(fields.text)
            if len(batch) == ENCODE_ROWS or byte_count > MAX_BATCH_CHARACTERS:
                yield batch
                batch = []
                byte_count = 0
        if batch:
            yield batch

    def _check_token_counts(
        self, numbers: np.ndarray, token_bounds: np.ndarray, decode: bool = False
    ) -> bool:
        """Tokenise these rows, which drops or rejects overlong ones. Returns whether their bounds held."""
        bounds_hold = True
        for number, prompt in self._build_prompts(numbers, decode):
            bounds_hold &= self._truncates or len(prompt.token_ids) <= token_bounds[number]
        return bounds_hold and all(
            token_bounds[number] > self._config.prompt_limit for number in self._dropped
        )

    def _check_rows(self, estimator: TokenCountEstimator) -> tuple[np.ndarray, np.ndarray]:
        """Check the structure of every row and the header of every media file.

        Returns the size of each prompt in bytes, and an upper bound on its token count.
        """
        sizes = array("q")
        token_bounds = array("q")
        for table in self._tables:
            for scanned in table.scan(None if self._has_turns else self._column_names):
                try:
                    columns = self._column_names.normalize_row(scanned)
                    fields, media_token_count, tools = self._check_row(columns)
                except UserError:
                    row = self._row(len(sizes))  # All of it, so that the message can name its columns.
                    self._read(row)
                    self._get_tools(row)
                    with _naming(row.origin):
                        fields, media_token_count, tools = self._check_row(row.columns)
                if self.first_row_without_ground_truth is None and is_missing(fields.ground_truth):
                    self.first_row_without_ground_truth = self._row(len(sizes)).origin
                self.data_sources.add(fields.data_source)
                sizes.append(len(fields.text) + 4 * media_token_count)
                if table.has_token_ids:
                    token_bounds.append(UNKNOWN_TOKEN_COUNT)
                else:
                    token_bounds.append(estimator.compute_upper_bound(fields, media_token_count, tools))
        return np.asarray(sizes), np.asarray(token_bounds)

    def _check_row(self, columns: Any) -> tuple[Fields, int, list[Tool] | None]:
        """The row's fields, the token count of its media, and its tools."""
        fields = self._columns.read(columns)
        tools = self._get_tools(Row(columns, "")) if self._has_turns else None
        return fields, self._count_media_tokens(fields.media), tools

    def _get_tools(self, row: Row) -> list[Tool] | None:
        if not self._has_turns:
            return self._offer(row.columns, row.origin)
        with _naming(row.origin):
            check_turn_options(row.columns, per_tool=False)
        tools = self._offer(row.columns, row.origin)
        with _naming(row.origin):
            check_turn_options(row.columns, per_tool=tools is not None)
        return tools

    def _checksum(self, row: Row) -> int:
        """It is stored, so it must not depend on the process or the release."""
        fields, reader = self._read(row), self._chat.media
        truth = json.dumps(fields.ground_truth, skipkeys=True, default=_in_order)
        with _naming(row.origin):
            media = [open_media(reader.kind, value).key for value in fields.media] if reader else []
        return zlib.crc32(b"".join([fields.text, truth.encode(), *media]))

    def _count_media_tokens(self, values: list[Any]) -> int:
        reader: Any = self._chat.media
        if not values:
            return 0
        with self._filtering():
            media = reader.open(values, header_only=True)
            return sum(len(reader.layout(item.size).token_ids) for item in media)
        return self._config.prompt_limit + 1

    def _shuffled(self, rows: np.ndarray) -> np.ndarray:
        return np.random.default_rng(self._config.data.seed).permutation(rows)

    def _row(self, number: int, *, for_checksum: bool = False) -> Row:
        table_index = bisect_right(self._starts, number) - 1
        table = self._tables[table_index]
        index = number - self._starts[table_index]
        row = table.get_checksum_row(index) if for_checksum else table.row(index)
        with _naming(row.origin):
            return Row(self._column_names.normalize_row(row.columns), row.origin, row.token_ids)

    def _read(self, row: Row) -> Fields:
        with _naming(row.origin):
            return self._columns.read(row.columns)

    def _place_media(self, ids: list[int], values: list[Any]) -> PromptIds | None:
        reader: Any = self._chat.media
        with self._filtering():
            return self._chat.place(ids, reader.open(values) if values else ())
        return None

    def _filtering(self) -> suppress:
        return suppress(*[TooLong] * self._config.data.filter_overlong_prompts)

    def _encode(self, rows: Sequence[Row], fields: Sequence[Fields]) -> list[list[int]]:
        pairs = list(zip(rows, fields, strict=True))
        tools = [self._get_tools(row) for row in rows]
        # A data set's own ids know nothing of the tools.
        fresh = [at for at, row in enumerate(rows) if tools[at] or not row.token_ids]
        try:
            prompts = [self._tokenizer.shorten_prompt(fields[index]) for index in fresh]
            ids = self._chat.encode(prompts, [tools[index] for index in fresh])
        except UserError as error:
            if len(pairs) == 1:
                raise UserError(f"{rows[0].origin}: {error}") from None
            return [self._encode([row], [field])[0] for row, field in pairs]  # Finds the row at fault.
        encoded = dict(zip(fresh, ids, strict=True))
        return [encoded.get(at) or row.token_ids or [] for at, row in enumerate(rows)]

    def _drop(self, number: int) -> None:
        self._dropped.add(number)
        if not len(self):
            raise UserError(
                f"data.filter_overlong_prompts drops all {self.dropped:,} rows, such as "
                f"{self._row(number).origin}: each has over {self._config.prompt_limit:,} tokens. "
                f"Raise {self._limiting_keys(self._config.prompt_limit + 1)}."
            )

    def _fit(self, ids: PromptIds, origin: str) -> PromptIds:
        limit, side = self._config.prompt_limit, self._config.data.truncation
        if len(ids) <= limit:
            return ids
        if side == "error":
            token_count = self._tokenizer.format_token_count(len(ids))
            raise UserError(
                f"{origin}: the prompt has {token_count} tokens, over the limit of {limit:,}. "
                f"Raise {self._limiting_keys(len(ids))}, set data.filter_overlong_prompts=true, "
                "or set data.truncation to left, right or middle."
            )
        kept = np.zeros(len(ids), dtype=bool)
        for inset in ids.insets:  # Only text is cut, and not the tokens that open and close an item.
            kept[max(0, inset.start - 1) : inset.stop + 1] = True
        text, room = np.flatnonzero(~kept), limit - int(kept.sum())
        if room < 1:
            raise UserError(
                f"{origin}: the prompt's media alone take {kept.sum():,} tokens, and cannot be cut to the "
                f"limit of {limit:,}. Raise {self._limiting_keys(len(ids))}, or set "
                "data.filter_overlong_prompts=true."
            )
        head = {"left": 0, "middle": room // 2, "right": room}[side]
        kept[text[:head]] = kept[text[len(text) - (room - head) :]] = True
        insets = (inset._replace(start=int(kept[: inset.start].sum())) for inset in ids.insets)
        return PromptIds(compress(ids, kept), insets)

    def _limiting_keys(self, length: int) -> str:
        data, rollout = self._config.data, self._config.rollout
        limits = {"data.max_prompt_length": data.max_prompt_length}
        if rollout.prompt_length != data.max_prompt_length:
            limits["actor_rollout_ref.rollout.prompt_length"] = rollout.prompt_length
        if rollout.max_model_len:
            limits["actor_rollout_ref.rollout.max_model_len"] = rollout.max_model_len - 1
        return " and ".join(key for key, limit in limits.items() if limit < length)


def _in_order(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, set) else str(value)


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
