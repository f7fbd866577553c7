"""Which route is chosen, and what is said of the others."""

from functools import partial

import gymnasium
import numpy as np
import pytest

from ponder import agents, envs, planners
from ponder.batch_steppers import LocalBatchStepper, ProcessBatchStepper
from ponder.models import ClonedModel, CompiledModel, LatentModel
from ponder.networks import DummyNetwork, KerasNetwork
from tests.helpers import FunctionNetwork, mcts, signature_of
from tests.planners.test_fused import Watcher, outcome, random_steps
from tests.routes import Table, as_dense

Rater = planners.PolicyValueNewLeafRater
NETWORK = as_dense(
    FunctionNetwork(lambda x: (np.sin(x)[:, None], np.zeros((len(x), 3)))),
    signature_of(mcts(Rater)(), Table(random_steps(0))),
)


def subclass(base, *overridden, **attributes):
    def passing_on(name):
        return lambda self, *args, **kwargs: getattr(base, name)(self, *args, **kwargs)

    methods = {name: passing_on(name) for name in overridden}
    return type(f"My{base.__name__}", (base,), {"note": "harmless"} | methods | attributes)


def stepper(
    env=Table,
    agent=agents.StochasticMCTSAgent,
    rater=Rater,
    network=KerasNetwork,
    fuse=True,
    **kwargs,
):
    def network_fn():
        made = network(NETWORK.network_signature)
        made.params = NETWORK.params
        return made

    agent_class = partial(agent, new_leaf_rater_class=rater, **kwargs)
    env_class = partial(env, random_steps(0), 6)
    return LocalBatchStepper(env_class, agent_class, network_fn, 2, seed=0, fuse=fuse)


def test_harmless_subclasses_lose_nothing():
    parts = {"env": Table, "agent": agents.StochasticMCTSAgent, "rater": Rater}
    parts |= {"network": KerasNetwork, "model_class": CompiledModel}
    mine = stepper(**{name: subclass(part) for name, part in parts.items()})
    assert mine.explain() == ("fused", "compiled", "dense", "arrays", ())
    mine.run_episode_batch(None)
    assert mine.stats.network_calls == mine.stats.network_rows > 0  # As only the kernel counts.


@pytest.mark.parametrize(
    ("change", "route", "reason"),
    [
        ({"fuse": False}, "loop compiled dense lockstep", "fuse=False"),
        (
            {"env": subclass(Table, "step")},
            "loop cloned dense lockstep",
            "MyTable has its own step",
        ),
        ({"model_class": ClonedModel}, "loop cloned dense lockstep", "model_class is set"),
        ({"model_class": subclass(CompiledModel, "step")}, "loop custom dense lockstep", "MyComp"),
        ({"rater": subclass(Rater, "rate")}, "loop compiled dense lockstep", "its own rate"),
        ({"network": subclass(KerasNetwork, "predict")}, "loop compiled predict arrays", "MyKeras"),
        ({"callback_classes": [Watcher]}, "loop compiled dense lockstep", "a callback watches"),
        (
            {"callback_classes": [agents.AgentCallback]},
            "fused compiled dense lockstep",
            "callbacks",
        ),
        ({"env": subclass(Table, "step_info")}, "fused compiled dense lockstep", "pure_step_info"),
        (
            {"env": subclass(Table, "step_info", pure_step_info=True)},
            "fused compiled dense arrays",
            "",
        ),
        (
            {"agent": subclass(agents.StochasticMCTSAgent, "solve")},
            "fused compiled dense lockstep",
            "its own solve",
        ),
        (
            {"agent": subclass(agents.StochasticMCTSAgent, "act")},
            "loop compiled dense requests",
            "lockstep = True",
        ),
    ],
)
def test_a_slower_route_has_its_reason_and_plays_the_same(change, route, reason):
    changed = stepper(**change)
    *chosen, reasons = changed.explain()
    assert chosen == route.split() and reason in " ".join(reasons) and bool(reasons) == bool(reason)
    episodes = changed.run_episode_batch(None)
    assert changed._envs_and_agents[0][1]._group.route.search == chosen[0]
    if chosen[1] != "cloned":  # A clone draws its chance outcomes in another way.
        np.testing.assert_equal(episodes, outcome(stepper())[0])


def wrapped():
    return gymnasium.wrappers.TimeLimit(envs.CartPole(), 9)


@pytest.mark.parametrize(
    ("env", "agent", "route", "reason"),
    [
        (envs.CartPole, agents.RandomAgent, (None, None, None, "requests"), ""),
        (envs.CartPole, agents.PolicyAgent, (None, None, "predict", "requests"), "DummyNetwork"),
        (envs.CartPole, agents.ShootingAgent, ("loop", "compiled", None, "arrays"), ""),
        (
            envs.CartPole,
            mcts(leaf_batch_size=2),
            ("loop", "compiled", None, "arrays"),
            "leaf_batch",
        ),
        (wrapped, mcts(), ("loop", "cloned", None, "lockstep"), "wrapped in TimeLimit"),
        (
            envs.CartPole,
            mcts(model_class=LatentModel),
            ("loop", "learned", None, "lockstep"),
            "Latent",
        ),
    ],
)
def test_other_agents_and_models(env, agent, route, reason):
    network_fn = partial(DummyNetwork, signature_of(agent(), env()))
    *chosen, reasons = LocalBatchStepper(env, agent, network_fn, 2).explain()
    assert tuple(chosen) == route and reason in " ".join(reasons) and bool(reasons) == bool(reason)


def test_a_worker_explains_and_keeps_the_params_that_it_was_sent():
    env, network_fn = (
        partial(Table, random_steps(0), 6),
        partial(KerasNetwork, NETWORK.network_signature),
    )
    with ProcessBatchStepper(env, mcts(Rater), network_fn, 2, seed=0, n_workers=1) as remote:
        assert remote.explain(NETWORK.params) == stepper().explain()
        np.testing.assert_equal(remote.run_episode_batch(NETWORK.params), outcome(stepper())[0])
