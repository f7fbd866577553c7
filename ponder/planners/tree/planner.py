"""A tree search's settings, and which algorithm it runs in which model."""

import dataclasses
from typing import Any

from gymnasium import Space

from ponder.data.actions import MAX_ACTIONS, Actions
from ponder.data.signatures import VALUE, NetworkSignature
from ponder.envs.layers import max_return_of
from ponder.errors import PonderError, require_count, require_flag, require_range
from ponder.models.base import Model
from ponder.planners.base import Planner, require_budget
from ponder.planners.raters import NewLeafRater
from ponder.planners.rating_functions import FunctionRater
from ponder.planners.tree import phases
from ponder.planners.tree.forest import Settings
from ponder.planners.tree.greedy import GREEDY
from ponder.planners.tree.search import TreeSearch

MAX_LEAF_BATCH_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class TreePlanner(Planner):
    """A tree search.

    Attributes:
        deterministic: Whether the algorithm expands every action at once, and takes
            one sample of each for the truth.
        max_nodes: The size of each tree, or None for a default.
        n_sampled_actions: How many edges a node has if the actions are continuous.
        leaf_batch_size: How many passes of one tree may wait for their leaves at once.
        looks_once: Whether its one pass must compare all of the root's children.
        game_algorithm: What takes the place of `algorithm` for two players, if anything can.
    """

    algorithm: phases.Algorithm
    rater: NewLeafRater
    settings: Settings
    n_passes: int
    deterministic: bool = False
    max_nodes: int | None = None
    n_sampled_actions: int = 16
    leaf_batch_size: int = 1
    looks_once: bool = False
    game_algorithm: phases.Algorithm | None = None

    def __post_init__(self) -> None:
        require_budget("n_passes", self.n_passes)
        require_count("n_leaves_to_expand", self.settings.n_leaves_to_expand)
        require_count("n_sampled_actions", self.n_sampled_actions)
        require_range("n_sampled_actions", self.n_sampled_actions, 1, MAX_ACTIONS)
        require_range("widening_scale", self.settings.widening_scale, 0)
        require_range("widening_exponent", self.settings.widening_exponent, 0, 1)
        require_range("discount", self.settings.discount, 0, 1)
        for flag in ("graph_mode", "reuse_subtree", "avoid_loops", "optimistic"):
            require_flag(flag, getattr(self.settings, flag))
        if self.max_nodes is not None:
            require_count("max_nodes", self.max_nodes)
        require_count("leaf_batch_size", self.leaf_batch_size)
        require_range("leaf_batch_size", self.leaf_batch_size, 1, MAX_LEAF_BATCH_SIZE)
        if self.leaf_batch_size > 1 and isinstance(self.rater, FunctionRater):
            raise PonderError(
                "rate_new_leaves_fn is given the env at one leaf at a time, so leaf_batch_size "
                "must be 1. Use new_leaf_rater_class."
            )

    @property
    def plays_games(self) -> bool:
        return self.game_algorithm is not None

    def require_suited(self, actions: Actions) -> None:
        by_action = self.rater.network_output(2) not in (None, VALUE)
        if actions.is_continuous and (by_action or isinstance(self.rater, FunctionRater)):
            name = "rate_new_leaves_fn" if not by_action else type(self.rater).__name__
            raise PonderError(
                f"{name} rates each action, so it cannot search {actions.space}. Use "
                "RolloutNewLeafRater or ValueNetworkNewLeafRater."
            )

    def network_signature(
        self, observation_space: Space[Any], action_space: Space[Any]
    ) -> NetworkSignature | None:
        return self.rater.network_signature(observation_space, action_space)

    def start(self, model: Model) -> TreeSearch:
        if model.is_game and self.game_algorithm:
            if model.actions.is_continuous:
                raise PonderError(f"A game needs discrete actions, not {model.actions.space}.")
            settings = self.settings._replace(max_return=max_return_of(model.envs[0]))
            if settings.graph_mode:  # Proofs must not run round a cycle, or past the time limit.
                settings = settings._replace(shares_by_depth=True, reuse_subtree=False)
            game = dataclasses.replace(self, algorithm=self.game_algorithm, settings=settings)
            return TreeSearch(game, model)
        if self.settings.graph_mode and self.settings.discount == 1 and not self.deterministic:
            # Undiscounted, the values on a cycle would grow with every pass.
            settings = self.settings._replace(shares_by_depth=True)
            return TreeSearch(dataclasses.replace(self, settings=settings), model)
        return TreeSearch(self, model)

    def one_step_ahead(self) -> "TreePlanner":
        """Return a planner that only compares the root's children."""
        if self.deterministic:  # Its first pass does just that, and knows of loops.
            settings = self.settings._replace(n_leaves_to_expand=1, reuse_subtree=False)
            return dataclasses.replace(self, settings=settings, n_passes=1, looks_once=True)
        return TreePlanner(
            GREEDY,
            self.rater,
            Settings(self.settings.discount, 1, graph_mode=False, reuse_subtree=False),
            n_passes=1,
            deterministic=True,
            n_sampled_actions=self.n_sampled_actions,
            looks_once=True,
            game_algorithm=GREEDY if self.plays_games else None,
        )
