"""mctx's PUCT with the networks that researchers use. It answers each line of seconds with a rate.

resnet: pgx's Connect Four, and a residual tower whose batch normalisation is already folded in.
muzero: a latent MLP model with categorical value and reward.
The weights are random, and compilation is not timed.
"""

import argparse
import json
import os
import sys
import time

import jax
import jax.numpy as jnp
import mctx
import numpy as np
from mctx_cartpole import TUNED_XLA_FLAGS, mean_depth

LATENT, HIDDEN, BINS, N_ACTIONS = 32, 64, 21, 2
rng = np.random.default_rng(0)


def layer(*shape):
    weights = rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
    return jnp.asarray(weights, jnp.float32), jnp.zeros(shape[-1])


def mlp(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def resnet_job(batch, blocks, channels):
    import pgx

    env = pgx.make("connect_four")
    tower = [layer(3, 3, channels if i else 2, channels) for i in range(2 * blocks + 1)]
    params = tower, [layer(42 * channels, 8)]

    def convolve(weights, x):
        order = "NHWC", "HWIO", "NHWC"
        return (
            jax.lax.conv_general_dilated(x, weights[0], (1, 1), "SAME", dimension_numbers=order)
            + weights[1]
        )

    def evaluate(params, state):
        tower, head = params
        x = jax.nn.relu(convolve(tower[0], state.observation.astype(jnp.float32)))
        for first, second in zip(tower[1::2], tower[2::2], strict=True):
            x = jax.nn.relu(x + convolve(second, jax.nn.relu(convolve(first, x))))
        output = mlp(head, x.reshape(len(x), -1))
        return jnp.where(state.legal_action_mask, output[:, :7], -1e9), jnp.tanh(output[:, 7])

    def root(params, state):
        logits, value = evaluate(params, state)
        return mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)

    def step(params, key, action, state):
        mover, state = state.current_player, jax.vmap(env.step)(state, action)
        logits, value = evaluate(params, state)
        going = ~state.terminated
        reward = state.rewards[jnp.arange(len(action)), mover]
        return mctx.RecurrentFnOutput(
            reward=reward, discount=-1.0 * going, prior_logits=logits, value=value * going
        ), state

    return params, jax.vmap(env.init)(jax.random.split(jax.random.key(0), batch)), root, step


def muzero_job(batch):
    params = (
        [layer(4, HIDDEN), layer(HIDDEN, HIDDEN), layer(HIDDEN, LATENT)],
        [layer(LATENT + N_ACTIONS, HIDDEN), layer(HIDDEN, HIDDEN), layer(HIDDEN, LATENT + BINS)],
        [layer(LATENT, HIDDEN), layer(HIDDEN, HIDDEN), layer(HIDDEN, N_ACTIONS + BINS)],
    )

    def scalar(logits):
        x = jax.nn.softmax(logits) @ jnp.linspace(-4, 4, BINS)
        return jnp.sign(x) * ((jnp.abs(x) + 1) ** 2 - 1)

    def predict(params, latent):
        low = latent.min(1, keepdims=True)
        latent = (latent - low) / (latent.max(1, keepdims=True) - low + 1e-5)
        output = mlp(params[2], latent)
        return latent, output[:, :N_ACTIONS], scalar(output[:, N_ACTIONS:])

    def root(params, observation):
        latent, logits, value = predict(params, mlp(params[0], observation))
        return mctx.RootFnOutput(prior_logits=logits, value=value, embedding=latent)

    def step(params, key, action, latent):
        output = mlp(params[1], jnp.concatenate([latent, jax.nn.one_hot(action, N_ACTIONS)], 1))
        latent, logits, value = predict(params, output[:, :LATENT])
        reward = scalar(output[:, LATENT:])
        return mctx.RecurrentFnOutput(
            reward=reward, discount=jnp.full_like(value, 0.99), prior_logits=logits, value=value
        ), latent

    return params, jnp.asarray(rng.uniform(-0.05, 0.05, (batch, 4)), jnp.float32), root, step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["resnet", "muzero"])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--simulations", type=int, default=50)
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--channels", type=int, default=32)
    parser.add_argument("--xla", choices=["tuned", "default"], default="tuned")
    args = parser.parse_args()
    if args.xla == "tuned":  # XLA reads its flags when the first array is made.
        os.environ["XLA_FLAGS"] = f"{TUNED_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    job = (
        resnet_job(args.batch, args.blocks, args.channels)
        if args.job == "resnet"
        else muzero_job(args.batch)
    )
    params, states, root, step = job

    @jax.jit
    def search(params, key, states):
        return mctx.muzero_policy(
            params, key, root(params, states), step, args.simulations
        ).search_tree.parents

    key = jax.random.key(0)
    depth = mean_depth(np.asarray(search(params, key, states)))
    for line in sys.stdin:
        calls, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < float(line):
            search(params, key, states).block_until_ready()
            calls += 1
        rate = calls * args.batch * args.simulations / seconds
        print(json.dumps({"rate": rate, "depth": depth}), flush=True)


if __name__ == "__main__":
    main()
