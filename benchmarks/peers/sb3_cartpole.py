"""Train Stable-Baselines3's PPO on CartPole until its greedy policy reaches a goal.

The settings are those that RL Baselines3 Zoo tuned for CartPole-v1. The policy is scored after
every update, with the clock stopped. Prints one JSON line.
"""

import argparse
import json
import math
import time

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env


class StopAtGoal(BaseCallback):
    """Notes when the first good enough policy was ready."""

    def __init__(self, goal: float, n_episodes: int) -> None:
        super().__init__()
        self.ready_at = math.inf
        self._goal, self._n_episodes, self._paused = goal, n_episodes, 0.0

    def _on_rollout_start(self) -> None:
        start = time.time()
        if self._mean_return() >= self._goal:
            self.ready_at = start - self._paused
        self._paused += time.time() - start

    def _on_step(self) -> bool:
        return self.ready_at == math.inf

    def _mean_return(self) -> float:
        envs = gymnasium.make_vec("CartPole-v1", self._n_episodes)
        observations, _ = envs.reset(seed=10**6)
        returns, alive = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
        while alive.any():
            actions, _ = self.model.predict(observations, deterministic=True)
            observations, rewards, terminated, truncated, _ = envs.step(actions)
            returns += rewards * alive
            alive &= ~(terminated | truncated)
        return returns.mean()


def main() -> None:
    """Run one seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--goal", type=float, required=True)
    parser.add_argument("--episodes", type=int, required=True)
    arguments = parser.parse_args()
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
    model.learn(100_000, callback=(stop := StopAtGoal(arguments.goal, arguments.episodes)))
    print(json.dumps({"ready_at": stop.ready_at, "env_steps": model.num_timesteps}))


if __name__ == "__main__":
    main()
