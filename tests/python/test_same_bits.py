"""How the work is laid out changes no bit of the result."""

import functools
import json
import random

import pytest

import torch_schedules
from reference import five_steps
from threads import Run, train

ORDERED_KINDS = [
    "gpipe",
    "1f1b",
    "interleaved",
    "zb-h1",
    "zb-h2",
    "zb-auto",
    "zb-v",
    "v-half",
    "v-min",
    "dualpipe-v",
]
STRESS = {"poison": True, "max_delay_us": 300}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    """Trains a model with some settings changed, with dropout and clipping on. Each run is done once."""

    @functools.cache
    def settings_of(name):
        return five_steps(tmp_path_factory.mktemp("model"), name, device) | {"dropout": 0.1, "shuffle": True}

    @functools.cache
    def cached(name, changes):
        return train(tmp_path_factory.mktemp("run"), **settings_of(name) | json.loads(changes))

    def run(name, **changes):
        return cached(name, json.dumps(changes, sort_keys=True))

    run.settings_of = settings_of
    return run


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb-v"])
@pytest.mark.parametrize("pp", [2, 3, 4])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_each_family_at_each_depth(runs, name, pp, schedule):
    runs(name, pp=pp, schedule=schedule).assert_same_bits(runs(name))


@pytest.mark.parametrize("pp", [1, 2, 3, 4])
@pytest.mark.parametrize("schedule", ORDERED_KINDS)
def test_each_schedule_over_the_strict_transport(runs, schedule, pp):
    runs("gpt2", pp=pp, schedule=schedule, strict=True, stress=STRESS).assert_same_bits(runs("gpt2"))


@pytest.mark.parametrize("pp", [2, 3, 4])
def test_nanopipe_agrees_within_rounding(runs, pp):
    run, alone = runs("qwen3", pp=pp, schedule="nanopipe", strict=True, stress=STRESS), runs("qwen3")
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-6)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-5)


@pytest.mark.parametrize("microbatches", range(1, 8))
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zb-v"])
def test_any_number_of_microbatches(runs, schedule, microbatches):
    batch = {"batch_size": microbatches, "steps": 2}
    runs("qwen3", pp=3, schedule=schedule, **batch).assert_same_bits(runs("qwen3", **batch))


@pytest.mark.parametrize("schedule", torch_schedules.NAMES)
def test_schedules_dumped_from_pytorch(runs, schedule, tmp_path):
    path = tmp_path / "schedule.csv"
    torch_schedules.dump(schedule, 2, 6, path)
    run, alone = runs("gpt2", pp=2, schedule=str(path), strict=True), runs("gpt2")
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-6)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-5)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_real_processes(runs, transport, command, tmp_path):
    layout = {"pp": 2, "dp": 2, "schedule": "1f1b"}
    settings = (
        runs.settings_of("gpt2") | layout | {"threads": 1, "transport": transport, "out": tmp_path / "run"}
    )
    settings["data"] = settings["data"][0]
    del settings["shuffle"]
    outcome = command("train", *(f"--{key.replace('_', '-')}={value}" for key, value in settings.items()))
    assert outcome.code == 0, outcome.stderr
    Run.read(tmp_path / "run").assert_same_bits(runs("gpt2", dp=2))


def test_post_validation_with_dropout_and_a_shared_master(runs):
    arithmetic = {"dtype": "bf16", "moments": "8bit", "steps": 24, "lr": 1e-4}
    norms = sorted(runs("gpt2", clip=0, **arithmetic).column("grad_norm"))
    arithmetic["clip"] = norms[16]  # So that about a third of the steps are clipped.
    run = runs("gpt2", pp=3, schedule="zb-v", post_validation="on", stress=STRESS, **arithmetic)
    run.assert_same_bits(runs("gpt2", **arithmetic))
    assert {"accepted", "redone"} <= set(run.column("speculation"))


def test_thirty_layers_on_four_ranks(tmp_path, device):
    settings = five_steps(tmp_path, "mistral", device, num_hidden_layers=30) | {"steps": 1}
    run = train(tmp_path / "four", pp=4, schedule="1f1b", **settings)
    layers = [f"{kind}.{layer}" for layer in range(30) for kind in ("attention", "mlp")]
    placed = [block for blocks in run.description["blocks_by_rank"] for block in blocks]
    assert placed == ["embedding", *layers, "head"]
    run.assert_same_bits(train(tmp_path / "one", **settings))


def test_a_rank_for_each_block(runs):
    run = runs("gpt2", pp=8, schedule="zb-h1")
    assert run.description["blocks_by_rank"][0] == ["embedding"]
    run.assert_same_bits(runs("gpt2"))


def test_the_seed_decides_order_and_dropout(runs):
    for changes in ({"dropout": 0}, {"shuffle": False}):
        assert runs("gpt2", seed=1, **changes).column("loss") != runs("gpt2", **changes).column("loss")


@pytest.mark.parametrize("seed", range(30))
def test_random_combinations(runs, seed):
    """Every feature, drawn at random, against the plainest layout that has the same arithmetic."""
    draw = random.Random(seed)
    dtype = draw.choice(["fp32", "bf16", "fp16"])
    dp, micro_batch_size = draw.choice([1, 1, 2, 3]), draw.choice([1, 2])
    arithmetic = {
        "dtype": dtype,
        "moments": draw.choice(["fp32", "bf16", "8bit"]),
        "dp": dp,
        "micro_batch_size": micro_batch_size,
        "batch_size": dp * micro_batch_size * draw.randint(1, 6),
        "clip": draw.choice([0, 0.5, 4]),
        "logits_limit": draw.choice([0, 1 << 20]),
        "steps": 7,
    }
    layout = {
        "pp": draw.randint(1, 4),
        "schedule": draw.choice(ORDERED_KINDS),
        "recompute": draw.random() < 0.5,
        "post_validation": draw.choice(["auto", "on", "off"]),
        "trace": draw.random() < 0.3,
        "threads": draw.choice([1, 1, 2]),
        "strict": draw.random() < 0.5,
        "stress": STRESS,
    }
    if dtype == "bf16":
        layout["master"] = draw.choice(["shared", "separate"])
    name = draw.choice(["gpt2", "qwen3", "mistral"])
    runs(name, **arithmetic, **layout).assert_same_bits(runs(name, **arithmetic))
