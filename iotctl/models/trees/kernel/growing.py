"""The numba functions that grow one regression tree on a sample of binned rows.

A histogram has the layout [bin, column, (gradient, hessian)], so that the search for a split
advances through the bins of all columns together, with vector instructions. The columns are in
order of decreasing bin count, and `widths` holds the number of columns that have each bin.
"""

from typing import Any

import numpy as np

from iotctl.models.trees.dtypes import BLOCK_ROWS
from iotctl.native.jit import Array, Record, kernel

f32: Any = np.float32


@kernel
def _draw_uniform(seed: int, index: int) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on `seed` and `index`."""
    bits = np.uint32(np.uint32(index) * np.uint32(0x9E3779B1) + np.uint32(seed))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return f32(np.int32(bits >> np.uint32(8))) * f32(2.0**-24)


@kernel
def _sample_rows(
    options: Record,
    probabilities: Array,
    labels: Array,
    weights: Array,
    samples: Array,
    lanes: Array,
) -> int:
    """Fill `samples` with rows drawn in proportion to their absolute gradient; return the count.

    A drawn row is weighted by the inverse of its probability, so all sums are unbiased. This is
    minimal variance sampling (Ibragimov and Gusev, 2019).
    """
    class_index, seed, count = np.int32(options.class_index), options.seed, 0
    totals = lanes[:BLOCK_ROWS]
    for index in range(BLOCK_ROWS):
        totals[index] = 0
    for start in range(0, options.row_count, BLOCK_ROWS):
        p, y, w = probabilities[start:], labels[start:], weights[start:]
        for row in range(min(BLOCK_ROWS, options.row_count - start)):
            totals[row] += w[row] * abs(p[row] - f32(y[row] == class_index))
    total = f32(0)
    for index in range(BLOCK_ROWS):
        total += totals[index]
    scale = f32(1) / max(total / options.sample_size, options.full_gradient)
    inclusion = lanes[:BLOCK_ROWS]
    for start in range(0, options.row_count, BLOCK_ROWS):
        p, y, w = probabilities[start:], labels[start:], weights[start:]
        size = min(BLOCK_ROWS, options.row_count - start)
        for row in range(size):
            chance = min(f32(1), scale * w[row] * abs(p[row] - f32(y[row] == class_index)))
            inclusion[row] = chance if _draw_uniform(seed, start + row) < chance else f32(0)
        first = count
        for row in range(size):
            samples[np.uintp(count)].row = row
            count += inclusion[row] > 0
        for index in range(first, count):
            sample = samples[np.uintp(index)]
            row = sample.row
            weight = w[row] / inclusion[row]
            sample.gradient = weight * (p[row] - f32(y[row] == class_index))
            sample.hessian = weight * p[row] * (f32(1) - p[row])
            sample.row = start + row
    return count


@kernel
def _build_histogram(
    samples: Array, bins: Array, width: int, columns: Array, widths: Array, histogram: Array
) -> None:
    """Sum the gradients and hessians of `samples` by bin, for each of `columns`."""
    stride = 2 * widths[0]
    for bin_index in range(len(widths)):
        cells = histogram[bin_index * stride :]
        for index in range(2 * widths[bin_index]):
            cells[index] = 0
    for index in range(len(samples)):
        sample = samples[index]
        gradient, hessian, row_bins = sample.gradient, sample.hessian, bins[sample.row * width :]
        for slot in range(len(columns)):
            cell = np.uintp(row_bins[columns[slot]] * stride + 2 * slot)
            histogram[cell] += gradient
            histogram[cell + np.uintp(1)] += hessian


@kernel
def _subtract_histogram(histogram: Array, other: Array, widths: Array) -> None:
    """Subtract `other` from `histogram`, in the cells that `widths` marks as used."""
    for bin_index in range(len(widths)):
        start = 2 * widths[0] * bin_index
        cells, other_cells = histogram[start:], other[start:]
        for index in range(2 * widths[bin_index]):
            cells[index] -= other_cells[index]


@kernel
def _compute_value(gradient: float, curvature: float, lower: float, upper: float) -> float:
    """Return the Newton step for `gradient` and `curvature`, from `lower` to `upper`."""
    value = -gradient / curvature
    value = value if value > lower else lower
    return value if value < upper else upper


@kernel
def _compute_gain(gradient: float, curvature: float, value: float) -> float:
    """Return twice the second-order loss reduction of a leaf that outputs `value`."""
    return -value * (f32(2) * gradient + curvature * value)


@kernel
def _find_split(
    options: Record, leaf: Record, histogram: Array, widths: Array, directions: Array, lanes: Array
) -> None:
    """Store the best split in `leaf`. `directions` holds each column's monotone constraint."""
    count, leaf.gain = widths[0], 0
    gradient, hessian, l2 = f32(leaf.gradient), f32(leaf.hessian), options.l2
    lower, upper, min_hessian = leaf.lower, leaf.upper, options.min_hessian
    if leaf.end - leaf.start < 2:
        return
    unsplit = _compute_gain(
        gradient, hessian + l2, _compute_value(gradient, hessian + l2, lower, upper)
    )
    left_gradients, left_hessians = lanes[:count], lanes[count:]
    best_gains, best_bins = lanes[2 * count :], lanes[3 * count :]
    for missing_right in range(1 + options.has_missing):
        for slot in range(4 * count):
            lanes[slot] = 0
        for bin_index in range(missing_right, len(widths)):
            cells = histogram[2 * count * bin_index :]
            for slot in range(widths[bin_index]):
                left_gradient = left_gradients[slot] + cells[2 * slot]
                left_hessian = left_hessians[slot] + cells[2 * slot + 1]
                left_gradients[slot], left_hessians[slot] = left_gradient, left_hessian
                right_gradient, right_hessian = gradient - left_gradient, hessian - left_hessian
                left = _compute_value(left_gradient, left_hessian + l2, lower, upper)
                right = _compute_value(right_gradient, right_hessian + l2, lower, upper)
                gain = _compute_gain(left_gradient, left_hessian + l2, left)
                gain += _compute_gain(right_gradient, right_hessian + l2, right)
                is_better = (gain > best_gains[slot]) & (directions[slot] * (right - left) >= 0)
                is_better &= (left_hessian >= min_hessian) & (right_hessian >= min_hessian)
                best_gains[slot] = gain if is_better else best_gains[slot]
                best_bins[slot] = f32(bin_index) if is_better else best_bins[slot]
        for slot in range(count):
            if best_gains[slot] - unsplit > leaf.gain:
                leaf.gain, leaf.slot = best_gains[slot] - unsplit, slot
                leaf.last_left_bin, leaf.missing_right = int(best_bins[slot]), missing_right


@kernel
def _sum_samples(leaf: Record, samples: Array) -> None:
    """Store the sums of the gradients and hessians of the `samples` of `leaf` in it."""
    gradient, hessian = 0.0, 0.0
    for index in range(leaf.start, leaf.end):
        gradient += samples[np.uintp(index)].gradient
        hessian += samples[np.uintp(index)].hessian
    leaf.gradient, leaf.hessian = gradient, hessian


@kernel
def _copy_sample(target: Record, source: Record) -> None:
    """Overwrite `target` with `source`."""
    target.row, target.gradient, target.hessian = source.row, source.gradient, source.hessian


@kernel
def _partition_samples(leaf: Record, samples: Array, column_bins: Array, width: int) -> int:
    """Order the `samples` of `leaf` by the side of its split; return the right side's start."""
    spare, middle, right_count = samples[len(samples) // 2 :], leaf.start, 0
    for index in range(leaf.start, leaf.end):
        sample = samples[np.uintp(index)]
        shifted = np.uint8(column_bins[np.uintp(sample.row * width)] - leaf.missing_right)
        goes_right = shifted > leaf.last_left_bin - leaf.missing_right
        _copy_sample(spare[np.uintp(right_count)], sample)
        _copy_sample(samples[np.uintp(middle)], sample)
        right_count += goes_right
        middle += 1 - goes_right
    for index in range(right_count):
        _copy_sample(samples[np.uintp(middle + index)], spare[index])
    return middle


@kernel
def _get_value(options: Record, leaf: Record) -> float:
    """Return the output of `leaf`, before the learning rate."""
    return _compute_value(
        f32(leaf.gradient), f32(leaf.hessian) + options.l2, leaf.lower, leaf.upper
    )


@kernel
def grow_tree(
    all_options: Array,
    bins: Array,
    labels: Array,
    weights: Array,
    probabilities: Array,
    columns: Array,
    widths: Array,
    directions: Array,
    samples: Array,
    histograms: Array,
    lanes: Array,
    leaves: Array,
    splits: Array,
    leaf_values: Array,
) -> int:
    """Grow a tree, always splitting the leaf with the largest gain; return the number of splits.

    `bins` is [rows, features]. `samples`, `histograms`, `lanes` and `leaves` are work buffers.
    The tree is written to `splits` and `leaf_values`. See `TreeGrower.grow_tree` for the rest.
    """
    options, left = all_options[0], leaves[0]
    width, size = options.feature_count, 2 * widths[0] * len(widths)
    left.start, left.depth, left.histogram = 0, 0, 0
    left.end = _sample_rows(options, probabilities, labels, weights, samples, lanes)
    left.lower, left.upper = -options.max_step, options.max_step
    _sum_samples(left, samples)
    _build_histogram(samples[: left.end], bins, width, columns, widths, histograms)
    _find_split(options, left, histograms, widths, directions, lanes)
    leaf_count = 1
    while leaf_count < options.max_leaves:
        best = 0
        for index in range(leaf_count):
            best = index if leaves[index].gain > leaves[best].gain else best
        left, right, split = leaves[best], leaves[leaf_count], splits[leaf_count - 1]
        if left.gain <= options.min_gain:
            break
        split.leaf, split.column, split.gain = best, columns[left.slot], left.gain
        split.last_left_bin, split.missing_right = left.last_left_bin, left.missing_right
        right.end, right.lower, right.upper = left.end, left.lower, left.upper
        right.start = left.end = _partition_samples(left, samples, bins[split.column :], width)
        right.depth = left.depth = left.depth + 1
        _sum_samples(left, samples)
        _sum_samples(right, samples)
        # Under a constraint, the two subtrees' values must stay on their sides of this bound.
        bound = (_get_value(options, left) + _get_value(options, right)) / 2
        if directions[left.slot] > 0:
            left.upper = right.lower = bound
        elif directions[left.slot] < 0:
            left.lower = right.upper = bound
        left.gain = right.gain = 0
        if left.depth < options.max_depth:
            # The larger child's histogram is its parent's minus its sibling's.
            is_left_smaller = left.end - left.start < right.end - right.start
            smaller, larger = (left, right) if is_left_smaller else (right, left)
            larger.histogram = left.histogram
            smaller.histogram = leaf_count * size
            histogram = histograms[smaller.histogram :]
            _build_histogram(
                samples[smaller.start : smaller.end], bins, width, columns, widths, histogram
            )
            _subtract_histogram(histograms[larger.histogram :], histogram, widths)
            _find_split(options, smaller, histogram, widths, directions, lanes)
            _find_split(options, larger, histograms[larger.histogram :], widths, directions, lanes)
        leaf_count += 1
    for index in range(leaf_count):
        leaf_values[index] = options.learning_rate * _get_value(options, leaves[index])
    return leaf_count - 1
