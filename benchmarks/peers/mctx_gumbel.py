"""Runs mctx's Gumbel search on the tabular problems read as JSON, with their given noise."""

import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import mctx

jax.config.update("jax_enable_x64", True)


def search(problem):
    tables = {name: jnp.array(value) for name, value in problem.items()}
    rows = jnp.arange(len(tables["noise"]))

    def step(params, key, actions, states):
        reached = tables["successors"][rows, states, actions]
        output = mctx.RecurrentFnOutput(
            reward=tables["rewards"][rows, states, actions],
            discount=jnp.full(len(rows), problem["discount"]),
            prior_logits=tables["logits"][rows, reached],
            value=tables["values"][rows, reached],
        )
        return output, reached

    root = mctx.RootFnOutput(
        prior_logits=tables["logits"][:, 0], value=tables["values"][:, 0], embedding=0 * rows
    )
    with mock.patch("jax.random.gumbel", return_value=tables["noise"]):
        result = mctx.gumbel_muzero_policy((), jax.random.key(0), root, step, problem["n_passes"])
    return {
        "actions": result.action.tolist(),
        "policies": result.action_weights.tolist(),
        "visits": result.search_tree.summary().visit_counts.tolist(),
    }


if __name__ == "__main__":
    json.dump(search(json.load(sys.stdin)), sys.stdout)
