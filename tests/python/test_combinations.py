"""Every feature, drawn at random, against one process."""

import random

import pytest

from runs import OFFLOADS, ORDERED_KINDS, STRESS
from threads import train, train_until

MODELS = ["gpt2", "qwen3", "mistral"]
MOST_RANKS = 12


def divisors(number):
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def draw_task(draw, dp):
    """What is to be computed."""
    micro_batch_size = draw.choice([1, 2])
    return {
        "dtype": draw.choice(["fp32", "bf16", "fp16"]),
        "moments": draw.choice(["fp32", "bf16", "8bit"]),
        "seq_len": draw.choice([17, 24]),
        "micro_batch_size": micro_batch_size,
        "batch_size": dp * micro_batch_size * draw.randint(1, 4),
        "clip": draw.choice([0, 0.5, 4]),
        "logits_limit": draw.choice([0, 1 << 20]),
        "reproducible": draw.random() < 0.5,
        "steps": 6,
    }


def draw_sums(draw, dp, reproducible):
    """What decides the order of sums, and so the last bits. A reproducible run fixes that of the replicas."""
    tp = draw.choice([1, 1, 2])
    sums = {"tp": tp, "sp": draw.random() < 0.7} if tp > 1 else {}
    replicas = {"dp": dp, "zero": draw.randint(0, 3)}
    if replicas["zero"] == 3:
        replicas["shard_group"] = draw.choice(divisors(dp))
    if reproducible:
        return sums, replicas
    return sums | replicas | {"accumulate": draw.choice(["shard", "full"])}, {}


def draw_the_rest(draw, dtype, most_stages):
    """What never changes a bit."""
    rest = {
        "pp": draw.randint(1, most_stages),
        "schedule": draw.choice(ORDERED_KINDS),
        "recompute": draw.random() < 0.5,
        "offload": [part for part in OFFLOADS if draw.random() < 0.4],
        "post_validation": draw.choice(["auto", "on", "off"]),
        "trace": draw.random() < 0.3,
        "threads": draw.choice([1, 1, 2]),
        "strict": draw.random() < 0.5,
        "stress": STRESS,
    }
    return rest | ({"master": draw.choice(["shared", "separate"])} if dtype == "bf16" else {})


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 200))]
)
def test_random_combinations(runs, seed):
    draw = random.Random(seed)
    name, dp = draw.choice(MODELS), draw.choice([1, 2, 2, 3, 4])
    task = draw_task(draw, dp)
    sums, replicas = draw_sums(draw, dp, task["reproducible"])
    rest = draw_the_rest(draw, task["dtype"], min(4, MOST_RANKS // (dp * sums.get("tp", 1))))

    run = runs(name, **task, **sums, **replicas, **rest)
    run.assert_same_bits(runs(name, **task, **sums))
    alone, tolerance = runs(name, **task), {"fp32": 1e-4, "bf16": 3e-2, "fp16": 1e-2}[task["dtype"]]
    assert run.column("skipped") == alone.column("skipped")
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=tolerance / 10)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=tolerance)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 100))]
)
def test_random_combinations_stop_and_resume_as_others(runs, tmp_path, seed):
    draw = random.Random(seed)
    name, dp = draw.choice(MODELS), draw.choice([1, 2, 2, 3, 4])
    task = draw_task(draw, dp)
    sums, replicas = draw_sums(draw, dp, task["reproducible"])

    def draw_settings(replicas):
        rest = draw_the_rest(draw, task["dtype"], min(4, MOST_RANKS // (dp * sums.get("tp", 1))))
        return runs.settings_of(name) | task | sums | replicas | rest | {"save_every": draw.randint(0, 3)}

    step = draw.randrange(1, task["steps"])
    train_until(tmp_path, step, **draw_settings(replicas))
    if task["reproducible"]:
        _, replicas = draw_sums(draw, draw.choice(divisors(dp)), reproducible=True)
    resumed = train(tmp_path, resume=True, **draw_settings(replicas))
    assert resumed.description["resumed_from"] == step
    resumed.assert_same_bits(runs(name, **task, **sums))
