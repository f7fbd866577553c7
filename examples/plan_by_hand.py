"""Drive a planning agent one move at a time, and look at its search tree."""

from ponder import testing
from ponder.agents import StochasticMCTSAgent
from ponder.envs import CartPole

env, agent = CartPole(), StochasticMCTSAgent(n_passes=200, seed=0)
observation, _ = env.reset(seed=0)
testing.run_without_suspensions(agent.reset(env, observation))

for move in range(5):
    action, info = testing.run_without_suspensions(agent.act(observation))
    line = [edge.action for edge in agent.last_tree.principal_line()]
    print(f"move {move}: action {action}, value {info['value']:.1f}, expected line {line}")
    observation, *_ = env.step(action)
