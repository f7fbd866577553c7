"""The command line's grammar."""

import argparse


def build_parser() -> argparse.ArgumentParser:
    """Describe every command."""
    parser = argparse.ArgumentParser(
        prog="ponder", description="Model-based reinforcement learning."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "Train an agent from gin configs.")
    train.add_argument(
        "configs",
        metavar="CONFIG",
        nargs="+",
        help="a gin file, a shipped config's name or a run folder; later ones win",
    )
    train.add_argument("--output-dir", metavar="DIR", help="default: a new folder in ./runs")
    train.add_argument("--seed", type=int, metavar="N", help="default: a random one")
    train.add_argument("--resume", action="store_true", help="continue the run in DIR")
    _add_bindings(train)

    evaluate = command("evaluate", "Measure an agent on fresh episodes.")
    _add_source(evaluate)
    evaluate.add_argument("--episodes", type=int, default=100, metavar="N", help="default: 100")
    evaluate.add_argument("--no-search", action="store_true", help="act from the network alone")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    check = command("check-env", "Report whether, and how, an env can be planned on.")
    check.add_argument("id", metavar="ID", help="a Gymnasium id, or module:Class")

    command("configs", "List the configs that come with Ponder.")
    return parser


def _add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="RUN_OR_CONFIG", help="a run folder, or a config for an untrained agent"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    _add_bindings(parser)


def _add_bindings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p",
        "--binding",
        dest="bindings",
        action="append",
        default=[],
        metavar="BINDING",
        help="a gin binding over the config's, such as Runner.n_epochs=5",
    )
