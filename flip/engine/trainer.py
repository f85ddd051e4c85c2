"""DP-SGD: the one place where sampling, clipping and noise meet."""

import secrets

from flip.engine.examples import Examples
from flip.engine.learner import Learner
from flip.engine.optimizer import Optimizer, State
from flip.engine.sampling import draw_baseline_batch, draw_private_batch
from flip.engine.settings import OptimizerSettings
from flip.errors import RunError
from flip.kernels.interface import Noise
from flip.mechanism import Plan, PrivacyPlan


class Trainer:
    """Takes the steps of a plan, from `steps_taken` on and from the `state` that the last trainer left."""

    def __init__(
        self,
        learner: Learner,
        examples: Examples,
        plan: Plan,
        settings: OptimizerSettings,
        *,
        steps_taken: int,
        state: State | None = None,
    ) -> None:
        if len(examples) != plan.examples:
            raise ValueError(f"the plan is for {plan.examples} examples, not {len(examples)}")
        self.steps_taken = steps_taken
        self._learner = learner
        self._examples = learner.prepare(examples)
        self._plan = plan
        self._optimizer = Optimizer(learner.parameters, settings, learner.kernels, state)

    def state(self) -> State:
        """Secret. It must be saved together with the update that it goes with."""
        return self._optimizer.state()

    def step(self) -> None:
        """One subsampled Gaussian mechanism (Abadi et al. 2016), whatever the draw holds, even nothing.

        Each drawn example adds at most clip_norm to the sum, every coordinate gets noise of deviation
        noise_multiplier * clip_norm, and the divisor is the planned batch size, never the drawn one.
        """
        plan = self._plan
        if self.steps_taken >= plan.steps:
            raise RunError(f"the plan's {plan.steps} steps are spent, and another would exceed the budget")
        try:
            if isinstance(plan, PrivacyPlan):
                batch = self._examples.select(draw_private_batch(plan))
                self._learner.add_clipped_gradients(batch, clip_norm=plan.clip_norm)
                # A new key for every step: no counter to keep, so no crash or retry can repeat a draw.
                noise = Noise(std=plan.noise_std, key=secrets.token_bytes(32))
            else:
                self._learner.add_gradients(self._examples.select(draw_baseline_batch(plan, self.steps_taken)))
                noise = None
            self._optimizer.step(batch_size=plan.batch_size, noise=noise)
        except BaseException:
            # A partial sum would count its examples twice in the next step, perhaps another client's.
            self._learner.parameters.gradient.zero_()
            raise
        self.steps_taken += 1
