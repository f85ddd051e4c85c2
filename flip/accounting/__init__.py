"""From a budget to a plan, and from a plan to its epsilon."""

from flip.accounting.calibration import calibrate
from flip.accounting.guarantee import advantage, delta_warning, epsilon_spent

__all__ = ["advantage", "calibrate", "delta_warning", "epsilon_spent"]
