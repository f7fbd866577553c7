"""A swarm searches Ms. Pac-Man for a high score, and its best game is replayed as a GIF."""

import sys

from PIL import Image

from ponder import envs
from ponder.planners.swarm import Swarm


def make_env(render_mode=None):
    # With sticky actions, a replay would not meet the luck that the walkers had.
    settings = {"obs_type": "ram", "repeat_action_probability": 0, "render_mode": render_mode}
    return envs.make("ALE/MsPacman-v5", **settings)


n_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 150
best = Swarm(make_env, 24, max_epochs=n_epochs, action_repeat=4, seed=0).run(progress=True)

env, score, frames = make_env("rgb_array"), 0, []
env.reset(seed=best.env_seed)
for action in best.actions:
    score += env.step(action)[1]
    frames.append(Image.fromarray(env.render()))
frames[0].save("pacman.gif", save_all=True, append_images=frames[1:], duration=66)
print(f"The swarm found {best.reward:.0f}, and pacman.gif shows a replay that scored {score:.0f}.")
