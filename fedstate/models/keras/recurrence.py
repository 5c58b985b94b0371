"""Keras's recurrent layers with only the recurrence left inside the time loop.

The stock loop projects each input, and adds up both kernels' gradients, one small step at a time.
Here each of those is one product over all steps. The result is the same within rounding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import keras
from keras import ops as k

from fedstate.backends import Array, Nest
from fedstate.backends.compiled import GraphBackend
from fedstate.state.keras_internals import Change, Layer, Variable

# From the projected input, the projected first state and the states to the next states.
Cell = Callable[[Array, Array, Sequence[Array]], list[Array]]


def _simple(cell: Layer, x: Array, recurrent: Array, states: Sequence[Array]) -> list[Array]:
    return [cell.activation(x + recurrent)]


def _lstm(cell: Layer, x: Array, recurrent: Array, states: Sequence[Array]) -> list[Array]:
    gate = cell.recurrent_activation
    admit, forget, candidate, emit = k.split(x + recurrent, 4, -1)
    memory = gate(forget) * states[1] + gate(admit) * cell.activation(candidate)
    return [gate(emit) * cell.activation(memory), memory]


def _gru(cell: Layer, x: Array, recurrent: Array, states: Sequence[Array]) -> list[Array]:
    (x_keep, x_reset, x_new), (keep, reset, new) = k.split(x, 3, -1), k.split(recurrent, 3, -1)
    keep, reset = map(cell.recurrent_activation, (x_keep + keep, x_reset + reset))
    return [keep * states[0] + (1 - keep) * cell.activation(x_new + reset * new)]


_CELLS = {keras.layers.SimpleRNN: _simple, keras.layers.LSTM: _lstm, keras.layers.GRU: _gru}


def rewrites(ops: GraphBackend, layers: Sequence[Layer], on_cpu: bool) -> list[Change]:
    """A new `inner_loop` for each layer that has no option which this one lacks."""
    # An accelerator launches a kernel for the counter and for each stacked result, in every turn.
    unroll = 1 if on_cpu else 4
    return [
        (layer, "inner_loop", functools.partial(_inner_loop, ops, unroll, layer))
        for layer in layers
        if type(layer) in _CELLS
        and not (layer.unroll or layer.cell.dropout or layer.cell.recurrent_dropout)
        and getattr(layer.cell, "reset_after", True)
    ]


def _inner_loop(
    ops: GraphBackend,
    unroll: int,
    layer: Layer,
    sequences: Array,
    initial_state: Nest,
    mask: Array,
    training: bool,
) -> tuple[Array, Array, list[Array]]:
    def time_first(array: Array) -> Array:
        array = k.moveaxis(array, 1, 0)
        return k.flip(array, 0) if layer.go_backwards else array

    def value(variable: Variable) -> Array:
        return k.cast(k.convert_to_tensor(variable), cell.compute_dtype)

    cell, mask = layer.cell, mask[0] if isinstance(mask, (list, tuple)) else mask
    kernel = value(cell.recurrent_kernel)
    x, bias = k.matmul(time_first(sequences), value(cell.kernel)), k.zeros_like(kernel[0])
    if cell.use_bias and isinstance(layer, keras.layers.GRU):
        x, bias = x + value(cell.bias)[0], value(cell.bias)[1]
    elif cell.use_bias:
        x = x + value(cell.bias)
    # Floats, since every argument gets a gradient.
    real = [] if mask is None else [k.cast(time_first(mask), cell.compute_dtype)[..., None]]
    step = functools.partial(_CELLS[type(layer)], cell)
    loop = ops.with_gradient(
        functools.partial(_forward, ops, unroll, step),
        functools.partial(_backward, ops, unroll, step),
    )
    outputs, *states = loop([x, kernel, bias, real, list(initial_state)])
    if real and layer.zero_output_for_mask:
        outputs = outputs * real[0]
    elif real and ops.name == "tensorflow":
        # Before its first real step, a sequence gives zeros there, and its first state in JAX.
        outputs = outputs * k.cast(k.cumsum(real[0], 0) > 0, cell.compute_dtype)
    return outputs[-1], k.moveaxis(outputs, 0, 1), states


def _masked(cell: Cell, x: Array, recurrent: Array, states: list[Array], real: Nest) -> list[Array]:
    new = cell(x, recurrent, states)
    return [k.where(real[0] > 0, *pair) for pair in zip(new, states, strict=True)] if real else new


def _forward(
    ops: GraphBackend, unroll: int, cell: Cell, arguments: Nest
) -> tuple[list[Array], Nest]:
    x, kernel, bias, real, first = arguments

    def step(last: tuple[list[Array], Array], now: tuple[Array, Nest]) -> Nest:
        recurrent = k.matmul(last[0][0], kernel) + bias
        return _masked(cell, now[0], recurrent, last[0], now[1]), recurrent

    states, recurrent = ops.accumulate(step, (first, k.zeros_like(x[0])), (x, real), unroll=unroll)
    return [states[0], *(state[-1] for state in states)], (arguments, states, recurrent)


def _backward(
    ops: GraphBackend, unroll: int, cell: Cell, saved: Nest, gradients: list[Array]
) -> Nest:
    (x, kernel, _, real, first), states, recurrent = saved
    before = [k.concatenate([a[None], b[:-1]]) for a, b in zip(first, states, strict=True)]
    transposed = k.transpose(kernel)

    def step(later: tuple[list[Array], Array, Array], now: Nest) -> Nest:
        *inputs, is_real, of_output = now
        weights = [later[0][0] + of_output, *later[0][1:]]

        def weighted(values: list[Array]) -> tuple[Array, tuple[()]]:
            new = _masked(cell, values[0], values[1], values[2:], is_real)
            return sum(k.sum(a * b) for a, b in zip(new, weights, strict=True)), ()

        (of_x, of_recurrent, of_first, *of_rest), _ = ops.gradient(weighted, inputs)
        return [of_first + k.matmul(of_recurrent, transposed), *of_rest], of_x, of_recurrent

    last = list(gradients[1:]), k.zeros_like(x[0]), k.zeros_like(x[0])
    steps = (x, recurrent, *before, real, gradients[0])
    of_states, of_x, of_recurrent = ops.accumulate(step, last, steps, reverse=True, unroll=unroll)
    rows = k.reshape(of_recurrent, (-1, kernel.shape[1]))
    of_kernel = k.matmul(k.transpose(k.reshape(before[0], (-1, kernel.shape[0]))), rows)
    return [of_x, of_kernel, k.sum(rows, 0), [*map(k.zeros_like, real)], [s[0] for s in of_states]]
