from dataclasses import replace

import pytest

from flip.accounting import calibrate, epsilon_spent
from flip.errors import InputError
from flip.mechanism import Budget, Schedule, choose_mechanism
from tests.accounting.pairings import PAIRINGS

SST2_CLIENT = Schedule(examples=16837, batch_size=550, steps=155)


def plan_for(mechanism, epsilon, delta=1e-6):
    return calibrate(
        budget=Budget(epsilon=epsilon, delta=delta), mechanism=mechanism, schedule=SST2_CLIENT, clip_norm=1
    )


@pytest.mark.parametrize(
    ("sampler", "accountant", "adjacency", "expected"),
    [
        ("poisson", "rdp", "add-remove", 0.728),
        ("poisson", "pld", "add-remove", 0.680),
        ("fixed", "pld", "add-remove", 1.360),
        ("fixed", "fsrdp", "add-remove", 1.456),
        ("fixed", "pld", "replace-one", 1.413),
        ("fixed", "rdp", "replace-one", 1.734),
        ("fixed", "fsrdp", "replace-one", 2.151),
    ],
)
def test_noise_agrees_with_independent_implementations(sampler, accountant, adjacency, expected):
    mechanism = choose_mechanism(accountant=accountant, sampler=sampler, adjacency=adjacency)
    assert plan_for(mechanism, 6, delta=1 / 16837).noise_multiplier == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("epsilon", [0.01, 0.3, 1000])
@pytest.mark.parametrize("mechanism", PAIRINGS, ids=str)
@pytest.mark.slow
def test_noise_is_enough_and_nearly_the_least_or_the_target_is_explained(mechanism, epsilon):
    has_high_orders = mechanism.accountant == "rdp" and mechanism.adjacency == "add-remove"
    if epsilon == 0.01 and mechanism.accountant != "pld" and not has_high_orders:
        with pytest.raises(InputError, match=r"epsilon 0.01 is out of reach.*about 0.14.*use accountant 'pld'"):
            plan_for(mechanism, epsilon)
        return
    plan = plan_for(mechanism, epsilon)
    less = replace(plan, noise_multiplier=plan.noise_multiplier * 0.997)
    assert epsilon_spent(plan, steps=155, delta=1e-6) <= epsilon < epsilon_spent(less, steps=155, delta=1e-6)


def test_opacus_confirms_a_calibrated_plan():
    accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    accountant.history = [(plan_for(PAIRINGS[0], 6).noise_multiplier, 550 / 16837, 155)]
    assert accountant.get_epsilon(1e-6) == pytest.approx(6, abs=0.02)


def test_an_enormous_epsilon_still_gets_noise():
    assert plan_for(PAIRINGS[0], 1e15).noise_multiplier == 0.01
