"""Takes work out of a traced step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from fedstate.backends.base import Array

aten = torch.ops.aten


def fold_constants(program: GraphModule) -> None:
    """Computes once what depends on no argument, such as a copy of numbers to the device."""
    graph = program.graph
    users = (x for x in graph.nodes if _writes(x) or x.op == "output")
    changing = {_source(given) for user in users for given in user.all_input_nodes}
    known = {x: getattr(program, x.target) for x in graph.find_nodes(op="get_attr", sort=False)}
    for node in list(graph.nodes):
        is_pure = node.op == "call_function" and not node.is_impure() and node not in changing
        if is_pure and all(given in known for given in node.all_input_nodes):
            known[node] = node.target(
                *map_arg(node.args, known.get), **map_arg(node.kwargs, known.get)
            )
    for node, value in known.items():
        if node.op != "get_attr" and torch.is_tensor(value):
            program.register_buffer(name := f"folded_{node.name}", value)
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(name), propagate_meta=True)
    graph.eliminate_dead_code()


def fuse_updates(graph: Graph, old: Sequence[Node], new: Sequence[Node]) -> list[Node]:
    """Adds each matrix's gradient onto it as that is computed, instead of storing it first.

    Gives the graph's results, which were `new`. It may then overwrite its arguments `old`.
    """
    output = graph.output_node()
    output.args = ([],)
    results, order = list(new), {node: place for place, node in enumerate(graph.nodes)}
    last_write = max((order[x] for x in graph.nodes if _writes(x)), default=0)
    for place, (weight, result) in enumerate(zip(old, new, strict=True)):
        # The form is `weight + product * rate`, perhaps only where a client is still running.
        running, total = None, result
        if result.target is aten.where.self and result.args[2] is weight:
            running, total = result.args[:2]
        if total.target is not aten.add.Tensor or total.args[0] is not weight or total.kwargs:
            continue
        scaled = total.args[1]
        if getattr(scaled, "target", None) is not aten.mul.Tensor or len(scaled.users) > 1:
            continue
        gradient, rate = scaled.args
        product = _source(gradient)
        if product.target is not aten.bmm.default or not _is_number(rate):
            continue
        factors, is_transposed = product.args, _is_transposed(gradient, product)
        is_safe = (
            is_transposed is not None
            and order[product] > last_write
            and all(_source(factor) not in old for factor in factors)
            and len({_value(x).dtype for x in (weight, product, result)}) == 1
            and _value(gradient).shape == _value(weight).shape
            and (running is None or _value(running).shape[1:] == (1, 1))
            and not result.users
            and new.count(result) == 1
            and not any(_source(other) is weight for other in new)
        )
        if is_safe:
            # Last of all, when nothing reads the old weight any more.
            with graph.inserting_before(output):
                arguments = weight, *factors, is_transposed, rate, running
                results[place] = graph.call_function(_add_product, arguments)
            results[place].meta["val"] = _value(weight)
    output.args = (results,)
    graph.eliminate_dead_code()
    return results


def _add_product(
    weight: Array, left: Array, right: Array, is_transposed: bool, rate: Array, running: Array
) -> Array:
    if running is not None:
        left, right = (torch.where(running, factor, 0) for factor in (left, right))
    if left.numel() < right.numel():
        left = left * rate
    else:
        right = right * rate
    (weight.mT if is_transposed else weight).baddbmm_(left, right)
    return weight


def _value(node: Node) -> Array:
    return node.meta["val"]


def _is_number(node: object) -> bool:
    return isinstance(node, Node) and not _value(node).ndim


def _writes(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _source(node: Node) -> Node:
    """The node whose memory this one views."""
    while _is_view(node):
        node = node.args[0]
    return node


def _is_transposed(view: Node, product: Node) -> bool | None:
    """None if the view is neither the product as it is nor its transpose."""
    own, whole = _value(view), _value(product)
    forms = [(x.shape, x.stride(), x.storage_offset()) for x in (own, whole, whole.mT)]
    return None if forms[0] not in forms[1:] else forms[0] != forms[1]
