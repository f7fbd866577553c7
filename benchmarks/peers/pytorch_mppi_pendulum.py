"""Prints pytorch-mppi's model steps a second on Pendulum, for each "samples horizon" read."""

import math
import sys
import time

import torch
from pytorch_mppi import MPPI


def dynamics(state, torque):
    angle, spin = state[:, 0], state[:, 1]
    spin = (spin + (15 * torch.sin(angle) + 3 * torque[:, 0]) * 0.05).clamp(-8, 8)
    return torch.stack([angle + spin * 0.05, spin], dim=1)


def cost(state, torque):
    tilt = (state[:, 0] + math.pi) % (2 * math.pi) - math.pi
    return tilt**2 + 0.1 * state[:, 1] ** 2 + 0.001 * torque[:, 0] ** 2


@torch.inference_mode()
def steps_per_second(n_samples, horizon, n_moves=200):
    bound = torch.tensor([2.0])
    controller = MPPI(
        dynamics, cost, 2, torch.eye(1), n_samples, horizon, u_min=-bound, u_max=bound
    )
    state, start = torch.tensor([[math.pi, 1.0]]), time.perf_counter()
    for _ in range(n_moves):
        state = dynamics(state, controller.command(state[0])[None])
    return n_moves * n_samples * horizon / (time.perf_counter() - start)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        print(steps_per_second(*map(int, line.split())), flush=True)
