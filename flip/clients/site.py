"""A deployed client. It trusts nothing that the server sends: policy first, then the ledger, and only then the data."""

import gc
import hashlib
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from flip import wording
from flip.clients.client import Client
from flip.clients.ledger import Ledger
from flip.clients.policy import Policy
from flip.clients.refusal import Refusal
from flip.clients.site_data import SiteData
from flip.clients.site_ledger import Account, Charge, LedgerDamage, SiteLedger
from flip.engine.examples import Examples
from flip.engine.stream import check_buffers_fit
from flip.errors import InputError
from flip.mechanism import Budget
from flip.terms import Privacy, Receipt
from flip.wire import Blueprint, Introduction, Proposal, Release, RoundRequest, Weights, check_tensors

if TYPE_CHECKING:
    from flip.tasks.assembly import Assembly

# Whether training fails could depend on the rows, and a failed round is free. So the server gets few tries.
MOST_FAILURES = 3

logger = logging.getLogger(__name__)


@dataclass
class _Loaded:
    blueprint: Blueprint
    assembly: "Assembly"
    examples: Examples | None = None


class Site:
    def __init__(self, policy: Policy, data: SiteData, ledger: SiteLedger) -> None:
        self._policy = policy
        self._data = data
        self._ledger = ledger
        self._loaded: _Loaded | None = None
        self._failures = 0
        account = ledger.read().with_policy(policy.cap, policy.adjacency)
        outdated = [run.run_id for run in account.runs if not run.ended and run.data != data.fingerprint]
        for run_id in outdated:
            logger.warning("The data has changed, which ends run %s. Its budget stays spent", run_id)
        ledger.write(account.with_ended(outdated, "its data has changed since the run began"))

    def introduce(self) -> Introduction:
        account = self._account()
        return Introduction(
            examples=len(self._data.split),
            cap=self._policy.cap,
            adjacency=self._policy.adjacency,
            epsilon_spent=account.epsilon_spent,
            delta_spent=account.delta_spent,
        )

    def check(self, proposal: Proposal) -> Introduction:
        """Refuses as `reserve` would, at no charge, so that one site's refusal wastes no other's budget."""
        self._admit(proposal)
        return self.introduce()

    def reserve(self, proposal: Proposal) -> Receipt:
        return self._client(proposal, self._admit(proposal)).reserve(proposal)

    def train(self, request: RoundRequest, weights: Weights) -> Release:
        loaded = self._admit(request)
        if fault := check_tensors(weights, like=loaded.assembly.learner.parameters.named):
            raise Refusal(f"the model that it was sent {fault}")
        logger.info("Run %s, round %d of %d", request.run_id, request.round, request.terms.rounds)
        try:
            release = self._client(request, loaded).train(request, weights)
        except Refusal:
            raise
        except Exception:
            self._failures += 1
            raise
        epsilon = release.receipt.epsilon
        spent = "NO PRIVACY" if epsilon is None else f"epsilon {wording.rounded_up(epsilon)}"
        logger.info("Releasing round %d: %d steps so far, %s", request.round, release.receipt.steps, spent)
        return release

    def close(self, proposal: Proposal) -> Introduction:
        """Frees the run's disk and memory, and none of its budget."""
        self._ledger.write(self._account().with_ended([proposal.run_id], "the run has finished"))
        self._unload()
        return self.introduce()

    def _admit(self, proposal: Proposal) -> _Loaded:
        """Every ground for a refusal. None of this reads a row."""
        if self._failures >= MOST_FAILURES:
            raise Refusal("it has failed repeatedly, and takes no more requests until its owner restarts it")
        if (blueprint := proposal.blueprint) is None:
            raise Refusal("the request names no model")
        self._policy.check(proposal.terms, proposal.optimizer, blueprint)
        self._data.positions_in(blueprint.label_names)
        if blueprint.texts not in (None, len(self._data.split.columns)):
            raise Refusal("one of the run and its data has pairs of texts, and the other single texts")
        account = self._account()
        if charge := account.find(proposal.run_id):
            if charge.ended:
                raise Refusal(charge.ended)
            if charge.settings != _digest(proposal):
                raise Refusal("the settings differ from those for which it reserved its budget")
            account.check_room(None)
            return self._load(blueprint)
        account.check_room(_budget(proposal))
        try:
            plan, loaded = proposal.terms.plan(len(self._data.split)), self._load(blueprint)
            check_buffers_fit(plan, weights=len(loaded.assembly.learner.parameters.values), device=self._policy.device)
        except InputError as error:
            raise Refusal(str(error)) from None
        return loaded

    def _client(self, proposal: Proposal, loaded: _Loaded) -> Client:
        account, ledger = self._account(), Ledger(self._ledger.run_file(proposal.run_id))
        if not account.find(proposal.run_id):
            if ledger.exists() and ledger.read().reservation:
                raise Refusal("its ledger has lost this run, so the budget already spent is unknown")
            ledger.create()  # first, so that a charged run whose file is missing has lost it
            charge = Charge(
                run_id=proposal.run_id,
                reserved_at=datetime.now(UTC).replace(microsecond=0),
                model=loaded.blueprint.model,
                budget=_budget(proposal),
                settings=_digest(proposal),
                data=self._data.fingerprint,
            )
            self._ledger.write(account := account.with_charge(charge))
            logger.info("Reserved run %s. %s", proposal.run_id, account.sentence())
        if loaded.examples is None:
            blueprint = loaded.blueprint
            loaded.examples = self._data.examples_for(loaded.assembly, blueprint.label_names, blueprint.max_length)
        return Client(
            number=proposal.client,
            examples=loaded.examples,
            learner=loaded.assembly.learner,
            ledger=ledger,
            # Of the text: the server's tokenizer could make that of the tokens change for one chosen word.
            fingerprint=self._data.fingerprint,
        )

    def _account(self) -> Account:
        try:
            return self._ledger.read()
        except LedgerDamage as damage:
            logger.error("%s", damage)
            raise Refusal("its ledger is missing or damaged, so the budget already spent is unknown") from None

    def _load(self, blueprint: Blueprint) -> _Loaded:
        if self._loaded is None or self._loaded.blueprint != blueprint:
            self._unload()
            try:
                self._loaded = _Loaded(blueprint, self._assemble(blueprint))
            except Refusal:
                raise
            except Exception as error:  # its text may name a path on this machine
                logger.error("Cannot load model %r: %s", blueprint.model, error)
                raise Refusal(f"it cannot load model {blueprint.model!r} as asked: its own log says why") from None
        return self._loaded

    def _assemble(self, blueprint: Blueprint) -> "Assembly":
        # transformers takes seconds to import, which a wrong setting should not wait for.
        from flip.tasks.assembly import assemble
        from flip.tasks.models import Checkpoint

        policy = self._policy
        folder = policy.model_folder(blueprint)
        if Blueprint.digest_of(folder) != blueprint.digest:
            raise Refusal(f"its copy of model {blueprint.model!r} has other weights than the server's")
        return assemble(
            Checkpoint(str(folder), blueprint.max_length),
            blueprint.label_names,
            blueprint.recipe,
            seed=0,
            device=policy.device,
            token_budget=policy.token_budget,
        )

    def _unload(self) -> None:
        if self._loaded:
            self._loaded = None
            gc.collect()  # a model has cycles, and two may not fit on the device


def _budget(proposal: Proposal) -> Budget | None:
    privacy = proposal.terms.privacy
    return privacy.budget if isinstance(privacy, Privacy) else None


def _digest(proposal: Proposal) -> str:
    """Without defaults, so that a field added by a later flip does not end an open run."""
    settings = proposal.model_dump_json(include=set(Proposal.model_fields), exclude_defaults=True)
    return hashlib.sha256(settings.encode()).hexdigest()
