"""Asks for a sum, and allows one more try after a wrong answer. It needs only the openai package."""

import re

from openai import AsyncOpenAI

SCORES = (1.0, 0.5)  # For a right answer at each try.


async def run(*, row, base_url, api_key):
    chat, truth = row["prompt"], str(row["reward_model"]["ground_truth"])
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for score in SCORES:
            [choice] = (
                await client.chat.completions.create(model="policy", messages=chat, max_tokens=16)
            ).choices
            if choice.finish_reason == "stop" and re.findall("[0-9]+", choice.message.content)[-1:] == [
                truth
            ]:
                return {"score": score, "acc": 1.0}
            chat += [choice.message, {"role": "user", "content": "Try again, briefly."}]
    return {"score": 0.0, "acc": 0.0}
