"""Reward functions as users write them, run in real grader processes."""

import math
import os
import textwrap
from pathlib import Path

import psutil
import pytest

from rollout.episodes import EpisodeThread
from sharding.errors import UserError
from trainer.config import load_settings
from trainer.records import Answer, Prompt
from trainer.rewards.grader import Grader

CHAT = [{"role": "user", "content": "2 + 2?"}]
REQUIRED = ["data.train_files=unused", "actor_rollout_ref.model.path=unused"]
BATCH = "reward.reward_manager.name=batch"


def prompt(content=CHAT, data_source="sums", ground_truth="4", **columns):
    return Prompt([1], content, data_source, ground_truth, {"prompt": content, **columns}, "row 0")


def completions(*texts):
    """One token for each character."""
    return [Answer([ord(c) for c in text], text) for text in texts]


def outcomes(grades):
    assert all(math.isnan(grade.reward) == bool(grade.failure) for grade in grades)
    return [grade.failure.blame if grade.failure else grade.reward for grade in grades]


class Bench:
    def __init__(self):
        self.thread = EpisodeThread()
        self.graders = []

    def start(self, source, *overrides, ranks=1):
        if source is not None:
            Path("reward.py").write_text(textwrap.dedent(source))
            overrides = ("custom_reward_function.path=reward.py", *overrides)
        self.graders.append(Grader(load_settings([*REQUIRED, *overrides]).config, ranks))
        self.thread.run(self.graders[-1].start())
        return self.graders[-1]

    def submit(self, *groups):
        return self.thread.start(self.graders[-1].grade(groups, 3, 10))

    def grade(self, *texts, **row):
        return self.submit((prompt(**row), completions(*texts))).result(timeout=60)[0]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children())
    bench = Bench()
    yield bench
    for grader in bench.graders:
        bench.thread.run(grader.close())
    bench.thread.close()
    assert set(psutil.Process().children()) <= before


def test_built_in_scorers_follow_the_data_source(bench):
    grader = bench.start(None)
    assert outcomes(bench.grade("#### 4.0", "#### 5", "4", data_source="openai/gsm8k")) == [1, 0, 0]
    (grade,) = bench.grade("Answer: 5", data_source="aime24")
    assert (grade.reward, grade.extras) == (-1, {"score": -1, "acc": False, "pred": "5"})
    assert bench.submit().result() == [] and bench.grade() == []

    grader.check(["openai/gsm8k"], True)
    with pytest.raises(UserError, match="did you mean 'openai/gsm8k'"):
        grader.check(["gsm8k"], True)
    with pytest.raises(UserError, match="reward_model.ground_truth"):
        grader.check(["openai/gsm8k"], False)
    with pytest.raises(UserError, match="reward_kwargs"):
        bench.start(None, "+custom_reward_function.reward_kwargs.method=flexible")


def test_loading_does_not_count_against_a_deadline(bench):
    source = """
        import time
        time.sleep(1.1)
        def compute_score(solution_str):
            return 1
    """
    bench.start(source, "reward.timeout=1")
    assert outcomes(bench.grade("x")) == [1]


def test_verl_style_gets_what_it_names(bench):
    source = """
        def compute_score(data_source, solution_str, ground_truth, extra_info, scale, level, messages,
                          finish_reason, **kwargs):
            print("noise" * 10, flush=True)
            extra_info["seen"] = extra_info.get("seen", 0) + 1
            return {"score": scale * (solution_str == ground_truth), "got": [data_source, extra_info, level,
                    messages[-1], len(messages), finish_reason, sorted(kwargs)]}
    """
    grader = bench.start(source, "+custom_reward_function.reward_kwargs.scale=2")
    info = {"index": 7}
    right, wrong = bench.grade("4", "5", extra_info=info, level=(1, 2), topic="t")
    assert (right.reward, right.extras["acc"], wrong.reward) == (2, 2, 0)
    reply = {"role": "assistant", "content": "5"}
    assert wrong.extras["got"] == [
        "sums",
        {"index": 7, "seen": 1},
        [1, 2],
        reply,
        2,
        "stop",
        ["prompt", "topic"],
    ]
    assert info == {"index": 7}
    assert bench.grade("4", content="text", level=1, extra_info=None)[0].extras["got"][1] == {"seen": 1}

    grader.check(["anything"], False, ["level"])
    with pytest.raises(UserError, match="needs 'level'.*did you mean 'levels'"):
        grader.check(["anything"], False, ["levels"])


def test_results_become_plain_values(bench):
    source = """
        import decimal, numpy as np, pathlib
        def compute_score(solution_str):
            return eval(solution_str)
    """
    bench.start(source)
    assert outcomes(bench.grade("True", "np.bool_(1)", "np.float32(.5)", "decimal.Decimal(2)")) == [
        1,
        1,
        0.5,
        2,
    ]
    (grade,) = bench.grade("dict(score=np.int8(3), a=np.arange(2), p=pathlib.Path('x'), gap=np.nan)")
    assert grade.extras == {"score": 3, "a": [0, 1], "p": "x", "acc": 3}
    (grade,) = bench.grade("dict(score=1, too_long_for_json=10**5000)")
    assert grade.extras == {"score": 1, "acc": 1}


def test_graders_are_light_and_see_the_users_own_modules(bench):
    for name in ("rollout", "trainer", "grader"):
        Path(f"{name}.py").write_text("MINE = 1")
    source = """
        import os, sys
        heavy = sorted({"torch", "numpy", "trainer", "rollout", "sharding"} & set(sys.modules))
        import grader, rollout, trainer
        from verl.utils.reward_score import _default_compute_score, gsm8k
        from verl.utils.reward_score.math import last_boxed_only_string
        def compute_score(solution_str, ground_truth):
            return {"score": gsm8k.compute_score(solution_str, ground_truth, method="flexible"),
                    "heavy": heavy, "session": os.getsid(0),
                    "mine": grader.MINE + rollout.MINE + trainer.MINE}
    """
    bench.start(source)
    (grade,) = bench.grade("It is 4.")
    assert (grade.reward, grade.extras["heavy"], grade.extras["mine"]) == (1, [], 3)
    assert grade.extras["session"] != os.getsid(0)


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        (None, ["custom_reward_function.path=absent.py"], "absent.py does not exist"),
        (None, ["custom_reward_function.path=pkg://absent"], "No module named 'absent'"),
        ("x = 1\ndef f(:", [], r"SyntaxError at .*reward.py:2"),
        ("x = 1\n\nimport absent", [], r"reward.py:3: No module named 'absent'. Install"),
        ("import os\nos._exit(4)", [], "exit code 4 while it loaded"),
        ("def compute_scores(): pass", [], "Did you mean 'compute_scores'"),
        ("compute_score = 1", [], "not a function"),
        ("def compute_score(solution): pass", [], "did you mean 'solution_str'"),
        ("def compute_score(solution_str, /): pass", [], "by keyword"),
        ("def compute_score(solution_strs): pass", [], "reward_manager.name=batch"),
        ("def compute_score(solution_str): pass", [BATCH], "passes lists"),
        (
            "def compute_score(scale=1): pass",
            ["+custom_reward_function.reward_kwargs.scal=2"],
            "mean 'scale'",
        ),
    ],
)
def test_a_broken_plugin_is_refused_in_one_line(bench, source, overrides, message):
    with pytest.raises(UserError, match=message) as caught:
        bench.start(source, *overrides)
    assert "\n" not in str(caught.value)


def test_prime_calls_by_position(bench):
    source = "def compute_score(task, text, truth):\n    return (task, text) == ('sums', truth), 'metadata'"
    bench.start(source, "reward.reward_manager.name=prime")
    assert outcomes(bench.grade("4", "5")) == [1, 0]


def test_batch_sees_the_whole_step_in_one_call(bench):
    source = """
        def compute_score(data_sources, solution_strs, ground_truths, extra_infos, bonus):
            extra_infos[0]["first"], size = True, len(data_sources)
            return [None if text == "?" else {"score": (text == truth) + bonus, "of": size, **info}
                    for text, truth, info in zip(solution_strs, ground_truths, extra_infos)]
    """
    assert bench.start(source, BATCH, "+reward.reward_kwargs.bonus=10").whole_step
    groups = (prompt(extra_info={}), completions("4", "5")), (prompt(ground_truth="5"), completions("?", "5"))
    first, second = bench.submit(*groups).result()
    assert outcomes(first + second) == [11, 10, "response", 11]
    assert first[1].extras == {"score": 10, "acc": 10, "of": 4}


def test_the_overlong_buffer_leaves_extras_unpenalised(bench):
    keys = ["enable=true", "len=4", "penalty_factor=2", "log=true"]
    overrides = ["data.max_response_length=8", *(f"reward.overlong_buffer.{key}" for key in keys)]
    bench.start("def compute_score():\n    return {'score': 1}", *overrides)
    grades = bench.grade("x" * 4, "x" * 5, "x" * 8)
    assert outcomes(grades) == [1, 0.5, -1]
    assert grades[1].extras == {"score": 1, "acc": 1, "overlong_reward": -0.5, "overlong": True}


def test_trl_style_gets_a_group_as_lists(bench):
    source = """
        def compute_score(prompts, completions, completion_ids, level, trainer_state, log_extra, **kwargs):
            log_extra("got", list(zip(prompts, completions, completion_ids, level)))
            kwargs.pop("log_metric")("progress", trainer_state.global_step / trainer_state.max_steps)
            assert not kwargs
            return [len(completions)] * len(completions)
    """
    bench.start(source)
    got = [CHAT, [{"role": "assistant", "content": "b"}], [98], 5]
    assert bench.grade("a", "b", level=5)[1].extras == {
        "got": got,
        "progress": 0.2,
        "compute_score": 2,
        "acc": 2,
    }
    assert bench.grade("a", content="text", level=5)[0].extras["got"] == ["text", "a", [97], 5]


def test_trainer_state_counts_finished_steps(bench):
    source = """
        def compute_score(completions, trainer_state):
            return [{"score": 0} | vars(trainer_state)]
    """
    grader = bench.start(source, "trainer.total_epochs=2")

    def get_state(step, **options):
        [[grade]] = bench.thread.run(grader.grade([(prompt(), completions("a"))], step, 10, **options))
        return [grade.extras[name] for name in ("global_step", "epoch", "max_steps", "num_train_epochs")]

    assert get_state(1) == [0, 0, 10, 2]
    assert get_state(4, epoch=0.6) == [3, 0.6, 10, 2]
    assert get_state(0, validation=True) == [0, 0, 10, 2]
    assert get_state(5, epoch=1.0, validation=True) == [5, 1, 10, 2]


@pytest.mark.parametrize(
    ("parameters", "manager", "reported"),
    [
        ("solution_str, ground_truth", "naive", "ground_truth"),
        ("solution_strs, ground_truths", "batch", "ground_truths"),
        ("task, text, truth", "prime", "truth"),
        ("completions, ground_truth=None", "naive", "ground_truth"),
        ("solution_str, **kwargs", "naive", None),
    ],
)
def test_a_missing_ground_truth_is_reported_with_the_columns(bench, parameters, manager, reported):
    grader = bench.start(f"def compute_score({parameters}): pass", f"reward.reward_manager.name={manager}")
    assert grader.check(["sums"], True, ["prompt", "reward_model"]) == []
    notices = grader.check(["sums"], False, ["prompt", "label"])
    if reported is None:
        assert notices == []
    else:
        [notice] = notices
        assert f"compute_score takes {reported!r}" in notice and "'prompt', 'label'" in notice


def test_trl_style_gets_a_ground_truth_from_any_column(bench):
    source = "def compute_score(completions, ground_truth): return [int(truth) for truth in ground_truth]"
    grader = bench.start(source)
    assert grader.check(["sums"], True, ["prompt", "reward_model"]) == []
    assert outcomes(bench.grade("a", "b", reward_model={"ground_truth": "4"})) == [4, 4]


@pytest.mark.parametrize("failure", ["1 / 0", "os._exit(1)"])
def test_a_failed_batch_call_fails_only_the_response_that_caused_it(bench, failure):
    source = f"""
        import os
        def compute_score(solution_strs):
            if "bad" in solution_strs:
                {failure}
            return [len(solution_strs)] * len(solution_strs)
    """
    bench.start(source, BATCH, "reward.retries=0")
    groups = [(prompt(), completions("a", "b")), (prompt(), completions("bad", "c"))]
    first, second = bench.submit(*groups).result(timeout=60)
    assert outcomes(first + second) == [3, 3, "response", 3]


def test_weighted_functions_of_mixed_styles(bench):
    source = """
        class Length:
            async def __call__(self, completion_ids, **kwargs):
                return [None if ids[0] == ord("-") else 1 / (len(ids) - 1) for ids in completion_ids]
        length = Length()
        def exact(solution_str, ground_truth, hit):
            return {"score": hit * (solution_str == ground_truth), "pred": solution_str}
        def never(completions):
            return [None] * len(completions)
    """
    names = "custom_reward_function.name=[length,exact,never]"
    options = "+custom_reward_function.reward_kwargs.hit=3"
    bench.start(source, names, options, "custom_reward_function.weights=[0.5,2,1]", "reward.num_workers=1")
    grades = bench.grade("42", "x", "-1", ground_truth="42")
    assert outcomes(grades) == [6.5, "response", 0]
    assert grades[0].extras == {"length": 1, "exact": 3, "score": 6.5, "acc": 6.5, "pred": "42"}
    assert "length" not in grades[2].extras

    bench.start(source, "custom_reward_function.name=never")
    assert outcomes(bench.grade("a")) == ["response"]


def test_annotations_may_name_what_is_not_imported(bench):
    bench.start("def compute_score(solution_str: Text, ground_truth) -> Score: return len(solution_str)")
    assert outcomes(bench.grade("abc")) == [3]


def test_a_reward_may_run_its_own_closure_in_a_child_process(bench):
    bench.start("""
        import multiprocessing

        def compute_score(solution_str):
            length = multiprocessing.Value("i")
            child = multiprocessing.Process(target=lambda: setattr(length, "value", len(solution_str)))
            child.start()
            child.join()
            return length.value
    """)
    assert outcomes(bench.grade("abc")) == [3]


def test_a_reward_may_choose_how_children_start_and_use_the_threads_event_loop(bench):
    bench.start("""
        import asyncio, multiprocessing

        multiprocessing.set_start_method("spawn")

        def compute_score(solution_str):
            spawns = multiprocessing.get_start_method() == "spawn"
            return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 5 * spawns))
    """)
    assert outcomes(bench.grade("a", "b")) == [5, 5]
