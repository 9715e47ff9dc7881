"""Two passes that spare a graph's calls work: merging repeated ops, and folding constants.

The graph may write to its tensors, so both keep track of which nodes share memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from uqkernels._core import torch_internals
from uqkernels._core.sizes import same_shape
from uqkernels._core.trees import find

aten = torch.ops.aten
# Views that are the tensor itself if they have its shape.
_RESHAPES = aten.view.default, aten.expand.default, aten.slice.Tensor, aten.alias.default, aten.detach.default


def merge_repeats(graph: Graph) -> None:
    """Leaves one of each set of equal ops, such as the draws that several statistics average over.

    It also drops the views that change nothing, `detach` among them, so the graph is not for gradients.
    """
    untouchable = written_storages(graph) | storages(graph.output_node().all_input_nodes)
    first: dict[Any, Node] = {}
    for node in graph.nodes:
        if node.op != "call_function" or _is_random(node):
            continue
        if not untouchable.isdisjoint(storages([node, *node.all_input_nodes])):
            continue
        # The text of a node is its name, which no other has.
        equal = first.setdefault((node.target, str(node.args), str(node.kwargs)), node)
        node.replace_all_uses_with(node.all_input_nodes[0] if _changes_nothing(node) else equal)


def fold(module: GraphModule, weights: list[Tensor] | None) -> list[Tensor]:
    """Runs what no call can change, and makes its results the graph's first inputs. Returns their values.

    Those are packed and squared weights, a posterior's factors, and the normal draws, which each call would
    otherwise copy from the host.

    Args:
        weights: the values of the present first inputs, if they never change.
    """
    graph = module.graph
    graph.eliminate_dead_code()
    inputs = graph.find_nodes(op="placeholder")
    known = dict(zip(inputs, weights or [], strict=False))
    held = {node: getattr(module, node.target) for node in graph.find_nodes(op="get_attr")}
    # Apart from a literal, a tensor that the graph holds is the user's, who may write to it.
    known |= {node: x for node, x in held.items() if weights is not None or _is_literal(node)}

    constant = _constant_nodes(graph, set(known))
    results = _results(graph, constant)
    values = dict(zip(results, _evaluate(graph, constant, known, results), strict=True))
    values |= {node: x for node, x in held.items() if node not in constant}

    for number, node in enumerate(values):
        with graph.inserting_before(inputs[0]):
            node.replace_all_uses_with(graph.placeholder(f"constant_{number}"))
    for node in reversed(graph.nodes):
        if (node in constant or node in held) and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    module.recompile()
    return list(values.values())


def shared_with(earlier: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
    """`constants`, with each that equals an earlier one replaced by it, so that graphs share that memory."""

    def is_same(a: Tensor, b: Tensor) -> bool:
        return (a.dtype, a.device, a.stride()) == (b.dtype, b.device, b.stride()) and torch.equal(a, b)

    return [next((y for y in earlier if is_same(x, y)), x) for x in constants]


def _changes_nothing(node: Node) -> bool:
    if node.target not in _RESHAPES:
        return False
    return same_shape(node.meta["val"].shape, node.all_input_nodes[0].meta["val"].shape)


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_literal(node: Node) -> bool:
    return all(user.target is aten.lift_fresh_copy.default for user in node.users)


def written_storages(graph: Graph) -> set[int | None]:
    return storages(find(Node, [torch_internals.written_arguments(node) for node in graph.nodes]))


def storages(nodes: list[Node]) -> set[int | None]:
    """A number for each block of memory that these nodes' results lie in."""
    return {torch_internals.storage_id(x) for node in nodes for x in find(Tensor, [node.meta.get("val")])}


def _constant_nodes(graph: Graph, known: set[Node]) -> set[Node]:
    """Those that depend only on `known` ones, and whose memory can last from call to call.

    Memory cannot if the caller gets it, or if a call writes to it. Each such finding may change the answer
    for earlier nodes, so the search repeats until it finds no more.
    """
    varying = storages(graph.output_node().all_input_nodes)
    while True:
        count = len(varying)
        constant: set[Node] = set()
        in_use = storages(list(known))
        for node in graph.nodes:
            is_derived = node.op == "call_function" and constant.issuperset(node.all_input_nodes)
            written = storages(find(Node, torch_internals.written_arguments(node)))
            if (
                (node in known or is_derived)
                and not _is_random(node)
                and varying.isdisjoint(storages([node]))
            ):
                constant.add(node)
                varying |= written & in_use
            else:
                varying |= written
                in_use |= storages(node.all_input_nodes)
        if len(varying) == count:
            return constant


def _results(graph: Graph, constant: set[Node]) -> list[Node]:
    """The constants that the rest reads. A view stays in the graph, or export would store its base twice."""
    read = {x for node in graph.nodes if node not in constant for x in node.all_input_nodes}
    results = []
    for node in reversed(graph.nodes):
        if node not in read or node not in constant or node.op == "placeholder":
            continue
        if getattr(node.target, "is_view", False):
            read.update(node.all_input_nodes)
        else:
            results.append(node)
    return results


def _evaluate(
    graph: Graph, constant: set[Node], known: dict[Node, Tensor], results: list[Node]
) -> list[Tensor]:
    """Runs the constant nodes as a graph of their own, which frees each value after its last use."""
    own = Graph()
    copies = {node: own.placeholder(node.name) for node in known}
    for node in graph.nodes:
        if node in constant and node not in known:
            copies[node] = own.node_copy(node, copies.__getitem__)
    own.output([copies[node] for node in results])
    with torch.no_grad():
        return GraphModule({}, own).forward(*known.values())
