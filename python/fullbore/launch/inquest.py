"""Finds out from what the ranks have said, and from who has said nothing, how a job has ended.

When one rank hangs, the others time out, and each blames the neighbour that it was waiting for. Such an
error is an *echo*. The cause is a rank that has died, is silent, has an error of its own, or is *stuck*: it
has stood in one action for longer than a rank can wait, and yet has not timed out.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fullbore.ending import FAILURE, MISTAKE, Ending
from fullbore.launch.line import BEAT_SECONDS, allowed_silence
from fullbore.place import name_ranks

_ECHO = re.compile(r"(rank \d+|among ranks [\d, ]+) \([^()]+\) failed: ")  # See Group::Connection::call.
_SETTLING_SECONDS = 2 * BEAT_SECONDS  # After the first trouble, for the others to say where they are.
_SLACK_SECONDS = 1.0  # For a rank that waits to time out and say so.
_ACTIONS_SHOWN = 3

SILENCE = "frozen, or cut off by the network"


@dataclass
class _Witness:
    heard_at: float
    host: str | None = None  # None until it has joined, and empty for the command's own ranks.
    activity: str | None = None  # None during start-up.
    active_since: float = 0.0
    finish: Ending | None = None
    failure: Ending | None = None
    death: str | None = None  # The rest of a sentence.

    @property
    def is_at_work(self) -> bool:
        return not (self.finish or self.failure or self.death)


class Inquest:
    """Times are seconds on any one clock."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self._timeout = timeout
        self._ranks: dict[int, _Witness] = {}
        self._failed: list[int] = []  # In order of time.
        self._trouble_at: float | None = None

    def expect(self, rank: int, now: float) -> None:
        self._ranks[rank] = _Witness(now)

    def joined(self, rank: int, host: str, now: float) -> None:
        self._ranks[rank] = _Witness(now, host)

    def pulse(self, rank: int, activity: str | None, now: float) -> None:
        witness = self._ranks[rank]
        witness.heard_at = now
        if activity != witness.activity:
            witness.activity, witness.active_since = activity, now

    def finished(self, rank: int, ending: Ending) -> None:
        self._ranks[rank].finish = ending

    def failed(self, rank: int, ending: Ending, now: float) -> None:
        if self._ranks[rank].failure is None:
            self._ranks[rank].failure = ending
            self._failed.append(rank)
            self._note_trouble(now)

    def died(self, rank: int, how: str, now: float) -> None:
        witness = self._ranks[rank]
        if witness.is_at_work:
            witness.death = how
            self._note_trouble(now)

    def verdict(self, now: float) -> Ending | None:
        """None while the job goes on, or while the cause of its end is still open."""
        finishes = [witness.finish for witness in self._ranks.values() if witness.finish]
        if len(finishes) == self.size:
            return min(finishes, key=lambda ending: ending.code)  # Only a rank that got Ctrl-C knows of it.
        if self._is_settling(now):
            return None
        return (
            self._mistake() or self._death() or self._silence(now) or self._own_failure() or self._hang(now)
        )

    def responsive(self, now: float) -> list[int]:
        return [rank for rank, witness in self._ranks.items() if now - witness.heard_at <= _SLACK_SECONDS]

    def _note_trouble(self, now: float) -> None:
        self._trouble_at = now if self._trouble_at is None else self._trouble_at

    def _is_settling(self, now: float) -> bool:
        if self._trouble_at is None or now - self._trouble_at >= _SETTLING_SECONDS:
            return False
        return any(witness.is_at_work for witness in self._ranks.values())

    def _failures(self, ranks: Iterable[int]) -> list[tuple[int, Ending]]:
        return [(rank, failure) for rank in ranks if (failure := self._ranks[rank].failure)]

    def _mistake(self) -> Ending | None:
        for rank, failure in self._failures(sorted(self._failed)):
            if failure.code == MISTAKE:
                # Ranks that were not started apart were given the same, and so any of them speaks for all.
                return self._quote(rank, failure) if rank > 0 and self._ranks[rank].host else failure
        return None

    def _death(self) -> Ending | None:
        dead = [rank for rank, witness in self._ranks.items() if witness.death]
        if not dead:
            return None
        how = self._ranks[dead[0]].death
        return self._blame([rank for rank in dead if self._ranks[rank].death == how], f"{how}.")

    def _silence(self, now: float) -> Ending | None:
        allowed = {
            rank: allowed_silence(self._timeout, starting=witness.activity is None)
            for rank, witness in self._ranks.items()
            if witness.is_at_work
        }
        left = {rank: seconds - (now - self._ranks[rank].heard_at) for rank, seconds in allowed.items()}
        if min(left.values(), default=1) > 0:
            return None
        # The ranks of a host that was cut off have sent their last pulses at slightly different times.
        silent = [rank for rank, seconds in left.items() if seconds <= 2 * BEAT_SECONDS]
        if absent := [rank for rank in silent if self._ranks[rank].host is None]:
            return self._blame(absent, f"did not join the job within {allowed[absent[0]]:g} s.")
        return self._blame(silent, f"gave no sign of life for {allowed[silent[0]]:g} s: {SILENCE}.")

    def _own_failure(self) -> Ending | None:
        own = [found for found in self._failures(self._failed) if not _ECHO.search(found[1].message)]
        if not own:
            return None
        # A launcher answers a failure by signalling the other ranks.
        rank, failure = min(own, key=lambda found: not found[1].is_error)
        everywhere = sum(other == failure for _, other in own) == self.size
        return failure if everywhere or not failure.is_error else self._quote(rank, failure)

    def _hang(self, now: float) -> Ending | None:
        if self._trouble_at is None:
            return None
        longest_wait = self._timeout + _SLACK_SECONDS
        at_work = [rank for rank, witness in self._ranks.items() if witness.is_at_work]
        stuck = [rank for rank in at_work if now - self._ranks[rank].active_since > longest_wait]
        if stuck and now - self._trouble_at > _SLACK_SECONDS:
            where = self._ranks[stuck[0]].activity or "start-up"
            return self._blame(
                stuck,
                f"made no progress in {where} within --timeout, which is {self._timeout:g} s.",
            )
        if at_work and now - self._trouble_at <= longest_wait:
            return None
        return self._quote(*self._failures(self._failed)[0])

    def _blame(self, culprits: list[int], deed: str) -> Ending:
        """Adds where the others were. The nearest come first, since they were waiting for it directly."""
        waiting: dict[str, list[int]] = {}
        for rank in sorted(self._ranks, key=lambda rank: abs(rank - culprits[0])):
            witness = self._ranks[rank]
            if rank not in culprits and witness.host is not None and not (witness.finish or witness.death):
                waiting.setdefault(witness.activity or "start-up", []).append(rank)
        return Ending(FAILURE, f"{self._name(culprits)} {deed}{describe_waiting(waiting)}")

    def _quote(self, rank: int, failure: Ending) -> Ending:
        return Ending(failure.code, f"{self._name([rank])}: {failure.message}")

    def _name(self, ranks: list[int]) -> str:
        """With their host, where that is not rank 0's."""
        hosts = {self._ranks[rank].host for rank in ranks}
        elsewhere = len(hosts) == 1 and hosts.isdisjoint({None, self._ranks[0].host})
        return f"{name_ranks(ranks)} on {hosts.pop()}" if elsewhere else name_ranks(ranks)


def describe_waiting(ranks_by_activity: dict[str, list[int]]) -> str:
    places = [f"{name_ranks(ranks)} in {activity}" for activity, ranks in ranks_by_activity.items()]
    shown = places[:_ACTIONS_SHOWN] + ["and others"] * (len(places) > _ACTIONS_SHOWN)
    return f" Left waiting: {'; '.join(shown)}." if shown else ""
