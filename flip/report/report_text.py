"""The privacy report in words: a plain label, then the detail."""

from collections.abc import Iterator
from typing import Literal

from flip import formatting
from flip.accounting.risk import FALSE_ALARMS, group_guarantee
from flip.audit import record as audit_record
from flip.formatting.document import Section, Table, to_html, to_markdown
from flip.mechanism import Banded
from flip.report.facts import Report
from flip.report.glossary import ACCOUNTANTS, ADJACENCIES, CLIPPINGS, NOISES, SAMPLERS, training
from flip.report.strength import assess

Format = Literal["md", "html", "json"]

_NOT_COVERED = [
    "Each client's number of examples, and the names of the labels, are treated as public.",
    "The evaluation set and the scores on it are public. Nothing protects the examples in it.",
    "How the data was collected, cleaned and divided among clients before training.",
    "Other runs on the same data, including those made to tune settings.",
    "The text on which the model was pretrained.",
]
_HAZARDS = Table(
    ("Hazard", "How this run stands"),
    [
        ("Random source", "Batches and noise keys come from the operating system. No seed can replay them."),
        (
            "Floating point",
            "Norms are rounded up. Noised sums are rounded to a public grid, but no proof covers float32 noise.",
        ),
        ("Side channels", "Losses, norms and batch sizes stay with the client. Running time is not protected."),
        ("Access control", "Whoever can read the data files, or this machine's memory, is not bound by epsilon."),
        ("Data collection", "The guarantee starts at training. It does not make collecting the data safe or lawful."),
    ],
)


def render(report: Report, format: Format) -> str:
    if format == "json":
        return report.model_dump_json(indent=2) + "\n"
    return (to_html if format == "html" else to_markdown)(f"Privacy report: {report.name}", sections(report))


def risk_sentence(detection: float) -> str:
    return (
        f"An attacker who wrongly flags {FALSE_ALARMS:.0%} of the examples that were not trained on can detect at most "
        f"{formatting.percent_up(detection)} of those that were. Guessing would detect {FALSE_ALARMS:.0%}."
    )


def group_bound(epsilon: float, delta: float, examples: int) -> str:
    if bound := group_guarantee(epsilon=epsilon, delta=delta, examples=examples):
        return f"epsilon {formatting.rounded_up(bound[0])} at delta {formatting.small_up(bound[1])}"
    return "no meaningful guarantee"


def sections(report: Report) -> list[Section]:
    all_runs = _all_runs(report)
    if report.epsilon is None or report.delta is None:
        warning = "No privacy. This run had no clipping and no noise, and its model may reveal its training examples."
        return [Section("In short", [warning, _overview(report, [])]), all_runs, _accuracy(report), _versions(report)]
    return [
        _label(report, report.epsilon, report.delta),
        _setting(report),
        _unit(report, report.epsilon, report.delta),
        _guarantee(report),
        all_runs,
        _risk(report),
        _accounting(report),
        Section("Not covered", [[*report.warnings, *_NOT_COVERED]]),
        audit_record.section(report.audits),
        Section("Hazards", [_HAZARDS]),
        _accuracy(report),
        _versions(report),
    ]


def _overview(report: Report, rows: list[tuple[object, ...]]) -> Table:
    examples = sum(client.examples for client in report.clients)
    clients = f"{len(report.clients)} client" + "s" * (len(report.clients) != 1)
    return Table(
        ("Question", "Answer"),
        [
            *rows,
            (
                "What was trained?",
                f"{report.model}, on {report.task}: {examples:,} examples at {clients}",
            ),
            ("Which part, and how?", training(report.recipe)),
            (
                "How far did it get?",
                f"{len(report.rounds)} of {report.planned_rounds} rounds ({report.status})",
            ),
        ],
    )


def _label(report: Report, epsilon: float, delta: float) -> Section:
    strength = assess(report, report.spending).word
    rows: list[tuple[object, ...]] = [
        ("What is protected?", "Each training example: one row of text with its label"),
        ("From whom?", "The server, the other clients, and anyone who is given the model"),
        (
            "How strongly?",
            f"{strength}: {formatting.guarantee(epsilon, delta, report.adjacency)}",
        ),
    ]
    if report.risk:
        rows.append(("What is the risk?", risk_sentence(dict(report.risk.detection)[FALSE_ALARMS])))
    rows += audit_record.headline(report.audits)
    if report.status != "completed":
        budget = max(client.budget or 0 for client in report.clients)
        caveat = f"These figures are for the steps so far. If scores decided when to stop, rely on epsilon {budget:g}."
        rows.append(("Is that final?", caveat))
    rows += [("What weakens it?", warning) for warning in report.warnings]
    scale = "Smaller is stronger. By a common rule of thumb, epsilon up to 1 is strong and up to 10 is reasonable."
    return Section("In short", [_overview(report, rows), scale])


def _setting(report: Report) -> Section:
    where = "This run was a simulation: one machine played all clients, and its operator held all the data."
    if report.deployed:
        where = (
            "This run was a deployment: each site added its noise and enforced its cap on its own machine. "
            "The figures are the sites' receipts, as the server recorded them."
        )
    return Section(
        "Setting",
        [
            [
                "Each client clips every example's gradient and adds Gaussian noise itself, on every step.",
                "A client is trusted with its own data. The server and the other clients are not trusted.",
                "The guarantee covers every update that a client sent, not only the final model.",
                where,
                *(skip.sentence() for skip in report.skipped),
            ]
        ],
    )


def _unit(report: Report, epsilon: float, delta: float) -> Section:
    return Section(
        "Unit and adjacency",
        [
            f"The unit is one example. Under {report.adjacency} adjacency the run hides "
            f"{ADJACENCIES[str(report.adjacency)]}. A person with several examples is protected less.",
            Table(
                ("A person's examples", "All at one client", "Each at a different client"),
                [
                    (count, group_bound(epsilon, delta, count), _across_clients(report, delta, count))
                    for count in (2, 3, 10)
                ],
            ),
        ],
    )


def _across_clients(report: Report, delta: float, count: int) -> str:
    if count > len(report.clients):
        return "there are fewer clients"
    epsilon = sum(client.epsilon or 0 for client in report.clients[:count])
    return f"epsilon {formatting.rounded_up(epsilon)} at delta {formatting.small_up(count * delta)}"


def _guarantee(report: Report) -> Section:
    rows: list[tuple[object, ...]] = [
        (
            each.title,
            formatting.rounded_up(each.epsilon or 0),
            each.budget,
            report.delta,
            f"{each.steps} of {each.plan.steps}",
        )
        for each in report.clients
        if each.plan
    ]
    return Section(
        "Guarantee",
        [
            "Worst client first, rounded up. Clients hold different examples, so the run's epsilon is the worst one's.",
            Table(("Client", "Epsilon spent", "Epsilon allowed", "Delta", "Steps"), rows),
        ],
    )


def _all_runs(report: Report) -> Section:
    scope = (
        "on this deployment. A site's own total, which flip budget shows there, is the one to rely on."
        if report.deployed
        else "on this machine with the same task or a file path in common. "
        "A copied, moved or renamed data file is not recognised."
    )
    spent = report.spending.sentences() or "No run has spent anything yet."
    return Section("All runs on this data", [spent, f"These are plain sums over this user's runs {scope}"])


def _risk(report: Report) -> Section:
    risk = report.risk
    if risk is None:
        return Section("Risk", ["No client has released anything yet."])
    rows: list[tuple[object, ...]] = [
        (f"{100 * alarms:g}%", formatting.percent_up(rate)) for alarms, rate in risk.detection
    ]
    points = [
        "These bounds hold for any attacker, even one who knows every other example. They come from the mechanism's "
        "whole privacy profile, as a single epsilon and delta would give looser ones.",
        f"The membership advantage, detections less false alarms, is at most {formatting.percent_up(risk.advantage)}.",
    ]
    if risk.gaussian_mu is not None and risk.gaussian_fit_error is not None:
        points.append(
            f"In Gaussian-DP terms mu is {formatting.rounded_up(risk.gaussian_mu)}, for false-alarm rates from one in "
            "a million to a half. That curve overstates detection by up to "
            f"{formatting.percent_up(risk.gaussian_fit_error)}."
        )
    return Section("Risk", [Table(("False alarms", "Most that can be detected"), rows), points])


def _accounting(report: Report) -> Section:
    rows: list[tuple[object, ...]] = [
        (each.title, plan.examples, plan.batch_size, each.steps, plan.noise_multiplier, plan.clip_norm)
        for each in report.clients
        if (plan := each.plan)
    ]
    assumed = "sizes are public" if report.sampler == "epochs" else "batches stay secret, and sizes are public"
    return Section(
        "Accounting",
        [
            [
                *_mechanism(report),
                f"Clipping: {report.recipe.clipping}. {CLIPPINGS[report.recipe.clipping]}",
                f"Sampler: {report.sampler}. {SAMPLERS[str(report.sampler)]}",
                f"Accountant: {ACCOUNTANTS[str(report.accountant)]}",
                f"Assumed: {assumed}. No credit is taken for the choice of clients.",
            ],
            Table(("Client", "Examples", "Batch size", "Steps", "Noise multiplier", "Clip norm"), rows),
            "With delta, these numbers fix each epsilon. To recompute them, give flip report the run folder or this "
            "report's JSON, with the option --verify.",
        ],
    )


def _mechanism(report: Report) -> Iterator[str]:
    mechanism = next((client.plan.mechanism for client in report.clients if client.plan), None)
    if isinstance(mechanism, Banded):
        yield (
            f"Mechanism: correlated noise. {NOISES[mechanism.noise]} Bands: {mechanism.bands}, shaped for momentum "
            f"{mechanism.momentum:g} and a weight decay of {1 - mechanism.weight_scale:g} a step. Each step's fresh "
            "draw on the clipped sum has deviation noise multiplier times clip norm."
        )
        yield "Until the run ends a client's ledger holds what could take its latest noise off, and must stay secret."
    else:
        yield "Mechanism: DP-SGD. The noise on the clipped sum has deviation noise multiplier times clip norm."
    if report.correlation:
        yield report.correlation.sentence()
    if report.recipe.learner == "forward":
        yield "The forward learner's estimates are clipped like gradients. No credit is taken for their randomness."


def _accuracy(report: Report) -> Section:
    if not report.rounds:
        return Section("Accuracy", ["No round has finished yet."])
    last = report.rounds[-1]
    blocks: list[str | list[str] | Table] = [
        Table(("Metric", "On the evaluation set"), [(name, f"{value:.4f}") for name, value in last.metrics.items()])
    ]
    if last.class_accuracy:
        blocks += [
            "Privacy often costs rare classes more than common ones. As a check for that bias:",
            Table(("Class", "Accuracy"), [(name, f"{value:.1%}") for name, value in last.class_accuracy.items()]),
        ]
    return Section("Accuracy", blocks)


def _versions(report: Report) -> Section:
    environment = dict(report.environment)
    versions = environment.pop("versions", None)
    facts = {"run": report.run_id, **environment, **(versions if isinstance(versions, dict) else {})}
    return Section("Versions", [Table(("Part", "Version"), [(name, value) for name, value in facts.items() if value])])
