"""From overrides and YAML files to a Config."""

from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from sharding.errors import UserError
from trainer.config import compose, keys, load_settings
from trainer.config.compose import DEFAULTS, SHIPPED_CONFIGS, flatten
from trainer.config.keys import A, M, R

CORRECTION = "algorithm.rollout_correction"


def read(key, *overrides, **where):
    return attrgetter(key)(load_settings(overrides, **where).config)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return {"config_path": str(path.parent), "config_name": path.stem}


def test_the_defaults_are_verls():
    loaded = load_settings()
    config, actor = loaded.config, loaded.config.actor
    assert loaded.without_effect == {}
    assert (config.algorithm.adv_estimator, config.data.train_batch_size, config.rollout.n) == (
        "gae",
        1024,
        1,
    )
    assert (actor.ppo_mini_batch_size, actor.clip_ratio_high, actor.clip_ratio_c) == (256, 0.2, 3)
    assert (actor.optim.lr, config.critic.optim.lr, actor.kl_loss_type) == (1e-6, 1e-5, "low_var_kl")
    assert config.trainer.logger == ["console"]


@pytest.mark.parametrize("file", sorted(SHIPPED_CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_a_shipped_config_loads_with_no_idle_key(file):
    assert load_settings(config_name=file.stem).without_effect == {}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.train_files=a.parquet", ["a.parquet"]),
        ("data.train_files=[a.parquet,b.parquet]", ["a.parquet", "b.parquet"]),
        ("data.train_files=['/my data/a.parquet', '~/b.parquet']", ["/my data/a.parquet", "~/b.parquet"]),
        ('trainer.logger=["console","wandb"]', ["console", "wandb"]),
        ("trainer.logger=[]", []),
        ("trainer.logger=null", []),
        ("+data.shuffle=False", False),
        ("++data.shuffle=false", False),
        (f"{A}.optim.betas=[0.8,0.95]", (0.8, 0.95)),
        (f"{R}.dtype=bf16", "bfloat16"),
        (f"{R}.n=null", 1),
        (f"{M}.path=~/models/lr=1e-6 (copy)", "~/models/lr=1e-6 (copy)"),
        ("trainer.experiment_name=数学", "数学"),
        ("trainer.experiment_name='a, b'", "a, b"),
        ("trainer.experiment_name=2025_01_02", "2025_01_02"),
        ("trainer.experiment_name=3.10", "3.10"),
        ("trainer.experiment_name=true", "true"),
        (f"{CORRECTION}.rollout_is_threshold=0.5_2", "0.5_2"),
        (f"{CORRECTION}.rollout_is_threshold='0.5_2'", "0.5_2"),
        (
            "reward.reward_kwargs={length_threshold:1_000,a:{b:null}}",
            {"length_threshold": 1000, "a": {"b": None}},
        ),
        ("data.apply_chat_template_kwargs={num_workers:2}", {"num_workers": 2}),
    ],
)
def test_a_value_arrives_as_it_was_meant(override, expected):
    assert read(override.lstrip("+").partition("=")[0], override) == expected


@pytest.mark.parametrize("form", ["{},{}", "'{},{}'", "[{}, {}]", "['{}','{}']"])
def test_rejection_tests_may_be_listed_in_any_way(form):
    tests, limits = form.format("token_k1", "seq_max_k2"), form.format("0.5_2", "3")
    given = read(
        CORRECTION, f"{CORRECTION}.rollout_rs={tests}", f"{CORRECTION}.rollout_rs_threshold={limits}"
    )
    assert (given.rollout_rs, given.rollout_rs_threshold) == ("token_k1,seq_max_k2", "0.5_2,3")


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        (f"{A}.grad_clip=2", f"{A}.optim.clip_grad", 2),
        ("critic.grad_clip=2", "critic.optim.clip_grad", 2),
        ("critic.optim.warmup_style=cosine", "critic.optim.lr_scheduler_type", "cosine"),
        (f"{A}.policy_loss.tau_neg=2", f"{A}.tau_neg", 2),
        (f"{A}.fsdp_config.mixed_precision.param_dtype=fp16", f"{R}.dtype", "float16"),
        ("custom_reward_function.reward_kwargs.k=2", "reward.custom_reward_function.reward_kwargs", {"k": 2}),
        ("reward_model.reward_kwargs.k=2", "reward.reward_kwargs", {"k": 2}),
        ("reward_model.reward_manager.name=prime", "reward.reward_manager.name", "prime"),
        ("reward.reward_manager=prime", "reward.reward_manager.name", "prime"),
        ("reward.reward_kwargs.overlong_buffer_cfg.len=2", "reward.overlong_buffer.len", 2),
        ("reward_model={overlong_buffer:{len:2},num_workers:3}", "reward.num_workers", 3),
    ],
)
def test_a_second_spelling(override, key, expected):
    assert read(key, override) == expected


def test_every_second_spelling_leads_somewhere():
    for spelling in keys.SECOND_SPELLINGS:
        key = keys.canonical(spelling)
        assert key in DEFAULTS or compose._is_group(key), spelling


def test_the_last_setting_wins_under_either_spelling():
    assert read(f"{A}.optim.clip_grad", f"{A}.grad_clip=2", f"{A}.optim.clip_grad=3") == 3
    assert read(f"{A}.optim.clip_grad", f"{A}.optim.clip_grad=3", f"{A}.grad_clip=2") == 2


def test_a_tilde_or_null_restores_the_default():
    assert read(f"{R}.n", f"~{R}.n", config_name="dapo") == 1
    assert read("reward.reward_manager.name", "~reward_model.reward_manager", config_name="dapo") == "naive"
    for override in ("~algorithm.filter_groups", "algorithm.filter_groups=null"):
        assert not read("algorithm.filter_groups.enable", override, config_name="dapo")
    assert read("reward.reward_kwargs", "reward.reward_kwargs={a:1,b:2}", "~reward.reward_kwargs.a") == {
        "b": 2
    }
    assert load_settings([f"{R}.name=vllm", f"~{R}.name", "critic.fsdp={}"]).without_effect == {}


@pytest.mark.parametrize(("follower", "leader"), keys.FOLLOWS.items())
def test_an_unset_key_follows_another(follower, leader):
    default = DEFAULTS[leader]
    others = {"": "model", "token-mean": "token-sum", "False": True, "True": False}
    default = "token-mean" if leader.endswith("loss_agg_mode") else default
    value = ["model"] if isinstance(default, list) else others.get(str(default), 7)
    assert read(follower, f"{leader}={value}") == value
    assert read(follower, f"{leader}={value}", f"{follower}=null") == value


def test_clip_ratio_fills_only_the_bound_that_is_not_given():
    actor = read(A, f"{A}.clip_ratio_high=0.28", f"{A}.clip_ratio=0.1")
    assert (actor.clip_ratio_low, actor.clip_ratio_high) == (0.1, 0.28)


@pytest.mark.parametrize("size", ["8", "'8'", "8.0"])
def test_an_unset_mini_batch_is_at_most_the_step(size):
    config = load_settings([f"data.train_batch_size={size}"]).config
    assert config.actor.ppo_mini_batch_size == config.critic.ppo_mini_batch_size == 8


def test_interpolation(monkeypatch):
    monkeypatch.setenv("ROWS", "/rows")
    config = load_settings(
        [
            f"trainer.experiment_name=n${{{R}.n}}-clip${{{A}.grad_clip}}-${{{R}.name}}",
            "data.train_files=[${oc.env:ROWS}/a.csv]",
            "data.val_files=${.train_files}",
            f"{R}.n=4",
            f"{R}.name=vllm",
        ]
    ).config
    assert config.trainer.default_local_dir == "checkpoints/verl_examples/n4-clip1.0-vllm"
    assert config.data.val_files == ["/rows/a.csv"]


OWN = """\
# Prüfung
hydra:
  searchpath:
    - file://verl/trainer/config
    - pkg://verl.trainer.config
defaults:
  - ppo_trainer
  - _self_
data:
  train_batch_size: 32
  max_response_length: ${data.max_prompt_length}
actor_rollout_ref:
  hybrid_engine: True
  actor:
    optim: {lr: 3e-6}
  rollout:
    multi_turn: {enable: False, max_assistant_turns: 5}
algorithm:
  rollout_correction:
    rollout_is: token
    rollout_is_threshold: 0.5_2
reward_model:
  reward_manager: dapo
  overlong_buffer:
custom_reward_function:
  reward_kwargs:
    by_model: {qwen2.5: 1}
    by_label: {0: wrong}
"""


@pytest.mark.parametrize("text", [OWN, "\ufeff" + OWN.replace("\n", "\r\n")], ids=["plain", "BOM and CRLF"])
def test_a_users_own_file(tmp_path, text):
    loaded = load_settings(["data.max_prompt_length=64"], **write(tmp_path / "my configs" / "own.yaml", text))
    config = loaded.config
    assert (config.data.train_batch_size, config.rollout.response_length) == (32, 64)
    assert (config.actor.optim.lr, config.reward.reward_manager.name) == (3e-6, "dapo")
    assert config.algorithm.rollout_correction.rollout_is_threshold == "0.5_2"
    options = config.reward.custom_reward_function.reward_kwargs
    assert options == {"by_model": {"qwen2.5": 1}, "by_label": {0: "wrong"}}
    assert loaded.without_effect["hints for verl's machinery"] == ["actor_rollout_ref.hybrid_engine"]


def test_a_file_finds_its_own_search_path_but_our_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("common/team.yaml"), "defaults: [dapo, _self_]\ntrainer: {seed: 7}")
    write(Path("common/ppo_trainer.yaml"), "not_ours: true")
    write(Path("mine/run.yaml"), "hydra: {searchpath: ['file://common']}\ndefaults: [team, _self_]")
    for where in ({"config_path": "mine", "config_name": "run.yaml"}, {"config_name": "mine/run.yaml"}):
        config = load_settings(**where).config
        assert (config.trainer.seed, config.rollout.n) == (7, 16)


def test_a_configs_folder_in_the_working_folder_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("configs/grpo.yaml"), "not_ours: true")
    write(Path("grpo.yaml"), "not_ours: true")
    assert read(f"{R}.n", config_name="grpo") == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: [1", "Cannot read.*line 1"),
        ("- a\n- b", "keys and values"),
        ("words", "keys and values"),
        ("data: {seed: 1}\ndata: {seed: 2}", "duplicate key"),
        ("defaults: [absent, _self_]", "Could not load 'absent'"),
        ("defaults: [own, _self_]", "includes itself"),
        ("defaults: 3", "Cannot read"),
        ("data: {shufle: true}", "Did you mean data.shuffle"),
        ("data:\n  train_files: ???", "Cannot resolve data.train_files"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_settings(**write(tmp_path / "own.yaml", text))


def test_a_missing_file_lists_the_shipped_ones(tmp_path):
    for path in (None, str(tmp_path)):
        with pytest.raises(UserError, match="no config named absent.*dapo, grpo"):
            load_settings(config_name="absent", config_path=path)


@pytest.mark.parametrize("name", ["ppo_trainer", "dapo"])
def test_a_dumped_config_loads_back(tmp_path, name):
    overrides = [
        "data.train_batch_size=8",
        "trainer.experiment_name=1e-6",
        "trainer.logger=[]",
        f"{CORRECTION}.rollout_is_threshold=0.5_2",
        f"{M}.override_config={{rope_scaling:{{factor:2.0}},sliding_window:null}}",
        f"{M}.custom_chat_template='{{{{ messages[0].content }}}}\n'",
    ]
    config = load_settings(overrides, name).config
    where = write(tmp_path / "config.yaml", yaml.safe_dump(config.model_dump(mode="json")))
    assert load_settings(**where).config == config


def test_every_number_and_switch_can_be_changed(monkeypatch):
    monkeypatch.setattr(compose, "check_combinations", lambda config: None)
    changed = {
        key: not value
        if isinstance(value, bool)
        else value + 2
        if isinstance(value, int)
        else value * 0.9 or 0.5
        for key, value in DEFAULTS.items()
        if isinstance(value, int | float)
    }
    config = load_settings([f"{key}={value}" for key, value in changed.items()]).config
    assert changed.items() <= dict(flatten(config.model_dump(mode="json"))).items()
