"""The soak's draws of reductions, sorting, and ops that follow indices."""

from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]
_COLLAPSES = ["sum", "prod", "max", "min", "logsumexp", "vector_norm", "var", "std", "any", "all"]


def _axis(random: Random, x: Node) -> int:
    return random.randrange(1, max(len(x.shape), 2))


def reduced(random: Random, x: Node, graph: Graph) -> list[Table]:
    axes = sorted({_axis(random, x) for _ in range(random.randint(1, 3))})
    collapse = {"op": random.choice(_COLLAPSES), "axis": axes, "keepdim": random.random() < 0.7}
    along = {"op": random.choice(["cumsum", "log_softmax", "rms_norm", "argmin"]), "axis": axes[0]}
    whole = {"op": random.choice(["sum", "prod", "max", "min", "cumsum"]), "axis": axes[0], "dtype": "int64"}
    integers = [{"op": "elementwise", "expr": "x * 9", "dtype": random.choice(["int8", "int64"])}, whole]
    return random.choice([[collapse], [collapse], [along], [*integers, {"op": "tanh"}]])


def indexed(random: Random, x: Node, graph: Graph) -> list[Table]:
    """Some of the indices are negative, some repeat, and some are out of range."""
    name, axis = f"indices{len(graph.nodes)}", _axis(random, x)
    indices = {"op": "elementwise", "name": name, "expr": "x * 4", "dtype": random.choice(["int32", "int64"])}
    reduce = random.choice(["replace", "replace", "add", "max", "min"])
    return random.choice(
        [
            [indices, {"op": "gather", "from": [x.name, name], "axis": axis}],
            [indices, {"op": "scatter", "from": [x.name, x.name, name], "axis": axis, "reduce": reduce}],
            [{"op": "argmax", "axis": axis}, {"op": "one_hot", "num_classes": 8, "axis": axis}],
            [{"op": "argmin", "axis": axis}, {"op": "embedding", "num_embeddings": 9, "embedding_dim": 8}],
            [{"op": "topk", "k": random.randint(1, 3), "axis": axis, "largest": random.random() < 0.5}],
            [{"op": "sort", "axis": axis, "descending": random.random() < 0.5}],
            [{"op": "max_pool_indices", "kernel_size": random.randint(2, 3), "padding": 1}, {"op": "tanh"}],
        ]
    )


MAKERS = [reduced, indexed]
