"""The coordinator's part under shared noise: a masked sum is whole, or else it is aborted and stays spent."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from flip.protocol.masking import MaskedSum, NotCancelled
from flip.protocol.messages import SUM, CentreRequest, Weights
from flip.protocol.training_request import Receipt
from flip.server.broadcast import Answer, Faults
from flip.server.centre import Vector
from flip.server.journal import Journal
from flip.server.rosters import Roster, Rosters


@dataclass
class MaskedRounds:
    """Round 0 is the centre."""

    rosters: Rosters
    journal: Journal
    reserved: list[Receipt] = field(default_factory=list)  # where each client stood when this process began
    _told: set[int] = field(default_factory=set)  # clients whose absence is on record

    def roster_for(self, round: int) -> tuple[Roster | None, tuple[Receipt, ...]]:
        """None if the run was interrupted when only some had answered. Their receipts come with it."""
        answered = [each for each in self.reserved if (each.round == round if round else each.centred)]
        if not answered:
            return self.rosters.current(), ()
        if any(skip.aborted and skip.round == round for skip in self.journal.summary.skipped):
            roster = None
        elif (roster := Roster.behind(answered)) is None:
            reasons = {"a whole roster": "only some had answered when the run was interrupted"}
            self.journal.note_skips(round, reasons, aborted=True)
        return roster, tuple(sorted(answered, key=lambda receipt: receipt.client))

    def is_whole(self, round: int, faults: Faults) -> bool:
        """If not, a new roster is agreed first: a run that cannot go on leaves the round for a late answer to mend."""
        absent = {client: fault for client, fault in self.rosters.left_out.items() if client not in self._told}
        self.rosters.after(faults)
        if faults or round:
            self.journal.note_skips(round, self.rosters.broadcast.reasons(faults or absent), aborted=bool(faults))
            self._told |= set() if faults else set(absent)
        return not faults

    @contextmanager
    def revealing(self, round: int) -> Iterator[None]:
        """Nobody can tell whose fault a bad sum is, so the run ends. Resuming goes on from the next round."""
        try:
            yield
        except NotCancelled as error:
            self.journal.note_skips(round, {"a sum that can be read": str(error)}, aborted=True)
            raise

    def centre(
        self, request: Callable[[int, str], CentreRequest], weights: Weights, size: int
    ) -> tuple[Vector, int, float] | None:
        """The total of the clients' sums, their number of examples and the total's noise. None if it was aborted."""
        roster, _ = self.roster_for(0)
        if roster is None:
            return None
        total, examples, share = MaskedSum(like={SUM: torch.empty(size)}), [], roster.share

        def accept(client: int, answer: Answer) -> None:
            self.journal.count(receipt := self.journal.check(client, answer.record(Receipt)))
            roster.check(receipt)
            total.add(answer.tensors())
            examples.append(receipt.plan.examples)

        self.journal.presume_answers(roster.clients, centred=True)
        faults = self.rosters.broadcast.ask(
            roster.clients,
            "centre",
            lambda client: request(client, share.manifest),
            accept,
            weights=weights,
            give_up_early=False,
        )
        if not self.is_whole(0, faults):
            return None
        noise = (share.centre_noise_multiplier or 0) * math.sqrt(share.sites)
        with self.revealing(0):
            return total.reveal(share.centre_grid)[SUM].double().numpy(), sum(examples), noise
