"""A reply scores 1 if it ends within the token limit and its last number is the right sum."""

import re


def compute_score(solution_str, ground_truth, finish_reason):
    numbers = re.findall(r"[0-9]+", solution_str)
    return float(finish_reason == "stop" and numbers[-1:] == [str(ground_truth)])
