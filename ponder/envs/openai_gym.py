"""The parallel wrappers, under the module name that some programs know them by."""

from ponder.envs.parallel import ParallelWrapperDummy, ParallelWrapperSubProc

__all__ = ["ParallelWrapperDummy", "ParallelWrapperSubProc"]
