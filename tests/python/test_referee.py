"""Who is blamed when a job fails, and who says so. Ranks are scripts and threads here."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fullbore import RunError, UserError
from fullbore.ending import Ending
from fullbore.launch import line, rendezvous
from fullbore.launch.inquest import Inquest
from fullbore.launch.launchers import Launcher
from fullbore.launch.member import Member
from fullbore.launch.referee import Referee
from fullbore.place import Place
from processes import free_port

TIMEOUT = 10


def echo(neighbour):
    return Ending(1, f"Receiving from rank {neighbour} (link:1-2) failed: rank {neighbour} did not answer.")


def inquire(events, silent=(), hosts="aaaa", moving_until=None):
    """Four ranks stand in one action from time 0, or `moving_until`. Returns the verdict and its time."""
    inquest = Inquest(4, TIMEOUT)
    for rank, host in enumerate(hosts):
        inquest.joined(rank, host, 0)
    for now in (tick / 4 for tick in range(400)):
        for rank in (rank for rank in range(4) if now == 0 or rank not in silent):
            moving = now < (moving_until or {}).get(rank, 0)
            inquest.pulse(rank, f"step {now}" if moving else f"{rank}F0", now)
        for rank, what in events.get(now, []):
            (inquest.died if isinstance(what, str) else inquest.failed)(rank, what, now)
        if verdict := inquest.verdict(now):
            return verdict, now
    return None, None


def test_a_long_action_is_no_failure_while_nobody_waits_for_it():
    assert inquire({}) == (None, None)


def test_a_death_outweighs_its_echoes_and_the_signals_of_a_launcher():
    verdict, at = inquire({1: [(1, echo(2)), (0, Ending.interrupted(15))], 1.25: [(2, "died")]})
    assert verdict == Ending(1, "rank 2 died. Left waiting: rank 1 in 1F0; rank 3 in 3F0; rank 0 in 0F0.")
    assert at < 2


def test_the_silent_ranks_of_a_host_are_named_together_at_the_timeout():
    verdict, at = inquire({9: [(0, echo(1))]}, silent=[2, 3], hosts="aabb")
    assert verdict.message.startswith("ranks 2, 3 on b gave no sign of life for 10 s")
    assert at == TIMEOUT


def test_the_rank_that_does_not_time_out_is_the_one_that_is_stuck():
    events = {10: [(0, echo(1))], 12: [(1, echo(2))], 13: [(2, echo(3))]}
    verdict, at = inquire(events, moving_until={1: 2, 2: 3, 3: 3})
    assert verdict.message.startswith("rank 3 made no progress in 3F0 within --timeout")
    assert "Left waiting: rank 2 in 2F0" in verdict.message
    assert at < 3 + TIMEOUT + 2


def test_where_all_blame_each_other_the_first_is_quoted():
    verdict, _ = inquire({10: [(2, echo(3))], 10.25: [(rank, echo(2)) for rank in (0, 1, 3)]})
    assert verdict.message == "rank 2: " + echo(3).message


def test_an_error_of_its_own_ends_the_job_at_once():
    full = Ending(1, "Cannot write to metrics.jsonl: No space left on device.")
    verdict, at = inquire({1: [(1, echo(0))], 1.25: [(0, full)]})
    assert (verdict.message, at) == ("rank 0: " + full.message, 1.5)
    assert inquire({1: [(rank, full) for rank in range(4)]}) == (full, 1)


def test_a_mistake_names_its_rank_only_if_rank_0_has_none():
    mistake = Ending(2, "cannot read a.txt")
    assert inquire({1: [(3, mistake), (0, mistake)]}, hosts="aabb")[0] == mistake
    assert inquire({1: [(3, mistake)]}, hosts="aabb")[0] == Ending(2, "rank 3 on b: cannot read a.txt")


def test_a_rank_that_never_joins_is_named():
    inquest = Inquest(2, TIMEOUT)
    inquest.expect(1, 0)
    inquest.joined(0, "a", 59)
    assert inquest.verdict(59) is None
    assert (
        inquest.verdict(60).message
        == "rank 1 did not join the job within 60 s. Left waiting: rank 0 in start-up."
    )


def test_time_in_which_the_whole_job_was_stopped_is_no_silence(monkeypatch):
    times = iter([0, 0.25, 3600.25])
    with monkeypatch.context() as patch:
        patch.setattr(line, "time", type("Time", (), {"monotonic": times.__next__}))
        clock = line.Clock()
        assert [clock.now(), clock.now()] == [0.25, 1.25]


def run_member(launcher, work):
    """Returns how the rank left, and whether it was to speak; or None after a success."""
    arrival = rendezvous.arrive(launcher, TIMEOUT, patience=60)
    left = []
    Member(arrival.line, launcher.place, TIMEOUT, lambda *how: left.append(how)).run(work)
    if arrival.referee:
        arrival.referee.join()
        os.close(arrival.store_listener)
    return left[0] if left else None


def fail(error):
    raise error


def test_one_rank_of_each_log_speaks_even_if_it_comes_late():
    port = free_port()
    launchers = [Launcher(Place(rank, 4, log=rank // 2 * 2), "127.0.0.1", port) for rank in range(4)]
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(run_member, launchers[0], Ending)
        second = run_member(launchers[1], lambda: fail(RunError("no space")))
        late = [run_member(launcher, Ending) for launcher in launchers[2:]]
    verdict = Ending(1, "rank 1: no space")
    assert [first.result(), second, *late] == [(verdict, True), (verdict, False)] * 2


def test_strangers_are_turned_away_and_the_job_goes_on():
    port = free_port()
    joined = threading.Event()

    def launcher(rank, size=2):
        return Launcher(Place(rank, size), "127.0.0.1", port)

    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(run_member, launcher(0), lambda: joined.set() or Ending())
        assert joined.wait(60)
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert stranger.recv(1) == b""
        for mistaken, message in [(launcher(1, size=3), "has 2 ranks"), (launcher(0), "Set MASTER_PORT")]:
            with pytest.raises(UserError, match=message):
                rendezvous.arrive(mistaken, TIMEOUT, patience=60)
        assert (run_member(launcher(1), Ending), leader.result()) == (None, None)


def test_a_referee_that_wakes_after_it_was_blamed_keeps_quiet():
    ours, theirs = socket.socketpair()
    left = []
    member = Member(line.Line(ours), Place(1, 2), 1, lambda *how: left.append(how))
    member.controls.begin_phase(lambda: "step 1")
    member.run(Ending)
    with contextlib.closing(Referee(2, TIMEOUT)) as referee:
        referee.add(1, line.Line(theirs))
        assert referee.preside() == Ending(1, "")
    assert left[0][0].message.startswith("rank 0 gave no sign of life for 1 s")


def test_when_rank_0_goes_the_next_rank_of_each_log_speaks():
    left = []
    for rank in (1, 2, 3):
        ours, theirs = socket.socketpair()
        theirs.close()
        with contextlib.closing(ours):
            place = Place(rank, 4, log=rank // 2 * 2)
            Member(line.Line(ours), place, TIMEOUT, lambda *how: left.append(how)).run(Ending)
    assert [speaks for _, speaks in left] == [True, True, False]
    assert left[0][0] == Ending(1, "rank 0 died. Left waiting: rank 1 in start-up.")


def test_a_message_without_end_closes_the_line(monkeypatch):
    monkeypatch.setattr(line, "MOST_MESSAGE_BYTES", 10)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        receiver = line.Line(ours)
        theirs.sendall(b"[" * 10)
        assert receiver.receive() == []
        theirs.sendall(b"[")
        assert receiver.receive() is None
