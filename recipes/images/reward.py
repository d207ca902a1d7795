"""A reply scores 1 if its first word is the right one."""


def compute_score(solution_str, ground_truth):
    return float(solution_str.strip().lower().startswith(ground_truth))
