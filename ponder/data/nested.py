"""Nests: tuples, lists and dicts, to any depth, with arrays at the leaves."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

__all__ = ["batch_size", "concatenate", "leaves", "map_leaves", "stack", "take"]

Nest = Any


def leaves(nest: Nest) -> list[Any]:
    """List the leaves; a dict's come in the order of its sorted keys."""
    return optree.tree_leaves(nest)


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Call `function` on each leaf of `nest` and the matching parts of `others`."""
    return optree.tree_map(function, nest, *others)


def stack(nests: Sequence[Nest]) -> Nest:
    """Stack like nests along a new axis 0."""
    return map_leaves(lambda *rows: np.array(rows), *nests)


def concatenate(nests: Sequence[Nest]) -> Nest:
    """Join like batches along axis 0."""
    if isinstance(nests[0], np.ndarray):
        return np.concatenate(nests)
    return map_leaves(lambda *batches: np.concatenate(batches), *nests)


def take(nest: Nest, rows: Any) -> Nest:
    """Index every leaf along axis 0."""
    if isinstance(nest, np.ndarray):
        return nest[rows]
    return map_leaves(lambda leaf: leaf[rows], nest)


def put(nest: Nest, rows: Any, batch: Nest) -> None:
    """Overwrite some rows of every leaf with those of a like batch."""
    for leaf, new in zip(leaves(nest), leaves_like(nest, batch), strict=True):
        leaf[rows] = new


def batch_size(nest: Nest) -> int:
    """Return the length of the first leaf."""
    return len(nest if isinstance(nest, np.ndarray) else leaves(nest)[0])


def leaves_like(template: Nest, nest: Nest) -> list[Any]:
    """List the parts of `nest` that stand where `template` has leaves."""
    return optree.tree_structure(template).flatten_up_to(nest)


def rebuild(template: Nest, new_leaves: Sequence[Any]) -> Nest:
    """Arrange `new_leaves` as the leaves of `template` are arranged."""
    return optree.tree_structure(template).unflatten(new_leaves)
