"""Federated averaging as a TFF process whose state is a `ServerState`."""

from __future__ import annotations

import collections
from collections.abc import Callable

import attrs
import tensorflow as tf
import tensorflow_federated as tff

from fedstate.backends import Array, Nest, offsets
from fedstate.models.keras.patching import following_weights
from fedstate.optimizers import Optimizer
from fedstate.server.channels import ChannelState, ServerInputs
from fedstate.server.layout import TRAINABLE, Layout
from fedstate.server.server import Server
from fedstate.settings import instance
from fedstate.state import nests
from fedstate.state.containers import (
    ModelWeights,
    ServerState,
    assign,
    normalizers_of,
    variables_of,
)
from fedstate.tff import optimizers
from fedstate.tff.folding import FederatedFold, Sent, either
from fedstate.tff.graphs import OPS, TffObject, as_tensors
from fedstate.tff.states import template_of

_SERVER = Server()


def build_process(
    model_fn: Callable[[], TffObject],
    client_optimizer: TffObject,
    server: Server = _SERVER,
    broadcast_process: TffObject = None,
) -> TffObject:
    """A `tff.templates.IterativeProcess` whose `next(state, datasets)` gives state and metrics.

    Rounds are those of `server`, so BatchNorm statistics are aggregated too. The metrics are
    `broadcast`, `aggregation` and `train`.

    Args:
        model_fn: Builds a new `tff.learning.models.VariableModel`.
        client_optimizer: One of `fs.optimizers`, or a `tff.learning.optimizers.Optimizer`.
        server: The aggregator and the server's optimizer.
        broadcast_process: A `tff.templates.MeasuredProcess` that takes `ModelWeights` from the
            server to the clients. A client's delta is from what it received.
    """
    instance("server", server, Server, "fs.Server()")
    kinds: TffObject = (Optimizer, tff.learning.optimizers.Optimizer)
    instance("client_optimizer", client_optimizer, kinds, "fs.optimizers.sgd(0.1)")
    computation = tff.tensorflow.computation
    first_weights = computation(lambda: ModelWeights.from_model(model_fn()))
    weights_type = first_weights.type_signature.result
    layout = Layout.of_model(template_of(weights_type))
    folding = FederatedFold(layout, server.aggregator, server.optimizer)
    broadcast = broadcast_process or tff.learning.templates.build_broadcast_process(weights_type)
    with tf.Graph().as_default():
        model = model_fn()
        finalize_metrics = tff.learning.metrics.sum_then_finalize(model.metric_finalizers())
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(model.input_spec))

    def first_state(weights: ModelWeights, broadcast_state: Nest) -> ServerState:
        slots = as_tensors(server.optimizer.initialize(OPS, layout.trainable_specs))
        return ServerState(weights, slots, folding.first_state(), broadcast_state, tf.constant(0))

    @tff.federated_computation
    def initialize() -> Nest:
        parts = tff.federated_eval(first_weights, tff.SERVER), broadcast.initialize()
        return tff.federated_map(computation(first_state), parts)

    def train(weights: Nest, round_num: Array, dataset: TffObject) -> Nest:
        return _train(model_fn(), client_optimizer, folding, weights, round_num, dataset)

    def advance(state: ServerState, aggregated: Nest, broadcast_state: Nest) -> Nest:
        old, structure = nests.flatten(state.model)
        rate = optimizers.rate_at(server.optimizer, state.round_num)
        channels = {name: ChannelState(part) for name, part in layout.split(old).items()}
        channels[TRAINABLE] = channels[TRAINABLE]._replace(optimizer_state=state.optimizer_state)
        inputs = ServerInputs(channels, rate=rate)
        done = folding.finish(state.delta_aggregate_state, aggregated, inputs)
        slots = as_tensors(done.outcome.channels[TRAINABLE].optimizer_state)
        new = folding.new_leaves(done.outcome, old), slots
        leaves, slots = either(done.outcome.counts, new, (old, state.optimizer_state))
        model, round_num = structure.unflatten(leaves), state.round_num + 1
        new_state = ServerState(model, slots, done.aggregator_state, broadcast_state, round_num)
        return new_state, done.measurements

    @tff.federated_computation(
        initialize.type_signature.result, tff.FederatedType(data_type, tff.CLIENTS)
    )
    def next_round(state: Nest, datasets: TffObject) -> Nest:
        shared = broadcast.next(state.model_broadcast_state, state.model)
        at_clients = shared.result, tff.federated_broadcast(state.round_num), datasets
        sent, totals = tff.federated_map(computation(train), at_clients)
        aggregated = folding.aggregate(state.delta_aggregate_state, sent)
        state, measured = tff.federated_map(computation(advance), (state, aggregated, shared.state))
        metrics = collections.OrderedDict(
            broadcast=shared.measurements, aggregation=measured, train=finalize_metrics(totals)
        )
        return state, tff.federated_zip(metrics)

    return tff.templates.IterativeProcess(initialize, next_round)


def _train(
    model: TffObject,
    optimizer: TffObject,
    folding: FederatedFold,
    weights: Nest,
    round_num: Array,
    dataset: TffObject,
) -> tuple[Sent, Nest]:
    """A client's deltas, and the totals of its metrics: zero if it is going to be dropped."""
    variables, hparams = variables_of(model), {}
    if isinstance(optimizer, Optimizer):
        hparams["learning_rate"] = optimizers.rate_at(optimizer, round_num)
        optimizer = optimizers.optimizer(attrs.evolve(optimizer, learning_rate=0.0))
    received = nests.leaves_of(weights)

    def step(carry: tuple[Nest, Nest], batch: Nest) -> tuple[Nest, Nest]:
        with tf.GradientTape() as tape, following_weights(normalizers_of(model)):
            output = model.forward_pass(batch, training=True)
        gradients = tape.gradient(output.loss, variables.trainable)
        state, new = optimizer.next(carry[0], variables.trainable, gradients)
        assign(model, variables.trainable, new)
        rows = output.num_examples
        rows = tf.shape(tf.nest.flatten(output.predictions)[0])[0] if rows is None else rows
        return state, carry[1] + tf.cast(rows, tf.int64)

    @tf.function
    def run() -> tuple[list[Nest], Nest, Nest]:
        assign(model, nests.leaves_of(variables), received)
        specs = [tf.TensorSpec(v.shape, v.dtype) for v in variables.trainable]
        state = optimizer.initialize(specs)
        state = optimizer.set_hparams(state, hparams) if hparams else state
        _, rows = dataset.reduce((state, tf.constant(0, tf.int64)), step)
        trained = [variable.read_value() for variable in nests.leaves_of(variables)]
        return trained, rows, model.report_local_unfinalized_metrics()

    trained, rows, totals = run()
    channels = folding.layout.split(list(zip(trained, received, strict=True))).items()
    deltas = {name: [offsets.subtract(OPS, *pair) for pair in pairs] for name, pairs in channels}
    zeros = tf.nest.map_structure(tf.zeros_like, totals)
    totals = either(OPS.all_finite(nests.leaves_of(deltas)), totals, zeros)
    return folding.sent(deltas, rows), totals
