"""Which of a client's examples are held out for scoring, and how much of the scores' budget each round gets."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
from scipy.special import bdtrc

from flip.engine.examples import Indices
from flip.mechanism import Budget, FixedSize, Mechanism

SHARE = 0.1
MOST_HELD_OUT = 1000  # on average, at one client; more would hardly narrow a score's interval
_EARLIER_SCORINGS, _EARLIER_SHARE = 3, 0.1
_START_SHARE = 0.4


@dataclass(frozen=True, kw_only=True)
class HoldOut:
    """Each example is held out by a secret coin of its own, so adding one moves no other to the other side."""

    rate: float
    planned: int  # the plan's size is the client's less this. It is public, and the true number is not
    most: int

    def split(self, key: str, size: int) -> tuple[Indices, Indices]:
        """Those that are trained on, and those that are held out."""
        coins = np.frombuffer(hashlib.shake_256(key.encode()).digest(8 * size), "<u8")
        held = np.flatnonzero(coins < int(self.rate * 2**64))
        held = np.sort(held[np.argsort(coins[held])[: self.most]])
        return np.setdiff1d(np.arange(size), held, assume_unique=True), held


NONE_HELD_OUT = HoldOut(rate=0, planned=0, most=0)


@lru_cache(maxsize=1024)
def hold_out(size: int, mechanism: Mechanism | None, budget: Budget | None) -> HoldOut:
    """A fixed-size batch is accounted by the size of what it is drawn from, so that must never be below the plan's.

    Where neighbours have one size, a limit on the held-out examples cuts both alike. Where one has an example more, the
    limit is so high that the chance of reaching it is below the rounding error of delta.
    """
    rate = min(SHARE, MOST_HELD_OUT / size)
    if not (isinstance(mechanism, FixedSize) and budget):
        return HoldOut(rate=rate, planned=round(rate * size), most=size)
    if mechanism.adjacency == "replace-one":
        return HoldOut(rate=rate, planned=round(rate * size), most=round(rate * size))
    negligible = 1e-17 * budget.delta * math.exp(-min(budget.epsilon, 500))
    while bdtrc(size // 2, size + 1, rate) > negligible:  # at least half is trained on
        rate /= 2
    most = next(limit for limit in count(int(rate * size)) if bdtrc(limit, size + 1, rate) <= negligible)
    return HoldOut(rate=rate, planned=most, most=most)


def score_shares(rounds: int, start: bool = False) -> dict[int, float]:
    """The rounds after which clients score the model, each with its share of 1 / variance. The last gets most.

    With `start`, the verdict rests on the starting model's score too, which is round 0 and replaces the earlier ones.
    """
    quarters = range(1, _EARLIER_SCORINGS + 1)
    earlier = sorted({math.ceil(rounds * part / (_EARLIER_SCORINGS + 1)) for part in quarters} - {rounds})
    shares = {0: _START_SHARE} if start else dict.fromkeys(earlier, _EARLIER_SHARE)
    # A little under the rest, so that the shares cannot add up to over 1 in floating point.
    return shares | {rounds: 1 - math.fsum(shares.values()) - 1e-9}
