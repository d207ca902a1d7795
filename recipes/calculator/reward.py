"""An episode scores 1 if the last number of its last reply is right, and a little for a call that worked."""

import re


def compute_score(messages, ground_truth, extra_info):
    numbers = re.findall(r"[0-9]+", messages[-1]["content"])
    right = extra_info["end_reason"] == "answer" and numbers[-1:] == [str(ground_truth)]
    worked = extra_info["tool_calls"] > extra_info["tool_errors"]
    return {"score": 1.0 if right else 0.2 * worked, "acc": float(right)}
