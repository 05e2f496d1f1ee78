"""Choose the weights that can be stored as int8 without changing a model's predictions."""

import math
from bisect import bisect_left
from collections.abc import Collection
from functools import partial

import numpy as np
import torch
from torch import nn

from iotctl.export.agreement import AgreementCheck
from iotctl.export.quantization import find_quantizable_weights, round_weight
from iotctl.export.tree_members import find_member_list
from iotctl.table.matrix import Floats, Indices

SENSITIVITY_ROWS = 16
# Candidates are first compared on this fraction of the rows: those that int8 changes most.
SCREENED_FRACTION = 0.05


def select_int8_weights(module: nn.Module, check: AgreementCheck) -> list[str]:
    """Return the names of the weights of `module` to store as int8.

    If `check` rejects the fully quantized module, the most sensitive weights stay in float.
    Bisection on a few rows estimates how many, and the result is confirmed on all rows.
    """
    if not (names := find_quantizable_weights(module)):
        return names
    search = _Search(module, check, names)
    probabilities = search.run_candidate(names, check.matrix)
    if check.is_accurate(probabilities):
        return names
    names = search.sort_by_sensitivity(search.sort_rows(probabilities)[:SENSITIVITY_ROWS])
    candidates, float_count = [names[count:] for count in range(len(names))], 0
    row_count = max(SENSITIVITY_ROWS, math.ceil(SCREENED_FRACTION * len(probabilities)))
    while not check.is_accurate(probabilities):
        rows = search.sort_rows(probabilities)[:row_count]
        passes_screening = partial(search.screen_candidate, probabilities, rows)
        float_count = bisect_left(candidates, True, float_count + 1, key=passes_screening)
        if float_count == len(names):
            break
        probabilities = search.run_candidate(names[float_count:], check.matrix)
        row_count *= 3  # in case the screening was too optimistic
    return names[float_count:]


class _Search:
    """Evaluates `module` under `check`, with some of the parameters `names` rounded to int8."""

    def __init__(self, module: nn.Module, check: AgreementCheck, names: list[str]) -> None:
        self._module, self._check = module, check
        self._weights = {name: module.get_parameter(name) for name in names}
        self._originals = {name: weight.data for name, weight in self._weights.items()}
        self._rounded = {name: round_weight(weight) for name, weight in self._originals.items()}

    def run_candidate(self, int8_names: Collection[str], matrix: Floats) -> Floats:
        """Return the probabilities of `matrix` with the weights `int8_names` rounded."""
        for name in int8_names:
            self._weights[name].data = self._rounded[name]
        probabilities = self._check.predict_probabilities(matrix)
        for name in int8_names:
            self._weights[name].data = self._originals[name]
        return probabilities

    def screen_candidate(self, rejected: Floats, rows: Indices, int8_names: list[str]) -> bool:
        """Estimate from `rows` whether the check accepts `int8_names`.

        `rejected` is the last candidate's output for all rows. The errors of the other rows are
        assumed to shrink by the same factor as those of `rows`.
        """
        expected = self._check.float_probabilities
        measured = self.run_candidate(int8_names, self._check.matrix[rows])
        error, last_error = (np.abs(p - expected[rows]).sum() for p in (measured, rejected[rows]))
        estimate = expected + (rejected - expected) * min(1, error / last_error)
        estimate[rows] = measured
        return self._check.is_accurate(estimate)

    def sort_rows(self, probabilities: Floats) -> Indices:
        """Return the checked rows in the order of their change in `probabilities`, largest first.

        A changed prediction counts for more than any change of the probabilities alone.
        """
        expected = self._check.float_probabilities
        rule = self._check.fit_rule(expected)
        change = np.abs(probabilities - expected).max(axis=1)
        change += rule.predict(probabilities) != rule.predict(expected)
        return np.argsort(-change, kind="stable")

    def sort_by_sensitivity(self, rows: Indices) -> list[str]:
        """Return the weights' names by their error on `rows` for each saved byte, largest first.

        One backward pass estimates all errors: rounding adds to a random projection of the
        members' outputs a variance that is the sum of the squares of gradient times rounding error.
        A meta-learner's weights have no such gradient, and come first.
        """
        for weight in self._weights.values():
            weight.requires_grad_()
        with torch.enable_grad():
            outputs = find_member_list(self._module)(torch.from_numpy(self._check.matrix[rows]))
        if outputs.requires_grad:
            projection = np.random.default_rng(0).standard_normal(outputs.shape, np.float32)
            outputs.backward(torch.from_numpy(projection))
        errors = dict.fromkeys(self._weights, math.inf)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                rounding_error = self._rounded[name] - self._originals[name]
                errors[name] = float((weight.grad * rounding_error).square().mean())
            weight.requires_grad_(False).grad = None
        return sorted(errors, key=errors.__getitem__, reverse=True)
