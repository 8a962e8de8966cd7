"""Sinkhorn's iterations as device functions, forward and backward.

A matrix is a tuple of n tuples of n entries, each a vector [rows, 1] over tokens. One thread so holds all of a token's
matrix, and the long chain of normalisations never waits for another thread.
"""

import triton
import triton.language as tl

from ..arithmetic import device
from .gates import GATE_EPS
from .streams import load_each


@triton.jit
def columns_of(block: tl.tensor) -> tl.tuple:
    """[rows, size] -> `size` entries."""
    if block.shape[1] == 1:
        found = (block,)
    else:
        halves = tl.permute(tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2)), (0, 2, 1))
        left, right = tl.split(halves)
        found = columns_of(left) + columns_of(right)
    return found


@triton.jit
def as_matrix(entries: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    matrix: tl.tuple = ()
    for line in tl.static_range(COUNT):
        matrix += (entries[line * COUNT : (line + 1) * COUNT],)
    return matrix


@triton.jit
def store_matrix(first: tl.tensor, matrix: tl.tuple, inside: tl.tensor, STRIDE: tl.constexpr) -> None:
    for index in tl.static_range(len(matrix) * len(matrix)):
        tl.store(first + index * STRIDE, matrix[index // len(matrix)][index % len(matrix)], inside)


@triton.jit
def _transposed(matrix: tl.tuple) -> tl.tuple:
    columns: tl.tuple = ()
    for column in tl.static_range(len(matrix)):
        columns += ([line[column] for line in matrix],)
    return columns


@triton.jit
def tree_sum(line: tl.tuple) -> tl.tensor:
    """The tree of adjacent pairs."""
    return line[0] if len(line) == 1 else tree_sum(line[: len(line) // 2]) + tree_sum(line[len(line) // 2 :])


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    root = device.rsqrt(x)
    return root * root


@triton.jit
def times(line: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [entry * factor for entry in line]


@triton.jit
def products(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    tl.static_assert(len(left) == len(right))
    found: tl.tuple = ()
    for index in tl.static_range(len(left)):
        found += (left[index] * right[index],)
    return found


@triton.jit
def _softmax(line: tl.tuple) -> tl.tuple:
    top = line[0]
    for index in tl.static_range(1, len(line)):
        top = tl.maximum(top, line[index])
    powers = [device.exp(entry - top) for entry in line]
    return times(powers, _reciprocal(tree_sum(powers)))


@triton.jit
def _factor(line: tl.tuple) -> tl.tensor:
    return _reciprocal(tree_sum(line) + GATE_EPS)


@triton.jit
def _step(matrix: tl.tuple) -> tl.tuple:
    """Normalise the columns, and return them as rows: two steps make an iteration."""
    return [times(line, _factor(line)) for line in _transposed(matrix)]


@triton.jit
def _start(logits: tl.tuple) -> tl.tuple:
    return [[entry + GATE_EPS for entry in _softmax(line)] for line in logits]


@triton.jit
def sinkhorn(logits: tl.tuple, iterations: tl.tensor) -> tl.tuple:
    matrix = _step(_start(logits))
    for _ in range(iterations - 1):
        matrix = _step(_step(matrix))
    return _transposed(matrix)


@triton.jit
def _centered(gradient: tl.tuple, result: tl.tuple) -> tl.tuple:
    along = tree_sum(products(gradient, result))
    return [entry - along for entry in gradient]


@triton.jit
def _undo_step(gradient: tl.tuple, matrix: tl.tuple) -> tl.tuple:
    """The gradient of `matrix`, from that of `_step(matrix)`."""
    lines = _transposed(matrix)
    found: tl.tuple = ()
    for index in tl.static_range(len(lines)):
        factor = _factor(lines[index])
        found += (times(_centered(gradient[index], times(lines[index], factor)), factor),)
    return _transposed(found)


@triton.jit
def sinkhorn_gradient(logits: tl.tuple, gradient: tl.tuple, history: tl.tensor, iterations: tl.tensor) -> tl.tuple:
    """The n² entries of the logits' gradient. `history` [rows, 1] points into scratch [iterations, n², rows]."""
    COUNT: tl.constexpr = len(logits)
    ROWS: tl.constexpr = history.shape[0]
    start = _start(logits)
    matrix = _step(start)
    for iteration in range(iterations - 1):
        store_matrix(history + iteration * (COUNT * COUNT * ROWS), matrix, True, ROWS)
        matrix = _step(_step(matrix))
    tl.debug_barrier()  # another thread may read what this one stored
    gradient = _transposed(gradient)
    for undone in range(iterations - 1):
        stored = history + (iterations - 2 - undone) * (COUNT * COUNT * ROWS)
        earlier = as_matrix(load_each(stored, True, COUNT * COUNT, ROWS), COUNT)
        gradient = _undo_step(_undo_step(gradient, _step(earlier)), earlier)
    gradient = _undo_step(gradient, start)
    found: tl.tuple = ()
    for line in tl.static_range(COUNT):
        weights = _softmax(logits[line])
        found += products(_centered(gradient[line], weights), weights)
    return found
