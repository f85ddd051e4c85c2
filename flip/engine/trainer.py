"""DP-SGD: the one place where sampling, clipping and noise meet."""

from flip.engine.draws import new_key
from flip.engine.examples import Examples
from flip.engine.learner import Learner
from flip.engine.optimizer import Optimizer, State
from flip.engine.sampling import draw_baseline_batch, draw_private_batch
from flip.engine.settings import OptimizerSettings
from flip.engine.stream import NoiseStream
from flip.errors import RunError
from flip.kernels.interface import Noise, grid_for
from flip.mechanism import Banded, Plan, PrivacyPlan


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
        self._stream = None
        if isinstance(plan, PrivacyPlan) and isinstance(plan.mechanism, Banded):
            gradient = learner.parameters.gradient
            self._stream = NoiseStream(plan, gradient, learner.kernels, steps_taken=steps_taken, state=state or {})
        self._examples = learner.prepare(examples)
        self._plan = plan
        self._optimizer = Optimizer(learner.parameters, settings, learner.kernels, state)

    def state(self) -> State:
        """Secret. It must be saved together with the update that it goes with."""
        return self._optimizer.state() | (self._stream.state() if self._stream else {})

    def step(self) -> None:
        """One step of the plan's mechanism, whatever the draw holds, even nothing.

        Each drawn example adds at most clip_norm to the sum, every coordinate gets a fresh draw of deviation
        noise_multiplier * clip_norm, and the divisor is the planned batch size, never the drawn one.
        """
        plan = self._plan
        if self.steps_taken >= plan.steps:
            raise RunError(f"the plan's {plan.steps} steps are spent, and another would exceed the budget")
        try:
            self._optimizer.step(batch_size=plan.batch_size, noise=self._sum_batch())
        except BaseException:
            # A partial sum would count its examples twice in the next step, perhaps another client's.
            self._learner.parameters.gradient.zero_()
            raise
        self.steps_taken += 1

    def _sum_batch(self) -> Noise | None:
        """Fill the gradient, and return what the optimiser has yet to do to it: independent noise, and rounding."""
        plan, stream, step = self._plan, self._stream, self.steps_taken
        if not isinstance(plan, PrivacyPlan):
            self._learner.add_gradients(self._examples.select(draw_baseline_batch(plan, step)))
            return None
        batch = stream.draw_batch(step) if stream else draw_private_batch(plan)
        self._learner.add_clipped_gradients(self._examples.select(batch), clip_norm=plan.clip_norm)
        if stream:
            stream.add_noise(step)
        # A new key for every step: no counter to keep, so no crash or retry can repeat a draw.
        return Noise(std=0 if stream else plan.noise_std, key=new_key(), grid=grid_for(plan.noise_std))
