"""Recomputes a report's figures from its plans. That shows a consistent record, not that it is true."""

import math
from collections.abc import Iterator

import numpy as np

from flip.accounting.guarantee import epsilon_released
from flip.audit.record import Audit, judge
from flip.mechanism import PrivacyPlan
from flip.protocol.hold_out import score_shares
from flip.protocol.training_request import Correlation, Receipt
from flip.report.facts import ClientFacts, Report, Risk, risk_of

# Allows for another machine's arithmetic.
RELATIVE_TOLERANCE = 1e-5
_TERMS = ("accountant", "sampler", "adjacency", "noise", "bands")


def mismatches(report: Report) -> list[str]:
    if report.epsilon is None or report.delta is None:
        return ["the run had no privacy, so there is no epsilon to verify"]
    found = list(_check_run(report, report.epsilon, report.delta))
    for client in report.clients:
        found += [f"client {client.client}: {problem}" for problem in _check_client(client, report, report.delta)]
    if not found and not _same_risk(report.risk, risk_of(report.clients)):
        found.append("the risk figures do not follow from the plans")
    if not found and not _correlation_follows(report, report.delta):
        found.append("the expected error of the correlated noise does not follow from the plans")
    if not all(map(_verdict_follows, report.audits)):
        found.append("an audit's verdict does not follow from its figures")
    return found


def _check_run(report: Report, epsilon: float, delta: float) -> Iterator[str]:
    spent = [client.epsilon or 0 for client in report.clients]
    if spent != sorted(spent, reverse=True) or [epsilon] != spent[:1]:
        yield f"the run's epsilon, {epsilon}, is not that of its worst client, or the worst is not first"
    listed = {client.client for client in report.clients}
    if any(receipt.client not in listed for record in report.rounds for receipt in record.releases):
        yield "a client that released an update is not listed"
    expected = report.planned_rounds if report.status == "completed" else len(report.rounds)
    if [record.round for record in report.rounds] != list(range(1, expected + 1)):
        yield "rounds are missing from the record"
    totals = [total for total in report.spending.totals if total.adjacency == report.adjacency]
    if epsilon and not any(total.epsilon >= epsilon and total.delta >= delta for total in totals):
        yield "the total over all runs is below this run's own spending"


def _check_client(client: ClientFacts, report: Report, delta: float) -> Iterator[str]:
    plan = client.plan
    if plan is None or client.budget is None:
        yield "it has no privacy plan"
        return
    if client.examples != plan.examples or any(
        getattr(report, name) != getattr(plan.mechanism, name) for name in _TERMS
    ):
        yield f"its plan has another size, {', '.join(_TERMS[:-1])} or {_TERMS[-1]} than the report states"
    has_scores = plan.score_noise_multiplier is not None
    scored = [each.round for each in report.rounds if each.quality and client.client in each.quality.clients]
    if sum(score_shares(report.planned_rounds).get(round, math.inf) for round in scored) > client.score_share + 1e-9:
        yield "it released scores that its epsilon does not count"
        return
    if (client.score_share and not has_scores) or (client.centred and plan.centre_noise_multiplier is None):
        yield "it released scores or a centre for which its plan has no noise"
        return
    if epsilon_released(plan, steps=plan.steps, centred=False, score_share=has_scores, delta=delta) > client.budget * (
        1 + RELATIVE_TOLERANCE
    ):
        yield f"its plan exceeds its budget of epsilon {client.budget}"
    yield from _check_releases(client, plan, report, delta)


def _check_releases(client: ClientFacts, plan: PrivacyPlan, report: Report, delta: float) -> Iterator[str]:
    a_round, steps, recorded = max(1, plan.steps // max(1, report.planned_rounds)), 0, 0
    # A client may have trained in a round that went on without it, and in the one that an unfinished run was in.
    skipped = {skip.round for skip in report.skipped if skip.round}

    def is_possible(claimed: int, unrecorded_rounds: int) -> bool:
        return claimed in range(
            recorded * a_round, min(plan.steps, (recorded + unrecorded_rounds) * a_round) + 1, a_round
        )

    for receipt in (each for record in report.rounds for each in record.releases if each.client == client.client):
        recorded += 1
        follows = receipt.steps > steps and is_possible(receipt.steps, sum(round < receipt.round for round in skipped))
        if (receipt.plan, receipt.delta) != (plan, delta) or not follows:
            yield f"its plan, delta or step count in round {receipt.round} is not the run's"
            return
        steps = receipt.steps
        yield from _compare(receipt, plan, delta)
    if client.steps >= steps and is_possible(client.steps, len(skipped) + (report.status != "completed")):
        yield from _compare(client, plan, delta)
    else:
        yield f"it claims {client.steps} steps, and its releases add up to {steps} of {plan.steps}"


def _compare(claim: Receipt | ClientFacts, plan: PrivacyPlan, delta: float) -> Iterator[str]:
    claimed, steps = claim.epsilon, claim.steps
    recomputed = epsilon_released(plan, steps=steps, centred=claim.centred, score_share=claim.score_share, delta=delta)
    if claimed is None or not math.isclose(claimed, recomputed, rel_tol=RELATIVE_TOLERANCE):
        yield f"after {steps} steps the record says epsilon {claimed}, and its plan gives {recomputed}"


def _same_risk(stated: Risk | None, recomputed: Risk | None) -> bool:
    one, other = (
        [*np.ravel(risk.detection), risk.advantage, risk.gaussian_mu or 0, risk.gaussian_fit_error or 0] if risk else []
        for risk in (stated, recomputed)
    )
    return len(one) == len(other) and np.allclose(one, other, rtol=RELATIVE_TOLERANCE)


def _correlation_follows(report: Report, delta: float) -> bool:
    stated, largest = report.correlation, min(report.clients, key=lambda client: (-client.examples, client.client))
    if stated is None or largest.plan is None or largest.budget is None:
        return stated is None
    again = Correlation.of(largest.plan, epsilon=largest.budget, delta=delta)
    if again is None or (again.noise, again.bands) != (stated.noise, stated.bands):
        return False
    return math.isclose(again.relative_error, stated.relative_error, rel_tol=2e-3)  # two four-digit calibrations


def _verdict_follows(audit: Audit) -> bool:
    return audit.verdict == judge(
        claimed=audit.epsilon_claimed, lower=audit.epsilon_lower, ceiling=audit.epsilon_ceiling, checks=audit.checks
    )
