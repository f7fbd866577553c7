"""Fractal Monte Carlo (Hernández Cerezo and Duran Ballester, 2018), alone or in many swarms."""

from ponder.planners.swarm.copying import relativize
from ponder.planners.swarm.distributed import DistributedExport
from ponder.planners.swarm.env_swarm import Swarm
from ponder.planners.swarm.exchange import ExportSwarm, ParamServer
from ponder.planners.swarm.exported import BestWalker, ExportedWalkers
from ponder.planners.swarm.function_swarm import FunctionSwarm

__all__ = [
    "BestWalker",
    "DistributedExport",
    "ExportSwarm",
    "ExportedWalkers",
    "FunctionSwarm",
    "ParamServer",
    "Swarm",
    "relativize",
]
