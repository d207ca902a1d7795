"""Data files as people, spreadsheets and pandas save them: the right rows, or an error with the cause."""

import csv
import io
import json
import zlib

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_tokenizer

from sharding.errors import UserError
from trainer.config import Config
from trainer.data import load_prompts
from trainer.data.csv_records import CsvParser

TOKENIZER = make_tokenizer()
ROWS = [{"prompt": "q1", "ground_truth": 4, "level": "a"}, {"prompt": "q2", "ground_truth": 5, "level": "b"}]
FRAME = pd.DataFrame(ROWS)
CSV_TEXT = "prompt,ground_truth,level\nq1,4,a\nq2,5,b\n"


@pytest.fixture
def load_file(tmp_path):
    def load_file(name, content, **data):
        path = tmp_path / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        elif isinstance(content, datasets.Dataset):
            content.save_to_disk(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_prompts(Config(data={"train_files": str(path), **data}), TOKENIZER, "train")

    return load_file


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def get_rows(prompts):
    return [prompt.row for prompt in prompts.all()]


def get_ground_truths(prompts):
    return [prompt.ground_truth for prompt in prompts.all()]


EQUIVALENT_FILES = {
    "uppercase.csv": CSV_TEXT.replace("prompt,ground_truth,level", "PROMPT,GROUND_TRUTH,LEVEL"),
    "words.csv": CSV_TEXT.replace("prompt,ground_truth,level", "Prompt,Ground Truth,Level"),
    "space_after_comma.csv": CSV_TEXT.replace(",", ", "),
    "prompt_last.csv": "ground_truth,level,prompt\n4, a, q1\n5, b, q2\n",
    "space_before_quote.csv": 'prompt,ground_truth,level\nq1, "4", "a" \nq2, "5", "b"\n',
    "aligned.csv": "prompt  , ground_truth, level\nq1      , 4           , a\nq2      , 5           , b\n",
    "sep_line.csv": "\ufeffsep=;\r\n" + CSV_TEXT.replace(",", ";"),
    "sep_line_pipe.csv": '"sep=|"\n' + CSV_TEXT.replace(",", "|"),
    "title.csv": "Sums; week 3\n" + CSV_TEXT,
    "padded_title.csv": "Sums,,\n,,\n" + CSV_TEXT,
    "title_named_prompt.csv": "Prompt,,\n" + CSV_TEXT,
    "title_with_quote.tsv": '"Sums, part 1\n' + CSV_TEXT.replace(",", "\t"),
    "title_with_commas.csv": "Sums, easy, week 3\n" + CSV_TEXT.replace(",", ";"),
    "comments.csv": "# Exported: 2024-01-02\n# By: a, b, c\n" + CSV_TEXT,
    "delimiter_after_rows.csv": "prompt,ground_truth,level\nq1,4,a,\nq2,5,b,\n",
    "delimiter_after_header.csv": CSV_TEXT.replace("level", "level,"),
    "concatenated.csv": CSV_TEXT.replace("q2", "\ufeffprompt,ground_truth,level\nq2"),
    "carriage_returns.csv": CSV_TEXT.replace("\n", "\r"),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "records", "split")},
    "table.json": FRAME.to_json(orient="table", index=False),
    "indented_columns.json": FRAME.to_json(indent=2),
    "uppercase_columns.json": FRAME.rename(columns=str.upper).to_json(),
    "columns.jsonl": FRAME.to_json(),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "wrapped.json": json.dumps({"version": 1, "examples": ROWS}),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "indented_objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "carriage_returns.jsonl": format_json_lines(ROWS).replace("\n", "\r"),
    "mixed_case.jsonl": format_json_lines(ROWS).replace("ground_truth", "Ground_Truth"),
    "camel_case.jsonl": format_json_lines(ROWS).replace("ground_truth", "groundTruth", 1),
    "uppercase.parquet": pa.Table.from_pandas(FRAME.rename(columns=str.upper)),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_file_has_the_rows_of_the_clean_file(load_file, name):
    prompts = load_file(name, EQUIVALENT_FILES[name])
    assert get_rows(prompts) == ROWS
    assert get_ground_truths(prompts) == [4, 5]
    assert prompts.has_ground_truth
    assert sorted(prompts.columns) == sorted(ROWS[0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,Ground Truth\nq1,4\n"),
        ("a.csv", "prompt,reward_model.ground_truth\nq1,4\n"),
        ("a.csv", "prompt,ground_truth\nq1, 4\n"),
        ("a.csv", "prompt,Reward Model\nq1,{'ground_truth': 4}\n"),
        ("a.jsonl", '{"prompt": "q1", "Ground_Truth": 4}'),
        ("a.jsonl", '{"prompt": "q1", "reward_model": {"Ground Truth": 4}}'),
        ("a.parquet", pa.table({"prompt": ["q1"], "reward_model.ground_truth": [4]})),
    ],
)
def test_ground_truth_is_found_under_any_spelling(load_file, name, content):
    prompts = load_file(name, content)
    assert get_ground_truths(prompts) == [4]
    assert prompts.has_ground_truth


def test_flattened_columns_are_nested_again(load_file):
    rows = [{"prompt": "q", "reward_model": {"style": "rule", "ground_truth": 4}, "extra_info": {"index": 0}}]
    assert get_rows(load_file("a.csv", pd.json_normalize(rows).to_csv())) == rows


def test_other_columns_keep_their_case_if_the_prompt_column_is_exact(load_file):
    prompts = load_file("a.csv", "Question,Answer,Data Source\nq,a,sums\n", prompt_key="Question")
    assert get_rows(prompts) == [{"Question": "q", "Answer": "a", "data_source": "sums"}]


def test_spaces_are_kept_in_prompts_and_quoted_cells(load_file):
    prompts = load_file("a.csv", 'prompt,ground_truth\n  x = 1," a "\nAnswer: , b \n')
    assert [prompt.content for prompt in prompts.all()] == ["  x = 1", "Answer: "]
    assert get_ground_truths(prompts) == [" a ", "b"]


@pytest.mark.parametrize("prompt", ['"Hello" in French', '"a" or "b"', 'a 5" nail', '"" is empty'])
def test_tsv_cell_with_quotes_is_read_as_typed(load_file, prompt):
    prompts = load_file("a.tsv", f"prompt\tground_truth\n{prompt}\t4\nq2\t5\n")
    assert [row["prompt"] for row in get_rows(prompts)] == [prompt, "q2"]


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello, world\nHow many words?", "q2"],
        ["It costs 1,000 dollars.\nHow much is that?", "q2"],
        [f"List: {index},2\nSum?" for index in range(3)],
        ["List: 1,2\nSum?", "a\nb", "c\nd", "q4", "q5", "q6"],
    ],
)
def test_multiline_cells_with_commas_are_not_stray_quotes(load_file, texts):
    frame = pd.DataFrame({"prompt": texts, "ground_truth": 3})
    assert get_rows(load_file("a.csv", frame.to_csv(index=False))) == frame.to_dict("records")


@pytest.mark.parametrize(
    ("prompt", "ground_truth"), [("Let A=(1,2).\nFind its norm.", "x"), ("Tom has $1,200\nHow much?", 3)]
)
def test_commas_in_brackets_and_amounts_do_not_make_a_line_a_row(load_file, prompt, ground_truth):
    frame = pd.DataFrame({"prompt": [prompt, "q2", "q3"], "ground_truth": ground_truth})
    assert get_rows(load_file("a.csv", frame.to_csv(index=False))) == frame.to_dict("records")


def test_indentation_of_every_unquoted_prompt_is_kept(load_file):
    frame = pd.DataFrame({"id": [1, 2], "prompt": ["    return x", "a, b"]})
    assert get_rows(load_file("a.csv", frame.to_csv(index=False))) == frame.to_dict("records")


def test_a_point_after_zero_is_a_decimal_point_beside_a_column_with_commas(load_file):
    prompts = load_file("a.tsv", "prompt\tground_truth\tids\nq1\t0.125\t1,2\n")
    assert get_ground_truths(prompts) == [0.125]


@given(
    rows=st.lists(st.lists(st.text('a ,;\t"\n', max_size=5), min_size=2, max_size=3), max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_parser_reads_what_the_csv_module_writes(rows, delimiter, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    records = CsvParser(file.getvalue(), delimiter, "a.csv").iterate_records()
    assert [record.cells for record in records] == [row for row in rows if "".join(row).strip()]


FIRST_LINE = '{"prompt": "q"}\n'
LARGE_INTEGER = '{"prompt": "q", "n": ' + "1" * 5000 + "}"
INVALID_FILES = {
    "two_truths.csv": (
        "prompt,ground_truth,Ground Truth\nq,4,5\n",
        "line 2: the columns 'ground_truth' and 'Ground Truth' both match",
    ),
    "flat_and_dotted.csv": ("prompt,ground_truth,reward_model.ground_truth\nq,4,5\n", "both match"),
    "two_truths.jsonl": (
        FIRST_LINE + '{"prompt": "q", "Ground_Truth": 4, "ground truth": 5}',
        "line 2: .*both match",
    ),
    "duplicate_key.jsonl": (FIRST_LINE + '{"prompt": "a", "prompt": "b"}', "line 2: .*key 'prompt' twice"),
    "unclosed_quote.tsv": ('prompt\tn\nq1\t1\n"q2\t2\nq3\t3\n', "line 3: .*starts with a double quote"),
    "merged.tsv": ('prompt\tn\n"q1\t1\nq2\t2\na 5"\t3\n', "line 2: .*ends on line 4.*stray quote"),
    "merged.csv": ('prompt,n\nq0,0\n"q1,1\nq2",2\n', "line 3: .*stray quote"),
    "merged_padded.csv": ('prompt,n\n"q1, a\nq2", b\n', "line 2: .*stray quote"),
    "merged_last_column.csv": ('prompt,n\nq1,"a\nq2,b"\n', "line 2: .*stray quote"),
    "unescaped_quotes.csv": ('prompt,n\n"say "hi" now",1\n', "line 2: .*double the quotes"),
    "unquoted_comma.csv": ("prompt,n\nq1,4,\nq2,5\n", "line 2: 3 cells under 2"),
    "prompt_as_value.csv": ("question,type\nq1,prompt\nq2,other\n", "no column 'prompt' in its first row"),
    "totals.csv": ("prompt,n\nq1,4\nq2,5\nTotal,9\n", "line 4: this is a totals row"),
    "formula_error.csv": ("prompt,ground_truth\nq1,4\nq2,#REF!\n", "line 3: the cell #REF!"),
    "decimal_comma.csv": ("prompt;ground_truth\nq1;4\nq2;0,5\n", "line 3: .*'0,5' is ambiguous"),
    "thousands_point.csv": ("prompt;ground_truth;n\nq1;1.234;0,5\n", "line 2: .*'1.234' is ambiguous"),
    "code_fence.csv": ("```csv\nprompt\nq1\n```\n", "Markdown code fence"),
    "windows_1252.csv": ("prompt\nq1\nCafé\n".encode("cp1252"), "line 3: the text is not UTF-8"),
    "utf_16_without_bom.csv": (CSV_TEXT.encode("utf-16-le"), "not UTF-8"),
    "utf_16_without_bom.jsonl": (FIRST_LINE.encode("utf-16-le"), "not UTF-8"),
    "comment.jsonl": ("// sums\n" + FIRST_LINE, "line 1: .*JSON has no comments"),
    "python_repr.jsonl": (FIRST_LINE + "{'prompt': 'q'}", "line 2: .*straight double quotes"),
    "commas.jsonl": ('{"prompt": "q"},\n' + FIRST_LINE, "line 1: .*a comma follows the object"),
    "integer.jsonl": (FIRST_LINE + LARGE_INTEGER, "line 2: an integer has 5,000 digits"),
    "integer.json": (f'[\n{{"prompt": "q"}},\n{LARGE_INTEGER}]', "line 3: an integer has 5,000 digits"),
    "deep.jsonl": (FIRST_LINE + "[" * 200_000 + "]" * 200_000, "line 2: .*nested more than 100"),
    "deep.json": ("[\n" + "[" * 200_000 + "]" * 200_001, "line 2: .*nested more than 100"),
    "too_deep_to_copy.jsonl": (
        FIRST_LINE + '{"prompt": "q", "n": ' + "[" * 900 + "]" * 900 + "}",
        "line 2: .*nested more than 100",
    ),
    "deep_cell.csv": ("prompt,reward_model\nq," + "[" * 200_000, "line 2: reward_model is"),
    "media.jsonl": (FIRST_LINE + '{"prompt": "q", "multi_modal_data": "x"}', "line 2: multi_modal_data is"),
    "role.jsonl": (
        FIRST_LINE + '{"prompt": [{"role": "User", "content": "q"}]}',
        "line 2: .*role 'User'. Write it as 'user'",
    ),
    "timestamp.parquet": (
        pa.table({"prompt": ["a", "b"], "day": pa.array([0, 2**60], pa.timestamp("ms"))}),
        "row 2: a value cannot be read",
    ),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_with_its_cause(load_file, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_file(name, content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('prompt;ground_truth\nq;"0,5"\n', ["0,5"]),
        ("prompt\tground_truth\nq\t1,000\n", ["1,000"]),
        ('prompt,ground_truth\n"a,1\nb","2"\n', [2]),
        ("prompt,ground_truth\nq1,4\nq2,5\nSum,7\n", [4, 5, 7]),
    ],
)
def test_unambiguous_cells_pass_the_csv_checks(load_file, content, expected):
    assert get_ground_truths(load_file("a.csv", content)) == expected


@pytest.mark.parametrize("missing_value", [None, " ", float("nan")])
def test_first_row_without_ground_truth_is_recorded(load_file, missing_value):
    rows = [{"prompt": "q", "ground_truth": value} for value in (0, missing_value, missing_value)]
    prompts = load_file("a.jsonl", format_json_lines(rows))
    assert not prompts.has_ground_truth
    assert prompts.first_row_without_ground_truth.endswith("a.jsonl, line 2")


def make_tool_call_row(arguments, ground_truth):
    tool_calls = [{"function": {"name": "f", "arguments": arguments}}]
    return {
        "prompt": [
            {"role": "assistant", "content": "a", "tool_calls": tool_calls},
            {"role": "user", "content": "q"},
        ],
        "reward_model": {"ground_truth": ground_truth},
        "extra_info": {"cases": [[arguments]], "values": [1, None]},
        "hint": None,
    }


NESTED_ROWS = [make_tool_call_row({"a": 1}, {"x": 1}), make_tool_call_row({"b": {"c": 2}}, {"y": 2})]


def test_arrow_rows_have_only_their_own_keys_at_every_depth(load_file):
    table = pa.Table.from_pylist(NESTED_ROWS)
    assert table.to_pylist() != NESTED_ROWS
    assert get_rows(load_file("a.parquet", table)) == NESTED_ROWS
    assert get_rows(load_file("directory", datasets.Dataset(table))) == NESTED_ROWS


def test_custom_dataset_rows_have_only_their_own_keys(load_file, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("from verl.utils.dataset import RLHFDataset\n")
    custom_cls = {"path": str(plugin), "name": "RLHFDataset"}
    prompts = load_file("a.jsonl", format_json_lines(NESTED_ROWS), custom_cls=custom_cls)
    assert [prompt.content for prompt in prompts.all()] == [row["prompt"] for row in NESTED_ROWS]
    assert get_ground_truths(prompts) == [{"x": 1}, {"y": 2}]


def test_parquet_json_columns_are_decoded_with_their_own_nulls(load_file):
    truths = [{"a": None}, [1]]
    column = pa.array(map(json.dumps, truths), pa.json_())
    prompts = load_file("a.parquet", pa.table({"prompt": ["q1", "q2"], "ground_truth": column}))
    assert get_ground_truths(prompts) == truths


@pytest.mark.parametrize(
    ("name", "content", "checksummed_texts"),
    [
        ("a.parquet", pa.Table.from_pylist(NESTED_ROWS), ['aq{"x": 1, "y": null}', 'aq{"x": null, "y": 2}']),
        ("a.csv", "ground_truth,prompt\n4 , q1\n5, q2\n", [' q1"4 "', ' q2"5"']),
        ("a.csv", CSV_TEXT, ["q14", "q25"]),
    ],
)
def test_checksums_match_checkpoint_format_1(load_file, name, content, checksummed_texts):
    assert load_file(name, content).checksums == [zlib.crc32(text.encode()) for text in checksummed_texts]


def test_row_without_a_required_column_is_found(load_file):
    prompts = load_file("a.jsonl", format_json_lines([*ROWS, {"prompt": "q3", "Ground Truth": 6}]))
    assert prompts.find_row_without(["ground_truth"]) is None
    assert prompts.find_row_without(["ground_truth", "level"]).origin.endswith("a.jsonl, line 3")
