"""Recomputes every epsilon of a report from its plans. That shows a consistent record, not that it is true."""

import math
from collections.abc import Iterator

from flip.accounting import epsilon_spent
from flip.analysis.report import ClientFacts, Report
from flip.mechanism import PrivacyPlan

# Allows for another machine's arithmetic.
RELATIVE_TOLERANCE = 1e-5


def mismatches(report: Report) -> list[str]:
    if report.epsilon is None or report.delta is None:
        return ["the run had no privacy, so there is no epsilon to verify"]
    found = [
        f"client {client.client}: {problem}"
        for client in report.clients
        for problem in _check(client, report, report.delta)
    ]
    if report.epsilon != max((client.epsilon or 0 for client in report.clients), default=None):
        found.append(f"the run's epsilon, {report.epsilon}, is not that of its worst client")
    if {each.client for record in report.rounds for each in record.releases} - {each.client for each in report.clients}:
        found.append("a client that released an update is not listed")
    numbers = [record.round for record in report.rounds]
    if numbers != list(range(1, 1 + (report.planned_rounds if report.status == "completed" else len(numbers)))):
        found.append("rounds are missing from the record")
    return found


def _check(client: ClientFacts, report: Report, delta: float) -> Iterator[str]:
    plan = client.plan
    if plan is None or client.budget is None:
        yield "it has no privacy plan"
        return
    mechanism = plan.mechanism
    if (mechanism.accountant, mechanism.sampler, mechanism.adjacency) != (
        report.accountant,
        report.sampler,
        report.adjacency,
    ):
        yield "its plan has another accountant, sampler or adjacency than the run"
    if epsilon_spent(plan, steps=plan.steps, delta=delta) > client.budget * (1 + RELATIVE_TOLERANCE):
        yield f"its plan exceeds its budget of epsilon {client.budget}"

    a_round, steps = plan.steps // max(1, report.planned_rounds), 0
    for receipt in (each for record in report.rounds for each in record.releases if each.client == client.client):
        steps += a_round
        if (receipt.plan, receipt.delta, receipt.steps) != (plan, delta, steps):
            yield f"its plan, delta or step count in round {receipt.round} does not follow from the others"
        yield from _compare(receipt.epsilon, plan, steps, delta)
    # An unfinished run may hold a release of the round that it was in.
    if client.steps not in (steps, steps + a_round * (report.status != "completed")) or client.steps > plan.steps:
        yield f"it claims {client.steps} steps, and its releases add up to {steps} of {plan.steps}"
    else:
        yield from _compare(client.epsilon, plan, client.steps, delta)


def _compare(claimed: float | None, plan: PrivacyPlan, steps: int, delta: float) -> Iterator[str]:
    recomputed = epsilon_spent(plan, steps=steps, delta=delta)
    if claimed is None or not math.isclose(claimed, recomputed, rel_tol=RELATIVE_TOLERANCE):
        yield f"after {steps} steps the record says epsilon {claimed}, and its plan gives {recomputed}"
