"""Train Stable-Baselines3's PPO on CartPole, and keep its policy after every few updates.

The settings are those that RL Baselines3 Zoo tuned for CartPole-v1. The policies are scored only
once training is over. Prints when the first that reaches the goal was ready, as one JSON line.
"""

import argparse
import copy
import json
import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

N_STEPS = 100_000
UPDATES_BETWEEN_COPIES = 4


class Copies(BaseCallback):
    """Copies the policy, and notes the time."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[tuple[float, int, dict]] = []
        self._n_updates = 0

    def _on_rollout_start(self) -> None:
        if self._n_updates % UPDATES_BETWEEN_COPIES == 0:
            weights = copy.deepcopy(self.model.policy.state_dict())
            self.kept.append((time.time(), self.num_timesteps, weights))
        self._n_updates += 1

    def _on_step(self) -> bool:
        return True


def reaches(model: PPO, envs: gymnasium.vector.VectorEnv, goal: float) -> bool:
    """Play one greedy episode in each env."""
    observations, _ = envs.reset(seed=10**6)
    returns, alive = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while alive.any():
        actions, _ = model.predict(observations, deterministic=True)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * alive
        alive &= ~(terminated | truncated)
    return returns.mean() >= goal


def main() -> None:
    """Run one seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--goal", type=float, default=475)
    parser.add_argument("--episodes", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Its networks are too small to gain from more.
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8, seed=arguments.seed),
        learning_rate=lambda left: 1e-3 * left,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        clip_range=lambda left: 0.2 * left,
        seed=arguments.seed,
        device="cpu",
    )
    model.learn(N_STEPS, callback=(copies := Copies()))
    envs = gymnasium.make_vec("CartPole-v1", arguments.episodes)
    for ready_at, env_steps, weights in copies.kept:
        model.policy.load_state_dict(weights)
        if reaches(model, envs, arguments.goal):
            print(json.dumps({"ready_at": ready_at, "env_steps": env_steps}))
            return
    print(json.dumps({"ready_at": float("inf"), "env_steps": N_STEPS}))


if __name__ == "__main__":
    main()
