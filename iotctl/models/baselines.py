"""scikit-learn's classifiers on scaled features, stored as arrays and run as tensor operations.

A model's definition is a function of the encoded samples and the seed that returns its arrays.
"""

import warnings
from itertools import combinations

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from iotctl.models.base import FitInput, FittedModel, Samples, add_prefix, preload_libraries
from iotctl.models.neural.encoder import Encoder, fit_encoder
from iotctl.models.torch_utils import BufferModule, load_module, wrap_module
from iotctl.table.matrix import BLOCK_ROWS, apply_to_unique_rows
from iotctl.table.recipe import Arrays

MAX_ROWS = 100_000
# The time to fit an SVM grows with the square of the row count.
MAX_SVM_ROWS = 8_000


class Gaussians(BufferModule):
    """Gaussian naive Bayes, from the stored `arrays`."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(
            mean=arrays["mean"], inverse_std=arrays["sharpness"], log_prior=arrays["log_prior"]
        )

    def forward(self, encoded: Tensor) -> Tensor:
        """Return the joint log-likelihood of each row of `encoded` and each class."""
        distances = (encoded.unsqueeze(1) - self.mean) * self.inverse_std
        return self.log_prior - distances.square().sum(dim=2)


class Kernel(BufferModule):
    """An SVM's RBF kernel, from the stored `arrays`."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(support_vectors=arrays["support"], gamma=arrays["gamma"])

    def forward(self, encoded: Tensor) -> Tensor:
        """Return the kernel value of each row of `encoded` and each support vector."""
        # Double precision, because the terms of the expanded square nearly cancel.
        rows, vectors = encoded.double(), self.support_vectors.double()
        norms = rows.square().sum(dim=1, keepdim=True) + vectors.square().sum(dim=1)
        return torch.exp(-self.gamma * (norms - 2 * rows @ vectors.t()).float().clamp(min=0))


def fit_model(fit_input: FitInput) -> FittedModel:
    """Fit the encoder, and then the classifier that `fit_input` names."""
    hyperparameters = fit_input.hyperparameters
    encoder_arrays = fit_encoder(fit_input, default_scale="log")
    samples = fit_input.train.sample(MAX_ROWS, hyperparameters.seed)
    encoded = Samples(wrap_module(Encoder(encoder_arrays))(samples.x), samples.y, samples.weights)
    fit_classifier = hyperparameters.spec.load_definition()
    preload_libraries([hyperparameters.model])  # the limit covers only loaded libraries
    # The matrices are too small for BLAS threads, which would mostly wait for each other.
    with threadpool_limits(1, "blas"):
        fitted_arrays = fit_classifier(encoded, hyperparameters.seed)
    arrays = {name: array.astype(np.float32) for name, array in fitted_arrays.items()}
    params = {"parameters": sum(array.size for array in arrays.values())}
    return FittedModel(params, add_prefix("encoder.", encoder_arrays) | arrays)


def build_network(model: FittedModel) -> nn.Module:
    """Return the encoder of `model`, followed by the layers that it has arrays for."""
    layers: list[nn.Module] = [Encoder(model.select_arrays("encoder."))]
    if gaussians := model.select_arrays("gaussians."):
        layers.append(Gaussians(gaussians))
    if kernel := model.select_arrays("kernel."):
        layers.append(Kernel(kernel))
    if linear := model.select_arrays("linear."):
        output_count, input_count = linear["weight"].shape
        layers.append(load_module(lambda: nn.Linear(input_count, output_count), linear))
    return nn.Sequential(*layers, nn.Softmax(dim=1))


def fit_logistic(samples: Samples, seed: int) -> Arrays:
    """Fit multinomial logistic regression on `samples` with `seed`."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    classifier = LogisticRegression(max_iter=300, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        classifier.fit(samples.x, samples.y, samples.weights)
    weight, bias = classifier.coef_, classifier.intercept_
    if len(weight) == 1:  # two classes have one logit; split it into two
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return {"linear.weight": weight, "linear.bias": bias}


def fit_naive_bayes(samples: Samples, seed: int) -> Arrays:
    """Fit Gaussian naive Bayes on `samples`. `seed` is unused."""
    from sklearn.naive_bayes import GaussianNB

    # With the default smoothing, a feature that is constant in a class dominates the likelihood.
    classifier = GaussianNB(var_smoothing=1e-3).fit(samples.x, samples.y, samples.weights)
    variance = np.maximum(classifier.var_, 1e-9)
    return {
        "gaussians.mean": classifier.theta_,
        "gaussians.sharpness": 1 / np.sqrt(2 * variance),
        "gaussians.log_prior": np.log(classifier.class_prior_) - np.log(variance).sum(axis=1) / 2,
    }


def fit_svm(samples: Samples, seed: int) -> Arrays:
    """Fit a one-against-one RBF SVM on rows drawn from `samples` with `seed`.

    A logistic layer maps the decision values of all class pairs to probabilities.
    """
    from sklearn.svm import SVC

    svm_samples = samples.sample(MAX_SVM_ROWS, seed)
    gamma = 1 / max(float(svm_samples.x.var(axis=0).sum()), 1e-6)
    svm = SVC(C=10, gamma=gamma, cache_size=400).fit(svm_samples.x, svm_samples.y)
    class_count = len(svm.n_support_)
    vector_classes = np.repeat(np.arange(class_count), svm.n_support_)
    pair_coefficients = np.stack(
        [
            svm.dual_coef_[second - 1] * (vector_classes == first)
            + svm.dual_coef_[first] * (vector_classes == second)
            for first, second in combinations(range(class_count), 2)
        ]
    )
    kernel = {"support": svm.support_vectors_.astype(np.float32), "gamma": np.array(gamma, "f4")}
    compute_kernel = wrap_module(Kernel(kernel))
    calibration = samples.sample(3 * MAX_SVM_ROWS, seed + 1)
    decision_values = apply_to_unique_rows(
        lambda rows: compute_kernel(rows) @ pair_coefficients.T, calibration.x, BLOCK_ROWS
    )
    linear = fit_logistic(Samples(decision_values, calibration.y, calibration.weights), seed)
    linear["linear.weight"] = linear["linear.weight"] @ pair_coefficients
    return add_prefix("kernel.", kernel) | linear
