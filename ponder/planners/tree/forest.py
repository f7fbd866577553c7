"""The arrays that search trees live in, and the small operations on one tree.

A node owns a range of edges, one for each legal action. An edge owns a linked list
of outcomes, one for each state that the action was seen to lead to. In graph mode,
several outcomes may share a child.

A search that steps every action of a node would hold actions² edges for each such expansion. So
among many actions it has `lazy_edges`: a node gets its edges only once a pass is to go through it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ponder._jit import accessor, inlined
from ponder.models.base import OPEN, TERMINATED
from ponder.streams import scramble

NONE = -1
Record = Any
Records = NDArray[Any]


def record(**fields: Any) -> np.dtype[Any]:
    """Describe a structure that kernels read by field name."""
    return np.dtype(list(fields.items()), align=True)


NODE = record(
    key="i8",
    value="f8",
    rating="f8",  # The value that it was given as a new leaf.
    gathered="f8",  # For best-first search: the sum of the rewards on the way to it.
    visits="i4",  # Its rating counts as the first.
    first_edge="i4",  # NONE until its edges are listed.
    n_edges="i4",
    mark="i4",  # Equal to a walk's `mark` while it is on that walk's path.
    salt="u4",  # Fixes which continuous actions its edges stand for.
    status="i1",
    player="i1",  # Who is to move. Its value and its edges' qualities are theirs.
    proven="?",  # Its value is exact.
)
EDGE = record(
    quality="f8",
    prior="f4",
    visits="i4",
    first_outcome="i4",
    n_outcomes="i4",
    n_samples="i4",  # How often the model has been stepped here.
    cost="f4",  # For best-first search: that of the cheapest untried edge from here on.
    action="u2",
    pending="i2",  # How many passes through it are waiting for their leaves.
    by_chance="?",
    has_quality="?",
    proven="?",  # Its quality is exact; or it is on a best-first search's best line.
)
OUTCOME = record(reward="f8", child="i4", count="i4", next="i4")
STEP = record(node="i4", edge="i4")
HEAD = record(
    root="i8",
    n_nodes="i8",
    n_edges="i8",
    n_outcomes="i8",
    horizon="i8",
    played="i8",  # The root edge that was chosen last.
    low="f8",  # The range of the qualities seen.
    high="f8",
    best_return="f8",  # That of a best-first search's best line.
    time="i8",  # The root's, in moves since the graph was begun.
    total_depth="i8",
    passes_left="i8",  # Those not yet begun.
    last_mark="i8",
)
# A pass, which pauses whenever it needs the model. A tree has one in each of its lanes.
WALK = record(
    leaves_left="i8",
    depth="i8",
    mark="i8",
    last_edge="i8",  # What the model was last stepped on, and what came of it.
    last_child="i8",
    n_nodes_before="i8",
    last_was_new="?",
    wants_edges="?",  # With `lazy_edges`: the step that it waits for is to list the child's.
    looped="?",
    dead_end="?",
    is_under_way="?",
)


class Settings(NamedTuple):
    """The numbers that the compiled phases read."""

    discount: float
    n_leaves_to_expand: int
    graph_mode: bool
    reuse_subtree: bool
    # The most that one move can add.
    nodes_per_move: int = 0
    edges_per_move: int = 0
    lazy_edges: bool = False
    # Deterministic search.
    avoid_loops: bool = False
    dead_end_value: float = 0.0
    epsilon: float = 0.0
    # Stochastic search.
    exploration_weight: float = 0.0
    root_noise_weight: float = 0.0
    root_noise_concentration: float = 1.0
    temperature: float = 0.0
    optimistic: bool = True
    max_return: float = math.inf
    shares_by_depth: bool = False  # Whether a graph joins equal states only at equal depths.
    # For continuous actions: a node with n visits has opened scale × n^exponent edges.
    widening_scale: float = 0.0
    widening_exponent: float = 0.0
    # Gumbel search.
    n_passes: int = 0
    max_considered_actions: int = 0
    noise_scale: float = 0.0
    visit_offset: float = 0.0
    quality_scale: float = 0.0
    # Best-first search.
    uniform_share: float = 0.0
    value_weight: float = 0.0
    goal_reward: float = 0.0


SETTINGS = record(**Settings.__annotations__)


class Forest(NamedTuple):
    """Every array has one row for each tree."""

    heads: Records  # [n_trees]
    nodes: Records  # [n_trees, max_nodes]
    edges: Records  # [n_trees, max_edges]
    outcomes: Records  # [n_trees, max_outcomes]
    walks: Records  # [n_trees, n_lanes]
    paths: Records  # [n_trees, n_lanes, max_nodes + 1]
    tables: NDArray[np.int32]  # [n_trees, a power of two] Node + 1, by key; 0 is free.
    root_priors: NDArray[np.float32]  # [n_trees, n_actions] By edge; `prepare` fills it.
    weights: NDArray[np.float64]  # [n_trees, n_actions] Room for `select` to work in.
    streams: NDArray[np.uint64]  # [n_trees]


class Tree(NamedTuple):
    """One row of a `Forest`, with one of its lanes."""

    head: Record
    nodes: Records
    edges: Records
    outcomes: Records
    walk: Record
    path: Records
    table: NDArray[np.int32]
    root_priors: NDArray[np.float32]
    weights: NDArray[np.float64]
    stream: NDArray[np.uint64]


def tree_layout(
    max_nodes: int, n_actions: int, settings: Settings, n_lanes: int = 1
) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """List the shape and dtype of one tree's part of each array, `streams` apart."""
    n_edges = max_nodes + 2 * n_actions if settings.lazy_edges else max_nodes * n_actions
    graph_mode = settings.graph_mode
    return [
        ((), HEAD),
        ((max_nodes,), NODE),
        ((n_edges,), EDGE),
        ((n_edges if graph_mode else max_nodes,), OUTCOME),
        ((n_lanes,), WALK),
        ((n_lanes, max_nodes + 1), STEP),
        ((2 << max_nodes.bit_length() if graph_mode else 1,), np.dtype(np.int32)),
        ((n_actions,), np.dtype(np.float32)),
        ((n_actions,), np.dtype(np.float64)),
    ]


def new_forest(
    streams: NDArray[np.uint64],
    max_nodes: int,
    n_actions: int,
    settings: Settings,
    n_lanes: int = 1,
) -> Forest:
    """Allocate one empty tree for each stream."""
    arrays = [
        np.zeros((len(streams), *shape), dtype)
        for shape, dtype in tree_layout(max_nodes, n_actions, settings, n_lanes)
    ]
    return Forest._make([*arrays, streams])


@accessor
def tree_at(forest: Forest, index: int, lane: int) -> Tree:
    """View one tree."""
    return Tree(
        forest.heads[index],
        forest.nodes[index],
        forest.edges[index],
        forest.outcomes[index],
        forest.walks[index, lane],
        forest.paths[index, lane],
        forest.tables[index],
        forest.root_priors[index],
        forest.weights[index],
        forest.streams[index : index + 1],
    )


@inlined
def unsigned(index: int) -> Any:
    """Tell the compiler that an index is not negative, which saves a third of a descent."""
    return np.int64(np.uint32(index))


@inlined
def edge_range(node: Record) -> range:
    """The indices of a node's edges."""
    first = unsigned(node.first_edge)
    return range(first, first + unsigned(node.n_edges))


@inlined
def open_edges(node: Record, settings: Settings) -> range:
    """The edges that a pass may take: all, or those that progressive widening has opened."""
    count = node.n_edges
    if settings.widening_scale:
        allowed = settings.widening_scale * node.visits**settings.widening_exponent
        count = min(count, int(math.ceil(allowed)))  # noqa: RUF046 (a float on CUDA)
    first = unsigned(node.first_edge)
    return range(first, first + unsigned(count))


@inlined
def add_node(tree: Tree, key: int, status: int) -> int:
    """Add an unrated node, with no edges yet."""
    head = tree.head
    node = tree.nodes[head.n_nodes]
    node.key, node.status, node.proven = key, status, status == TERMINATED
    node.value = node.rating = 0.0
    node.visits, node.mark = 1, 0
    node.first_edge, node.n_edges = NONE, 0
    node.salt = scramble(tree.stream[0] ^ np.uint64(head.n_nodes))
    head.n_nodes += 1
    return head.n_nodes - 1


@inlined
def list_edges(tree: Tree, node: Record, mask: NDArray[np.bool_]) -> None:
    """Give a node an edge for each legal action, unless it has been given them."""
    if node.first_edge != NONE:
        return
    head = tree.head
    node.first_edge = head.n_edges
    for action in range(0 if node.status == TERMINATED else len(mask)):
        if mask[action]:
            edge = tree.edges[head.n_edges]
            edge.action, edge.quality, edge.prior = action, 0.0, 0.0
            edge.visits = edge.pending = edge.n_outcomes = edge.n_samples = 0
            edge.first_outcome = NONE
            edge.by_chance = edge.has_quality = edge.proven = False
            head.n_edges += 1
    node.n_edges = head.n_edges - node.first_edge


@inlined
def add_outcome(tree: Tree, edge: Record, child: int) -> int:
    """Give an edge an outcome that has not yet been counted."""
    outcome = tree.outcomes[tree.head.n_outcomes]
    outcome.child, outcome.reward, outcome.count = child, 0.0, 0
    outcome.next = edge.first_outcome
    edge.first_outcome = tree.head.n_outcomes
    edge.n_outcomes += 1
    tree.head.n_outcomes += 1
    return edge.first_outcome


@inlined
def find_outcome(tree: Tree, edge: Record, key: int, status: int) -> int:
    """Return the edge's outcome that leads to this state, or NONE."""
    index = edge.first_outcome
    while index != NONE:
        child = tree.nodes[tree.outcomes[index].child]
        if child.key == key and child.status == status:
            break
        index = tree.outcomes[index].next
    return index


@inlined
def table_slot(tree: Tree, key: int, status: int) -> int:
    """Return where the table holds this state, or the free slot where it belongs."""
    slot = key & (len(tree.table) - 1)
    while tree.table[slot]:
        if tree.table[slot] != NONE:
            node = tree.nodes[tree.table[slot] - 1]
            if node.key == key and node.status == status:
                break
        slot = (slot + 1) & (len(tree.table) - 1)
    return slot


@inlined
def retire(tree: Tree, node: Record) -> None:
    """Take a node out of the graph's table, so that its state gets a new one when next met."""
    tree.table[table_slot(tree, node.key, node.status)] = NONE


@inlined
def key_at(tree: Tree, settings: Settings, key: Any, depth: int) -> int:
    """The key that a state is stored under, when met at this depth."""
    if settings.shares_by_depth:
        return key ^ np.int64(scramble(np.uint64(tree.head.time + depth)))
    return key


@inlined
def node_for(tree: Tree, settings: Settings, key: int, status: int) -> int:
    """Add a node for this state, unless the tree is a graph that has one."""
    slot = table_slot(tree, key, status) if settings.graph_mode else 0
    if tree.table[slot]:
        return tree.table[slot] - 1
    index = add_node(tree, key, status)
    if settings.graph_mode:
        tree.table[slot] = index + 1
    return index


@inlined
def widen_range(tree: Tree, quality: float) -> None:
    """Let the tree's range of qualities cover one more."""
    tree.head.low = min(tree.head.low, quality)
    tree.head.high = max(tree.head.high, quality)


@inlined
def is_above(value: float, other: float) -> bool:
    """Tell whether a value is the greater by more than rounding, whatever the unit of reward."""
    return value - other > 1e-12 * max(abs(value), abs(other), 1e-200)


@inlined
def quality_scale(tree: Tree) -> float:
    """What maps the tree's range of qualities to a length of 1, or 0 while it has none."""
    low, high = tree.head.low, tree.head.high
    return 1.0 / (high - low) if is_above(high, low) else 0.0


@inlined
def begin_pass(tree: Tree, settings: Settings) -> None:
    """Start a new path at the root."""
    head, walk = tree.head, tree.walk
    walk.mark = head.last_mark = head.last_mark % 2_000_000_000 + 1
    walk.depth, walk.leaves_left = 0, settings.n_leaves_to_expand
    walk.last_edge = NONE
    walk.looped = walk.dead_end = walk.wants_edges = False
    tree.path[0].node = head.root
    tree.nodes[head.root].mark = walk.mark


@accessor
def path_end(tree: Tree) -> Record:
    """The node that the current pass has reached."""
    return tree.nodes[unsigned(tree.path[unsigned(tree.walk.depth)].node)]


@inlined
def descend(tree: Tree, edge: int, child: int) -> None:
    """Extend the path."""
    walk = tree.walk
    depth, mark, child = unsigned(walk.depth), walk.mark, unsigned(child)
    walk.looped = tree.nodes[child].mark == mark
    tree.nodes[child].mark = mark
    tree.path[depth].edge = edge
    walk.depth, tree.path[depth + 1].node = depth + 1, child


@inlined
def can_descend(tree: Tree, node: Record) -> bool:
    """False where the path ends at the episode's end or time limit, a proof, or a loop."""
    walk = tree.walk
    has_time = walk.depth < tree.head.horizon
    return node.status == OPEN and not node.proven and has_time and not walk.looped
