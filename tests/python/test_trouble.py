"""Runs that go wrong after their flags and files were accepted."""

import json
from pathlib import Path

from conftest import TINY_LLAMA


def test_a_run_that_diverges_says_so(train):
    outcome = train(lr=1e30, steps=4)
    assert "warning: Step 4 was skipped: its loss or gradient is infinite or NaN" in outcome.stderr


def test_a_warm_up_longer_than_the_run_is_pointed_out(train):
    assert "never reaches --lr" in train(warmup_steps=10).stderr


def test_lack_of_memory_gets_advice_and_no_traceback(train):
    Path("tiny/config.json").write_text(json.dumps(TINY_LLAMA | {"vocab_size": 2**30, "hidden_size": 2**20}))
    outcome = train(dp=1, device_memory=1e9)  # Past the planner's refusal.
    assert outcome.code == 1
    warning, error = outcome.stderr.splitlines()
    assert warning.endswith("It may run out.")
    assert error.startswith("fullbore: error: Out of memory. ")


def test_a_memory_limit_that_no_schedule_meets_names_its_flag(train):
    assert train(schedule_memory=0.01).mistake().startswith("--schedule-memory 0.01 is too little")


def test_measured_costs_that_pass_the_limit_do_not_end_the_run(train):
    """The estimate gives all blocks the same memory, but this head has far more."""
    Path("tiny/config.json").write_text(json.dumps(TINY_LLAMA | {"vocab_size": 8000}))
    outcome = train(pp=2, schedule="zb-auto", schedule_memory=0.7, steps=5)
    assert outcome.code == 0
    assert "The schedule stays as it is" in outcome.stderr


def test_an_empty_metrics_file_is_not_a_run(train):
    Path("run").mkdir()
    Path("run/metrics.jsonl").touch()
    assert train().code == 0
