"""Write sums that a small model cannot work out by itself. Two worked products show the call."""

import argparse
import json
import operator
import random
from pathlib import Path

QUESTIONS = {
    "What is {} times {}?": operator.mul,
    "Add {} and {}.": operator.add,
    "What is {} minus {}?": operator.sub,
    "Multiply {} by {}.": operator.mul,
}


def example(a, b):
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}}
    return [
        {"role": "user", "content": f"What is {a} times {b}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


def make_row(draw):
    (text, operation), a, b = (
        draw.choice([*QUESTIONS.items()]),
        draw.randrange(500, 1000),
        draw.randrange(12, 500),
    )
    return {
        "data_source": "arithmetic",
        "prompt": [*example(7, 131), *example(204, 6), {"role": "user", "content": text.format(a, b)}],
        "reward_model": {"ground_truth": operation(a, b)},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("data/calculator"))
    folder, draw = parser.parse_args().output, random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ("val", 48), ("train", 400):
        (folder / f"{split}.jsonl").write_text(
            "".join(f"{json.dumps(make_row(draw))}\n" for _ in range(count))
        )


if __name__ == "__main__":
    main()
