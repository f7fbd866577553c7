"""Two swarms on Ray look for MountainCar's flag, and trade walkers as they go."""

from ponder.envs import MountainCar
from ponder.planners.swarm import DistributedExport, Swarm


def make_swarm():
    goal = {"terminal_is_death": False, "must_finish": True}
    return Swarm(MountainCar, n_walkers=2000, max_epochs=40, action_repeat=5, seed=0, **goal)


with DistributedExport(make_swarm, n_swarms=2) as swarms:
    best = swarms.run(progress=True)

env = MountainCar()
env.reset(seed=best.env_seed)
*_, (*_, info) = map(env.step, best.actions)
print(f"Replayed {len(best.actions)} actions. Reached the flag: {info['solved']}")
