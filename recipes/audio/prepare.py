"""Write clips of one to six beeps, as WAV and FLAC at several rates. The task is to count them."""

import argparse
import json
from pathlib import Path

import numpy as np
import soundfile

QUESTION = "<audio>How many beeps are there? End with the number."


def make_clip(beeps, rate, draw):
    """Two seconds, in eight places for a beep."""
    time = np.arange(rate // 4) / rate
    beep = 0.4 * np.sin(2 * np.pi * draw.uniform(400, 1500) * time) * (time < 0.12)
    return np.outer(draw.permutation(8) < beeps, beep).ravel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("data/audio"))
    folder, draw = parser.parse_args().output, np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ("val", 64), ("train", 512):
        with (folder / f"{split}.jsonl").open("w") as rows:
            for number in range(count):
                beeps, rate = int(draw.integers(1, 7)), int(draw.choice([8000, 16_000, 44_100]))
                file = folder / f"{split}-{number}.{draw.choice(['wav', 'flac'])}"
                soundfile.write(file, make_clip(beeps, rate, draw), rate)
                row = {
                    "data_source": "beeps",
                    "prompt": QUESTION,
                    "audios": [str(file)],
                    "ground_truth": beeps,
                }
                print(json.dumps(row), file=rows)


if __name__ == "__main__":
    main()
