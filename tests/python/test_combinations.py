"""Every feature, drawn at random, against one process."""

import random

import pytest

from runs import OFFLOADS, ORDERED_KINDS, STRESS
from threads import train, train_until

DENSE = ["gpt2", "qwen3", "mistral"]
WITH_EXPERTS = ["mixtral", "qwen3-moe"]
MOST_RANKS = 12
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 1e-2}


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


def divisors(number):
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


class Dealer:
    """Draws a task, which is what is to be computed, and then any number of layouts for it."""

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.name = draw.choice(DENSE + WITH_EXPERTS)
        self.dp = draw.choice([1, 2, 2, 3, 4])
        micro_batch_size = draw.choice([1, 2])
        self.task = {
            "dtype": draw.choice(list(TOLERANCES)),
            "moments": draw.choice(["fp32", "bf16", "8bit"]),
            "seq_len": draw.choice([17, 24]),
            "micro_batch_size": micro_batch_size,
            "batch_size": self.dp * micro_batch_size * draw.randint(1, 4),
            "clip": draw.choice([0, 0.5, 4]),
            "logits_limit": draw.choice([0, 1 << 20]),
            "reproducible": draw.random() < 0.5,
            "steps": 6,
        }
        if self.name in WITH_EXPERTS:
            self.task["balance_loss"] = draw.choice([0, 0.1])

    def replicas(self, dp):
        zero = self.draw.randint(0, 3)
        return {"dp": dp, "zero": zero} | (
            {"shard_group": self.draw.choice(divisors(dp))} if zero == 3 else {}
        )

    def sums(self, dp):
        """What decides the order of sums, and so the last bits. In a reproducible run the replicas do not."""
        sums = {"tp": 2, "sp": self.draw.random() < 0.7} if self.draw.random() < 0.4 else {}
        if self.name in WITH_EXPERTS:
            sums["ep"] = sums["dp"] = self.draw.choice([dp, *divisors(dp)])
        if self.task["reproducible"]:
            return sums
        return sums | self.replicas(dp) | {"accumulate": self.draw.choice(["shard", "full"])}

    def layout(self, sums, dp):
        """Those sums, and all that must not change a bit of them."""
        draw = self.draw
        layout = sums | (self.replicas(dp) if self.task["reproducible"] else {})
        if self.task["dtype"] == "bf16":
            layout["master"] = draw.choice(["shared", "separate"])
        return layout | {
            "pp": draw.randint(1, min(4, MOST_RANKS // (layout["dp"] * layout.get("tp", 1)))),
            "schedule": draw.choice(ORDERED_KINDS),
            "recompute": draw.random() < 0.5,
            "offload": [part for part in OFFLOADS if draw.random() < 0.4],
            "post_validation": draw.choice(["auto", "on", "off"]),
            "trace": draw.random() < 0.3,
            "threads": draw.choice([1, 1, 2]),
            "strict": draw.random() < 0.5,
            "stress": STRESS,
        }


def assert_near_one_process(run, runs, dealer):
    alone, tolerance = runs(dealer.name, **dealer.task), TOLERANCES[dealer.task["dtype"]]
    assert run.column("skipped") == alone.column("skipped")
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=tolerance / 10)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=tolerance)


def stop_and_resume(out, runs, dealer, before, after):
    same = runs.settings_of(dealer.name) | dealer.task
    step = dealer.draw.randrange(1, same["steps"])
    train_until(out, step, save_every=dealer.draw.randint(0, 3), **same, **before)
    resumed = train(out, resume=True, save_every=dealer.draw.randint(0, 3), **same, **after)
    assert resumed.description["resumed_from"] == step
    return resumed


@pytest.mark.parametrize("seed", seeds(20, 200))
def test_random_combinations(runs, seed):
    dealer = Dealer(seed)
    sums = dealer.sums(dealer.dp)
    run = runs(dealer.name, **dealer.task, **dealer.layout(sums, dealer.dp))
    run.assert_same_bits(runs(dealer.name, **dealer.task, **sums))
    assert_near_one_process(run, runs, dealer)


@pytest.mark.parametrize("seed", seeds(10, 70))
def test_random_combinations_resume_with_the_same_bits(runs, tmp_path, seed):
    dealer = Dealer(seed)
    sums = dealer.sums(dealer.dp)
    ep = sums.get("ep", 1)
    later_dp = ep * dealer.draw.choice(divisors(dealer.dp // ep))
    resumed = stop_and_resume(
        tmp_path, runs, dealer, dealer.layout(sums, dealer.dp), dealer.layout(sums, later_dp)
    )
    resumed.assert_same_bits(runs(dealer.name, **dealer.task, **sums))


@pytest.mark.parametrize("seed", seeds(10, 50))
def test_random_combinations_resume_on_any_other(runs, tmp_path, seed):
    dealer = Dealer(seed)
    dps = dealer.draw.sample([dealer.dp, dealer.draw.choice(divisors(dealer.dp))], 2)
    before, after = (dealer.layout(dealer.sums(dp), dp) for dp in dps)
    assert_near_one_process(stop_and_resume(tmp_path, runs, dealer, before, after), runs, dealer)
