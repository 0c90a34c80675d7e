"""Ranks as real processes: how they start, where they listen and how they end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fullbore import UserError, devices
from fullbore.place import Place

ENDLESS = 10**7


def losses(out):
    return [json.loads(line)["loss"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def state(pid):
    """The letter of the process's state and its parent, or None if it is gone."""
    try:
        letter, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if letter == "Z" else (letter, int(parent))


def ranks_of(launcher):
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    children = [pid for pid in pids if (found := state(pid)) and found[1] == launcher.pid]
    return sorted(children, key=lambda pid: Path(f"/proc/{pid}/cmdline").read_bytes())


def listening_addresses(pids):
    sockets = set()
    for descriptor in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


@pytest.fixture
def running(train_words):
    """Starts an endless run on two ranks, and returns the launcher and the ranks' ids once it trains."""
    with contextlib.ExitStack() as stack:

        def start(**changes):
            words = [sys.executable, "-m", "fullbore", *train_words(pp=2, steps=ENDLESS, **changes)]
            launcher = subprocess.Popen(
                words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
            )
            stack.enter_context(launcher)
            stack.callback(launcher.kill)
            metrics = Path("run/metrics.jsonl")
            wait_until(lambda: launcher.poll() is not None or (metrics.exists() and metrics.stat().st_size))
            assert launcher.poll() is None, launcher.stderr.read()
            return launcher, ranks_of(launcher)

        yield start


def torchrun(words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *flags]
    return subprocess.run([*launcher, "-m", "fullbore", *words], capture_output=True, text=True, timeout=240)


def test_both_transports_give_the_losses_of_one_process(train):
    assert train(out="one", micro_batch_size=2, dtype="fp32").code == 0
    piped = train(out="shm", micro_batch_size=2, dtype="fp32", pp=2, transport="shm")
    assert (piped.code, piped.stderr) == (0, "")
    assert piped.stdout.count("step 3/3") == 1
    assert losses("shm") == pytest.approx(losses("one"), rel=1e-6)
    both = train(out="gloo", micro_batch_size=2, dtype="fp32", pp=2, dp=2, transport="gloo")
    assert (both.code, both.stderr) == (0, "")
    assert losses("gloo") == pytest.approx(losses("one"), rel=1e-6)


def test_an_impossible_layout_is_one_message(train):
    assert "200" in train(pp=200).mistake()
    assert not Path("run").exists()


@pytest.mark.parametrize(("transport", "victim"), [("gloo", 0), ("shm", 1)])
def test_ranks_listen_on_loopback_and_end_with_one_that_is_killed(running, transport, victim):
    launcher, ranks = running(transport=transport)
    assert len(ranks) == 2
    assert set(listening_addresses([launcher.pid, *ranks])) == {"0100007F"}
    if len(os.sched_getaffinity(0)) >= 2:
        assert not os.sched_getaffinity(ranks[0]) & os.sched_getaffinity(ranks[1])

    os.kill(ranks[victim], signal.SIGKILL)
    (message,) = launcher.communicate(timeout=60)[1].splitlines()
    assert message.startswith(f"fullbore: error: rank {victim} was killed")
    assert launcher.returncode == 1
    assert not any(map(state, ranks))
    assert not Path("run/model").exists()


def test_a_frozen_rank_is_named_after_the_timeout(running):
    launcher, ranks = running(timeout=3)
    os.kill(ranks[1], signal.SIGSTOP)
    assert "no word from rank 1" in launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1
    assert not any(map(state, ranks))


def test_no_rank_outlives_a_killed_launcher(running):
    launcher, ranks = running()
    os.kill(ranks[1], signal.SIGSTOP)  # Not even one that can do nothing about it.
    launcher.kill()
    wait_until(lambda: not any(map(state, ranks)))
    assert len(ranks) == 2


def test_ctrl_c(running):
    launcher, ranks = running()
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.communicate(timeout=60)[1] == "fullbore: interrupted\n"
    assert launcher.returncode == 130
    assert not any(map(state, ranks))


def test_joins_torchrun(train, train_words):
    train(out="one", data="text.txt", tokenizer="bytes", dtype="fp32")
    result = torchrun(train_words(data="text.txt", tokenizer="bytes", dtype="fp32"))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("dp 2 over") == 1
    assert losses("run") == pytest.approx(losses("one"), rel=1e-6)


def test_a_mistake_under_torchrun_is_one_message(train_words):
    result = torchrun(train_words(pp=3))
    messages = [line for line in result.stderr.splitlines() if line.startswith("fullbore:")]
    assert messages == ["fullbore: error: --pp x --dp x --tp is 3, but the launcher started 2 ranks."]


def test_half_of_a_launchers_variables(train, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert "MASTER_ADDR" in train().mistake()


@pytest.mark.parametrize(
    ("asked", "gpus", "hosts", "expected"),
    [
        (None, 0, 1, ("cpu", "shm")),
        (None, 0, 2, ("cpu", "gloo")),
        (None, 2, 2, ("cuda:1", "nccl")),
        ("cpu", 2, 1, ("cpu", "shm")),
        ("cuda", 1, 1, ("cuda:0", "shm")),
        ("cuda:3", 4, 1, ("cuda:3", "shm")),
    ],
)
def test_the_device_and_transport_of_a_hosts_second_rank(asked, gpus, hosts, expected):
    place = Place(rank=1, size=2 * hosts, local_rank=1, local_size=2)
    chosen = devices.choose_device(asked, place, gpus), devices.choose_transport("auto", asked, place, gpus)
    assert chosen == expected


def test_shared_memory_is_refused_across_hosts():
    with pytest.raises(UserError, match="one host"):
        devices.choose_transport("shm", "cpu", Place(size=2), gpus=0)
