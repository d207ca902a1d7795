"""Draw pictures of one shape each. The question never changes, so only a model that looks can do well."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "<image>Is the shape a lucky colour? Answer yes or no."
COLOURS = {"yes": "red", "no": "blue"}  # The rule, which the model is not told.


def draw_picture(colour, draw):
    image, side = Image.new("RGB", (128, 128), "white"), draw.randrange(50, 100)
    left, top = (draw.randrange(128 - side) for _ in range(2))
    pen = ImageDraw.Draw(image)
    draw.choice([pen.ellipse, pen.rectangle])((left, top, left + side, top + side), colour)
    return image


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("data/images"))
    parser.add_argument(
        "--shuffle-images", action="store_true", help="a control: training rows get any picture"
    )
    options, draw = parser.parse_args(), random.Random(0)
    options.output.mkdir(parents=True, exist_ok=True)
    for split, repeats in ("val", 1), ("train", 16):  # Shuffled, a picture then comes with both answers.
        answers = [*COLOURS] * 16
        files = [options.output / f"{split}-{number}.png" for number in range(len(answers))]
        for answer, file in zip(answers, files, strict=True):
            draw_picture(COLOURS[answer], draw).save(file)
        answers, files = answers * repeats, files * repeats
        if options.shuffle_images and split == "train":
            draw.shuffle(files)
        rows = [
            {"data_source": "shapes", "prompt": QUESTION, "images": [str(file)], "ground_truth": answer}
            for answer, file in zip(answers, files, strict=True)
        ]
        (options.output / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
