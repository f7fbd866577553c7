"""Drawing legal actions from a policy's logits."""

import numpy as np
from numpy.typing import NDArray

from ponder.models.base import Floats, Ints


def action_probabilities(
    logits: Floats, masks: NDArray[np.bool_], temperature: float = 1.0
) -> Floats:
    """Return the softmax over legal actions, [n, n_actions].

    At temperature 0 the best actions share the mass. So do all the legal ones if the
    policy gives them none.
    """
    logits = np.where(masks, np.maximum(logits, -1e300), -np.inf)
    gaps = logits - logits.max(axis=1, keepdims=True)
    with np.errstate(over="ignore"):
        weights = np.exp(gaps / temperature) if temperature else gaps == 0
    return weights / weights.sum(axis=1, keepdims=True)


def sample_actions(probabilities: Floats, uniforms: Floats) -> Ints:
    """Draw one action for each row, given a number in [0, 1) for each."""
    totals = probabilities.cumsum(axis=1)
    return (totals > uniforms[:, None] * totals[:, -1:]).argmax(axis=1)
