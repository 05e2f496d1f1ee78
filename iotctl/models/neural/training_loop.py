"""The training loop of every network."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from iotctl.errors import IotctlError
from iotctl.models.base import FitInput, Samples
from iotctl.models.neural.regularization import WeightAverage, swap_features
from iotctl.models.torch_utils import select_device
from iotctl.table.recipe import Json

VALIDATION_BLOCK_ROWS = 2048
WARM_UP_FRACTION = 0.05

# Returns the loss of each row, given a module and its input.
type UnsupervisedLoss = Callable[[nn.Module, Tensor], Tensor]


@dataclass(frozen=True)
class TrainingSchedule:
    """A family's training defaults, which the user's hyperparameters override.

    Attributes:
        lr: The peak learning rate.
        batch_size: The largest default batch size; small tables get smaller batches.
        epochs: The number of passes over the rows, before `step_range` is applied.
        step_range: The minimum and maximum number of steps in total, without `--epochs`. An epoch
            then has at most a tenth of the maximum, however large the table is.
        patience: The epochs without improvement that stop training. Default: a third of all.
        lr_factors: The factors of `lr` in successive epochs. Default: warm-up and cosine decay.
        early_stopping: Stop on the validation loss, and restore the weights of the best epoch.
        monitors_accuracy: Judge epochs by the validation accuracy instead of the loss.
        oversampling_exponent: Draw a class in proportion to its weight to the power 1 minus this.
        weight_decay: The weight decay of AdamW.
        swap_rate: The fraction of a batch's values to take from other rows of the same class.
        averaged_steps: Validate and keep the moving average of the weights over this many steps.
    """

    lr: float
    batch_size: int
    epochs: int = 0
    step_range: tuple[int, int] = (0, 0)
    patience: int | None = None
    lr_factors: Sequence[float] = ()
    early_stopping: bool = True
    monitors_accuracy: bool = False
    oversampling_exponent: float = 0
    weight_decay: float = 0
    swap_rate: float = 0
    averaged_steps: int = 0

    def count_steps(self, epochs: int | None, steps_per_pass: int) -> tuple[int, int]:
        """Return the number of epochs and the steps in each.

        `epochs` is the value of `--epochs`; `steps_per_pass` batches cover all rows once.
        """
        if epochs:
            return epochs, steps_per_pass
        min_steps, max_steps = self.step_range
        steps_per_epoch = min(steps_per_pass, max_steps // 10)
        min_steps = min(min_steps, 100 * steps_per_pass)
        step_count = min(max(self.epochs * steps_per_pass, min_steps), max_steps)
        return math.ceil(step_count / steps_per_epoch), steps_per_epoch

    def compute_lr_factor(self, epoch: int, fraction: float) -> float:
        """Return the learning rate's factor in `epoch`, when `fraction` of training is done."""
        if self.lr_factors:
            return self.lr_factors[min(epoch, len(self.lr_factors) - 1)]
        return min(fraction / WARM_UP_FRACTION, (1 + math.cos(math.pi * fraction)) / 2)


def train_module(
    module: nn.Module,
    fit_input: FitInput,
    schedule: TrainingSchedule,
    preprocess: Callable[[Tensor], Tensor],
    unsupervised_loss: UnsupervisedLoss | None = None,
) -> list[Json]:
    """Fit `module` in place on `fit_input` by `schedule`, and return each epoch's losses.

    `preprocess` maps raw features to the module's input. The loss is the cross-entropy, unless
    `unsupervised_loss` is given.
    """
    hyperparameters, train, valid = fit_input.hyperparameters, fit_input.train, fit_input.valid
    device = select_device(fit_input.device)
    module.to(device)
    batch_size = hyperparameters.batch_size or min(schedule.batch_size, max(32, len(train) // 64))
    epoch_count, steps_per_epoch = schedule.count_steps(
        hyperparameters.epochs, math.ceil(len(train) / batch_size)
    )
    patience = schedule.patience or max(3, epoch_count // 3)
    lr = hyperparameters.lr or schedule.lr
    optimizer = _create_optimizer(module, hyperparameters.optimizer, lr, schedule.weight_decay)
    weight_average = WeightAverage(module, schedule.averaged_steps)

    # Rare classes are oversampled, and the training logits are offset by the logarithm of the
    # same factors, so the probabilities stay calibrated (Menon et al., "Long-tail learning via
    # logit adjustment", 2021).
    class_factors = np.bincount(train.y, train.weights) ** -schedule.oversampling_exponent
    train_offsets = torch.tensor(np.log(class_factors), dtype=torch.float32, device=device)
    valid_offsets = torch.from_numpy(np.log(fit_input.prior_correction)).to(device)
    cumulative_weights = np.cumsum(train.weights * class_factors[train.y])

    def compute_losses(samples: Samples, indices: Tensor, is_zero_one: bool = False) -> Tensor:
        x, y = (torch.from_numpy(array)[indices] for array in (samples.x, samples.y))
        if module.training and schedule.swap_rate:
            x = swap_features(x, y, schedule.swap_rate)
        inputs = preprocess(x).contiguous().to(device)
        if unsupervised_loss:
            return unsupervised_loss(module, inputs)
        logits = module(inputs) + (train_offsets if module.training else valid_offsets)
        if is_zero_one:
            return (logits.argmax(dim=1) != y.to(device)).float()
        return nn.functional.cross_entropy(logits, y.long().to(device), reduction="none")

    def run_epoch(epoch: int) -> float:
        module.train()
        indices = _sample_indices(cumulative_weights, min(len(train), steps_per_epoch * batch_size))
        if len(indices) % batch_size == 1 and len(indices) > 1:
            indices = indices[:-1]  # batch normalization rejects a batch of one row
        total_loss = torch.zeros((), device=device)
        caption = f"{hyperparameters.model}, epoch {epoch + 1} of {epoch_count}"
        for step, batch in enumerate(indices.split(batch_size)):
            fraction = (epoch + (step + 0.5) / steps_per_epoch) / epoch_count
            optimizer.param_groups[0]["lr"] = lr * schedule.compute_lr_factor(epoch, fraction)
            optimizer.zero_grad()
            batch_loss = compute_losses(train, batch).sum()
            (batch_loss / batch_size).backward()
            if not hyperparameters.follows_paper:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1, foreach=True)
            optimizer.step()
            weight_average.update()
            total_loss += batch_loss.detach()
            fit_input.progress(caption, fraction)
        module.eval()
        return total_loss.item() / len(indices)

    @torch.no_grad()
    def compute_valid_loss(is_zero_one: bool = False) -> float:
        blocks = torch.arange(len(valid)).split(VALIDATION_BLOCK_ROWS)
        losses = torch.cat([compute_losses(valid, block, is_zero_one) for block in blocks])
        return float(np.average(losses.cpu().numpy(), weights=valid.weights))

    history: list[Json] = []
    best_loss, best_epoch, best_state = math.inf, 0, None
    for epoch in range(epoch_count):
        train_loss = run_epoch(epoch)
        if not math.isfinite(train_loss):
            raise IotctlError(
                f"{hyperparameters.model} diverged in epoch {epoch + 1}; try a lower --lr"
            )
        with weight_average.substitute():
            valid_loss = monitored_loss = compute_valid_loss() if len(valid) else None
            if valid_loss is not None and schedule.monitors_accuracy:
                monitored_loss = compute_valid_loss(is_zero_one=True)
            if monitored_loss is None or not schedule.early_stopping or monitored_loss < best_loss:
                best_loss, best_epoch = monitored_loss or 0, epoch
                best_state = copy.deepcopy(module.state_dict())
        history.append({"epoch": epoch + 1, "train_loss": train_loss, "valid_loss": valid_loss})
        if epoch - best_epoch >= patience:
            break
    if best_state:
        module.load_state_dict(best_state)
    module.cpu()
    return history


def _sample_indices(cumulative_weights: NDArray[np.float64], count: int) -> Tensor:
    """Return `count` shuffled row indices, by systematic sampling along `cumulative_weights`.

    With equal weights, a full sample contains each row exactly once.
    """
    spacing = cumulative_weights[-1] / count
    positions = (torch.randperm(count).numpy() + torch.rand(()).item()) * spacing
    return torch.from_numpy(np.searchsorted(cumulative_weights[:-1], positions, side="right"))


def _create_optimizer(
    module: nn.Module, name: str | None, lr: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Return the optimizer `name` for `module` at `lr`. Only AdamW applies `weight_decay`."""
    if name == "rmsprop":
        return torch.optim.RMSprop(module.parameters(), lr, alpha=0.9, foreach=True)
    if name == "sgd":
        return torch.optim.SGD(module.parameters(), lr, momentum=0.9, fused=True)
    return torch.optim.AdamW(module.parameters(), lr, weight_decay=weight_decay, fused=True)
