"""The privacy report's facts, derived from a run folder. Their JSON is all that an auditor needs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from flip.accounting import advantage, risk
from flip.audit.record import Audit
from flip.config.record import Record
from flip.engine.recipe import Recipe
from flip.errors import Damage
from flip.mechanism import Accountant, Adjacency, NoiseName, PrivacyPlan, Sampler, Unit
from flip.models.history import EarlierRun
from flip.protocol.training_request import Correlation, Terms
from flip.runs.folder import RoundRecord, Run
from flip.runs.summary import ClientSummary, Skip, Status
from flip.runs.totals import Spending, Survey

FALSE_ALARM_RATES = (0.001, risk.FALSE_ALARMS, 0.1)


class ClientFacts(Record):
    client: int
    name: str | None = None  # of its site
    examples: int
    steps: int
    epsilon: float | None  # of those steps
    centred: bool = False
    score_share: float = 0
    budget: float | None
    plan: PrivacyPlan | None

    @property
    def title(self) -> str:
        return f"{self.client} ({self.name})" if self.name else str(self.client)


class Risk(Record):
    """The worst over all clients, for the steps taken."""

    detection: tuple[tuple[float, float], ...]  # false-positive rates, each with the highest true-positive rate
    advantage: float
    gaussian_mu: float | None
    gaussian_fit_error: float | None


class Report(Record):
    format_version: Literal[1] = 1
    name: str
    run_id: str
    status: Status
    task: str
    model: str
    planned_rounds: int
    epsilon: float | None
    delta: float | None
    adjacency: Adjacency | None
    accountant: Accountant | None
    sampler: Sampler | None
    noise: NoiseName = "independent"
    bands: int = 1
    correlation: Correlation | None = None
    recipe: Recipe = Recipe()
    deployed: bool = False
    clients: tuple[ClientFacts, ...]  # worst first
    rounds: tuple[RoundRecord, ...]
    risk: Risk | None
    spending: Spending  # over the known runs on this data, this one included
    warnings: tuple[str, ...]
    environment: dict[str, Any]
    skipped: tuple[Skip, ...] = ()
    audits: tuple[Audit, ...] = ()
    unit: Unit = "row"
    inherited: tuple[EarlierRun, ...] = ()


def build_report(run: Run, survey: Survey) -> Report:
    summary, mechanism = run.summary, run.config.mechanism()
    try:
        clients = sorted((_client_facts(run, each) for each in summary.clients), key=lambda each: -(each.epsilon or 0))
        return Report(
            **summary.model_dump(include=set(Report.model_fields) - {"clients", "rounds", "planned_rounds", "name"}),
            planned_rounds=run.config.rounds,
            noise=mechanism.noise,
            bands=mechanism.bands,
            recipe=run.config.recipe(),
            deployed=run.config.deployment is not None,
            name=summary.name or run.path.name,
            run_id=run.run_id,
            clients=tuple(clients),
            rounds=tuple(run.rounds),
            risk=risk_of(clients),
            spending=survey.spending_on(run.config.data_name, run),
            environment=run.environment,
            audits=tuple(map(Audit.model_validate, run.audits)),
        )
    except (ValidationError, IndexError):
        raise Damage(f"{run.path} is damaged: its files do not agree. Restore it from a copy") from None


def _client_facts(run: Run, client: ClientSummary) -> ClientFacts:
    """The plan is put together from the run's settings, so that verifying holds them against each release's own."""
    plan = budget = None
    if client.epsilon is not None:
        budget = run.config.budget(client.client).epsilon
        plan = PrivacyPlan(
            examples=client.examples,
            batch_size=Terms.from_config(run.config, client.client).schedule(client.size).batch_size,
            steps=client.planned_steps,
            mechanism=run.config.mechanism(),
            clip_norm=run.config.clip_norm,
            noise_multiplier=client.noise_multiplier,
            centre_noise_multiplier=client.centre_noise_multiplier,
            score_noise_multiplier=client.score_noise_multiplier,
        )
    return ClientFacts(**client.model_dump(include=set(ClientFacts.model_fields)), budget=budget, plan=plan)


def risk_of(clients: Iterable[ClientFacts]) -> Risk | None:
    plans = {replace(each.plan, steps=each.steps) for each in clients if each.plan and each.steps}
    if not plans:
        return None
    rates = np.max([risk.detection_rates(plan, np.array(FALSE_ALARM_RATES)) for plan in plans], axis=0)
    fits = [risk.gaussian_fit(plan) for plan in plans if plan.mechanism.accountant == "pld"]
    fit = max(fits, key=lambda each: each.mu, default=None)
    fit = fit if fit and np.isfinite(fit.mu) else None
    return Risk(
        detection=tuple(zip(FALSE_ALARM_RATES, rates.tolist(), strict=True)),
        advantage=max(map(advantage, plans)),
        gaussian_mu=fit.mu if fit else None,
        gaussian_fit_error=fit.error if fit else None,
    )
