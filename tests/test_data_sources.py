"""Files, folders, hub names and custom classes: the same rows give the same prompts."""

import json
import sys

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import TEMPLATE, make_tokenizer

from sharding.errors import UserError
from trainer.config import Config
from trainer.data import load_prompts
from trainer.data.json_table import JsonLinesTable

TOKENIZER = make_tokenizer()
ROWS = [
    {
        "prompt": [{"role": "system", "content": "Be brief; it's fine"}, {"role": "user", "content": text}],
        "data_source": "sums",
        "reward_model": {"ground_truth": str(index), "style": "rule"},
        "extra_info": {"index": index, "day": "2024-01-02"},
    }
    for index, text in enumerate(["Café, 2+2?", 'Say "hi"\n\nthen\u2028stop', "a\tb}\n {c"])
]
TOKENS = [TOKENIZER.apply_chat_template(r["prompt"], add_generation_prompt=True)["input_ids"] for r in ROWS]


def load(*sources, split="train", tokenizer=TOKENIZER, **data):
    config = Config(data={f"{split}_files": [str(source) for source in sources], **data})
    return load_prompts(config, tokenizer, split).all()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def assert_are_the_rows(prompts):
    assert [p.token_ids for p in prompts] == TOKENS
    assert [(p.content, p.data_source, p.ground_truth, p.row["extra_info"]) for p in prompts] == [
        (row["prompt"], "sums", row["reward_model"]["ground_truth"], row["extra_info"]) for row in ROWS
    ]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def parquet(tmp_path):
    def parquet(rows):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=2)
        return tmp_path / "rows.parquet"

    return parquet


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


TEXTS = {
    "rows.jsonl": as_lines(ROWS),
    "lines.json": as_lines(ROWS),
    "array.json": json.dumps(ROWS, indent=1) + "\n",
    "rows.CSV": pd.DataFrame(ROWS).to_csv(index=False),
    "rows.tsv": pd.DataFrame(ROWS).to_csv(sep="\t"),
    "semicolons.csv": pd.DataFrame(ROWS).to_csv(index=False, sep=";"),
    "tabs.csv": pd.DataFrame(ROWS).to_csv(index=False, sep="\t"),
    "arrays.csv": pa.Table.from_pylist(ROWS).to_pandas().to_csv(index=False),
    "json.csv": pd.DataFrame(ROWS).assign(prompt=[json.dumps(r["prompt"]) for r in ROWS]).to_csv(index=False),
}
SAVED_AS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\ufeff\n" + text.replace("\n", "\n\n  \n", 1) + "\n\n",
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("variant", SAVED_AS)
@pytest.mark.parametrize("name", TEXTS)
def test_text_files_read_alike_however_they_were_saved(write, name, variant):
    prompts = load(write(name, SAVED_AS[variant](TEXTS[name])))
    assert_are_the_rows(prompts)
    assert prompts[0].row.keys() == ROWS[0].keys()


def test_f45_parquet_gives_the_same_prompts(parquet):
    prompts = load(parquet(ROWS))
    assert_are_the_rows(prompts)
    assert [p.row for p in prompts] == ROWS


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_f45_rows_keep_their_own_keys_and_types(write, name):
    truths = [18, "18", 18.0, "2024-01-02", [1, "a"], {"target": ["x"]}, False, 2**70]
    rows = [
        {"prompt": "x", "reward_model": {"ground_truth": t}, f"only_{n}": t} for n, t in enumerate(truths)
    ]
    prompts = load(write(name, as_lines(rows) if name == "rows.jsonl" else json.dumps(rows)))
    assert repr([p.row for p in prompts]) == repr(rows)
    assert repr([p.ground_truth for p in prompts]) == repr(truths)


def test_keys_that_parquet_adds_to_a_message_do_not_reach_the_template(parquet):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("<|end|>", "{% if 'name' in m %}!{% endif %}")
    chats = [[{"role": "user", "content": "x", "name": "n"}], [{"role": "user", "content": "x"}]]
    prompts = load(parquet([{"prompt": messages} for messages in chats]), tokenizer=tokenizer)
    assert [p.token_ids for p in prompts] == tokenizer.apply_chat_template(chats, add_generation_prompt=True)[
        "input_ids"
    ]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(
    rows=st.lists(st.tuples(st.dictionaries(st.text(), JSON, max_size=3), st.integers(0, 2)), max_size=5),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    escaped=st.booleans(),
)
def test_json_lines_give_back_each_row_with_its_line(rows, newline, encoding, escaped):
    lines, expected = [], []
    for row, blanks in rows:
        lines += [" " * width for width in range(blanks)] + [json.dumps(row, ensure_ascii=escaped)]
        expected.append((repr(row), f"f, line {len(lines)}"))
    table = JsonLinesTable(newline.join(lines).encode(encoding), "f")
    assert [(repr(row.columns), row.origin) for row in map(table.row, range(len(table)))] == expected


def test_csv_columns_are_numbers_only_if_nothing_is_lost(write):
    text = (
        "prompt, whole,real,zeros,cents,mixed,gap,odd\n1,-3,0.5,007,1.50,1,,nan\n2,12,2,1,2.5,x,1,inf\n,,,\n"
    )
    first, second = (p.row for p in load(write("a.csv", text)))
    assert list(first) == ["prompt", "whole", "real", "zeros", "cents", "mixed", "gap", "odd"]
    assert repr(list(first.values())) == repr(["1", -3, 0.5, "007", "1.50", "1", "", "nan"])
    assert repr(list(second.values())) == repr(["2", 12, 2, "1", "2.5", "x", "1", "inf"])


def test_files_concatenate_in_order_and_home_expands(write, parquet, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("last.jsonl", "\n" + as_lines(ROWS[2:]))
    prompts = load(parquet(ROWS[:2]), "~/last.jsonl")
    assert_are_the_rows(prompts)
    places = ["rows.parquet, row 1", "rows.parquet, row 2", "last.jsonl, line 2"]
    assert [p.origin for p in prompts] == [f"{tmp_path}/{place}" for place in places]


@pytest.mark.parametrize("name", ["rows.jsonl", "array.json", "rows.tsv"])
def test_each_draw_gets_a_private_row(write, name):
    prompts = load_prompts(Config(data={"train_files": str(write(name, TEXTS[name]))}), TOKENIZER, "train")
    for prompt in prompts.all():
        prompt.row["extra_info"].clear()
        prompt.content.clear()
    assert_are_the_rows(prompts.all())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "x"}\n\n{"prompt": "x",\n', ", line 3: not valid JSON.*on each line"),
        ("a.json", '[\n{"prompt": "x"}\n{}]', ", line 3: not valid JSON"),
        ("a.json", '[{"prompt": "x"}, {}]', ", row 2: there is no column 'prompt'"),
        ("a.csv", 'prompt,n\n"x\ny",1\nx,y,2\n', ", line 4: 3 cells under 2 column names"),
        ("a.csv", 'prompt,n\nx,1\n"x,2\ny,3\n', ", line 3: .*close every quoted cell"),
        ("a.csv", "question,n\nx,1\n", r" has no column 'prompt'.*\['question', 'n'\].*data.prompt_key"),
        ("a.csv", "prompt,n,n\nx,1,2\n", " has two columns named 'n'"),
        ("a.parquet", "version https://git-lfs", ".*whole, readable .parquet file"),
        ("a.xlsx", "x", " is in no known format"),
        *[(name, "\ufeff\n", " has no rows") for name in ("a.jsonl", "a.json", "a.csv")],
        ("a.csv", "prompt\n", " has no rows"),
        *[
            (name, TEXTS[name].encode("utf-16"), ".*UTF-16.*Save")
            for name in ("array.json", "rows.jsonl", "rows.tsv")
        ],
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "utf-16",
)
def test_a_broken_file_is_named_with_its_place_and_remedy(write, name, content, message):
    with pytest.raises(UserError, match=name + message):
        load(write(name, content))


@pytest.mark.parametrize("row", [{"text": "x"}, {"text": "x", "data_source": "a"}])
def test_parquet_without_prompts_lists_all_its_columns(parquet, row):
    with pytest.raises(UserError, match=r"rows.parquet, row 1: there is no column 'prompt'.*\['text'"):
        load(parquet([row]))


@pytest.mark.parametrize("source", ["data/train.parquet", "train", "a/b/c", ""])
def test_a_missing_file_is_not_looked_for_on_the_hub(monkeypatch, tmp_path, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(datasets, "load_dataset")
    with pytest.raises(UserError, match="There is no file .* Correct data.val_files"):
        load(source, split="val")


def splits(*names):
    return datasets.DatasetDict({name: datasets.Dataset.from_list([{"prompt": name}]) for name in names})


@pytest.mark.parametrize(
    ("source", "split", "offered", "config", "taken"),
    [
        ("owner/set-v1.0", "train", ["test", "train"], None, "train"),
        ("owner/set-v1.0:main", "val", ["train", "validation", "test"], "main", "test"),
        ("owner/set-v1.0", "val", ["train", "validation"], None, "validation"),
        ("owner/set-v1.0:main@hard", "train", ["train", "hard"], "main", "hard"),
    ],
)
def test_hub_names(monkeypatch, source, split, offered, config, taken):
    hub = {("owner/set-v1.0", config): splits(*offered)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    (prompt,) = load(source, split=split)
    assert prompt.content == taken and prompt.origin.endswith(f"@{taken}, row 1")


def test_hub_failures_name_the_remedy(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: {"owner/set": splits("train")}[name])
    with pytest.raises(UserError, match="no split test or validation; it has train.*data.val_files"):
        load("owner/set", split="val")
    with pytest.raises(UserError, match="owner/other is no file or folder.*does not load"):
        load("owner/other")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"hotbunk\[hub\]"):
        load("owner/set")


def test_dataset_folders(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows.select([0]), test=rows).save_to_disk(tmp_path / "both")
    rows.to_parquet(tmp_path / "files" / "train.parquet")
    for source in ("one", "both@test", "files"):
        assert_are_the_rows(load(tmp_path / source))
    assert_are_the_rows(load(tmp_path / "both", split="val"))


PLUGIN = """
import torch
from verl.utils.dataset import RLHFDataset as Exported
from verl.utils.dataset.rl_dataset import RLHFDataset

assert Exported is RLHFDataset

class Mapped(RLHFDataset):
    def _read_files_and_tokenize(self):
        super()._read_files_and_tokenize()
        self.dataframe = self.dataframe.map(lambda row: {"limit": self.max_prompt_length})

class New(RLHFDataset):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item | {"prompt": "unused", "dummy_tensor": torch.zeros(1), "weight": torch.tensor(2)}

class Old(RLHFDataset):
    keys = ["input_ids", "attention_mask", "raw_prompt_ids"]

    def __init__(self, data_files, tokenizer, config, processor=None):
        super().__init__(data_files, tokenizer, config, processor)

    def __getitem__(self, index):
        row = self.dataframe[index]
        ids = self.tokenizer.apply_chat_template(row.pop("prompt"), add_generation_prompt=True)["input_ids"]
        inputs = {
            "input_ids": torch.tensor([self.tokenizer.pad_token_id] * 4 + ids),
            "attention_mask": torch.tensor([0] * 4 + [1] * len(ids)),
            "raw_prompt_ids": ids,
        }
        return row | {key: inputs[key] for key in self.keys}

class Masked(Old):
    keys = ["input_ids", "attention_mask"]

class Padded(Old):
    keys = ["input_ids"]

class Plain(torch.utils.data.Dataset):
    def __init__(self, data_files, tokenizer, processor, config, max_samples):
        self.rows = [{config.prompt_key: f"{data_files[0]} {max_samples}"}] * 9

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

class Broken(RLHFDataset):
    def __getitem__(self, index):
        return {"prompt": "x" * (1 // (1 - index))}
"""


@pytest.fixture
def custom(write, parquet):
    def custom(name, source=None, **data):
        return load(
            source or parquet(ROWS), custom_cls={"path": str(write("set.py", PLUGIN)), "name": name}, **data
        )

    return custom


def test_a_custom_class_extends_verls(custom):
    assert_are_the_rows(custom("RLHFDataset"))
    assert [p.row["limit"] for p in custom("Mapped", max_prompt_length=99)] == [99] * 3
    prompts = custom("New")
    assert_are_the_rows(prompts)
    added = {"index": 1, "tools_kwargs": {}, "interaction_kwargs": {}, "weight": 2}
    assert json.loads(json.dumps(prompts[1].row)) == ROWS[1] | added


@pytest.mark.parametrize("name", ["Old", "Masked", "Padded"])
def test_a_custom_class_may_tokenise_for_itself(custom, name):
    prompts = custom(name)
    assert [p.token_ids for p in prompts] == TOKENS
    assert all(p.row.keys() == ROWS[0].keys() for p in prompts)
    cut = custom(name, truncation="left", max_prompt_length=5, train_max_samples=2, shuffle=False)
    assert [p.token_ids for p in cut] == [ids[-5:] for ids in TOKENS[:2]]


def test_a_custom_class_may_make_its_own_rows(custom):
    assert [p.content for p in custom("Plain", "a://b", prompt_key="q", train_max_samples=2)] == [
        "a://b 2"
    ] * 2


def test_a_custom_class_gets_the_validation_split(custom, tmp_path):
    splits("train", "test").save_to_disk(tmp_path / "both")
    assert [p.content for p in custom("RLHFDataset", tmp_path / "both", split="val")] == ["test"]


def test_a_broken_custom_class_is_named(custom):
    with pytest.raises(UserError, match="data.custom_cls: .*no 'Plane'"):
        custom("Plane")
    with pytest.raises(
        UserError, match=r"Broken on data.train_files, item 1: ZeroDivisionError at .*set.py:\d+"
    ):
        custom("Broken")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "directory"])
def test_the_fingerprint_covers_every_column_and_not_the_path(tmp_path, suffix):
    def compute_fingerprint(name, last_answer):
        dataset = datasets.Dataset.from_dict({"prompt": ["q"] * 100, "answer": ["a"] * 99 + [last_answer]})
        path = tmp_path / f"{name}.{suffix}"
        writers = {"jsonl": dataset.to_json, "csv": dataset.to_csv, "parquet": dataset.to_parquet}
        writers.get(suffix, dataset.save_to_disk)(path)
        return load_prompts(Config(data={"train_files": str(path)}), TOKENIZER, "train").compute_fingerprint()

    assert compute_fingerprint("first", "a") == compute_fingerprint("copy", "a")
    assert compute_fingerprint("second", "a") != compute_fingerprint("edited", "b")
