"""What each command does."""

import contextlib
import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from ponder import runner
from ponder.config import shipped_configs
from ponder.config.files import read_config
from ponder.envs import make
from ponder.envs.report import describe
from ponder.runner.runs import open_runner


def train(arguments: Namespace) -> None:
    """Train, and say what to do next."""
    run = runner.train(
        arguments.configs,
        arguments.output_dir,
        seed=arguments.seed,
        bindings=arguments.bindings,
        resume=arguments.resume,
    )
    print(f"Done, with seed {run.seed}. Next: ponder evaluate {shlex.quote(str(run.path))}")


def evaluate(arguments: Namespace) -> None:
    """Print an agent's results, and nothing else, on standard output."""
    with (
        contextlib.redirect_stdout(sys.stderr),
        open_runner(arguments.source, arguments.bindings, arguments.seed) as opened,
    ):
        search = not arguments.no_search
        result = opened.evaluate(arguments.episodes, arguments.seed, search)
    if arguments.json:
        print(json.dumps(result._asdict()))
        return
    solved = "" if result.solved_rate is None else f", {result.solved_rate:.0%} solved"
    print(
        f"{result.episodes} episodes: return {result.return_mean:.4g} "
        f"(standard deviation {result.return_std:.3g}){solved}"
    )


def configs(arguments: Namespace) -> None:
    """List each shipped config with its first line."""
    shipped = shipped_configs()
    width = max(map(len, shipped))
    for name, path in shipped.items():
        print(f"{name:{width}}  {read_config(path).splitlines()[0].lstrip('# ')}")


def check_env(arguments: Namespace) -> None:
    """Print a report on an env. One that cannot be cloned exactly is an error."""
    sys.path.append(str(Path.cwd()))
    with contextlib.closing(make(arguments.id)) as env:
        for topic, finding in describe(env):
            print(f"{topic:16}{finding}", flush=True)
