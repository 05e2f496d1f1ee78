"""The number of boosting rounds, their learning rate, and early stopping."""

from collections.abc import Callable

import numpy as np

from iotctl.models.base import FitInput
from iotctl.table.recipe import Json

MAX_ROWS = 2_000_000
MIN_ROUNDS, MAX_ROUNDS = 80, 400
# A round grows one tree per class, and a tree costs its rows plus a fixed overhead. Large tables
# get fewer rounds, at a higher learning rate, so that the total stays near the budget.
ROW_VISIT_BUDGET = 1_500_000_000
TREE_OVERHEAD_ROWS = 100_000
EARLY_STOPPING_ROUNDS = 15
# The smallest decrease of the validation loss that counts as an improvement.
MIN_LOSS_DECREASE = 2e-5


def choose_schedule(fit_input: FitInput) -> tuple[int, float]:
    """Return the maximum number of rounds and the learning rate for `fit_input`."""
    hyperparameters = fit_input.hyperparameters
    round_cost = fit_input.class_count * (min(len(fit_input.train), MAX_ROWS) + TREE_OVERHEAD_ROWS)
    # Without validation rows there is no early stopping, so the minimum applies.
    budget_rounds = ROW_VISIT_BUDGET // round_cost if len(fit_input.valid) else 0
    round_count = hyperparameters.rounds or int(np.clip(budget_rounds, MIN_ROUNDS, MAX_ROUNDS))
    # With few rounds, a low learning rate would leave the model underfitted.
    return round_count, hyperparameters.lr or float(np.clip(15 / round_count, 0.1, 0.5))


class EarlyStopping:
    """Runs at most `round_count` rounds for `fit_input`, and records the best one."""

    def __init__(self, fit_input: FitInput, round_count: int) -> None:
        self._fit_input, self._round_count = fit_input, round_count
        self.best_round_count = round_count
        self.history: list[Json] = []

    def run_rounds(self, add_round: Callable[[], None], compute_loss: Callable[[], float]) -> None:
        """Call `add_round` until `compute_loss`, the validation loss, stops decreasing."""
        best_loss, model_name = np.inf, self._fit_input.hyperparameters.model
        for number in range(1, self._round_count + 1):
            add_round()
            self._fit_input.progress(f"{model_name}, round {number}", number / self._round_count)
            if not len(self._fit_input.valid):
                continue
            loss = compute_loss()
            self.history.append({"epoch": number, "train_loss": None, "valid_loss": loss})
            if loss < best_loss - MIN_LOSS_DECREASE:
                best_loss, self.best_round_count = loss, number
            elif number - self.best_round_count >= EARLY_STOPPING_ROUNDS:
                break
