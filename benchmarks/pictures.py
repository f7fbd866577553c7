"""Makes the README's pictures, and measures a long trace."""

import argparse
import time
from pathlib import Path

import ponder
from benchmarks.browser import offline_page
from ponder import viz

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def main() -> None:
    """Train any seeds that are missing, then draw."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/pictures"))
    folder = parser.parse_args().runs.resolve()
    runs = [
        ponder.train("cartpole_mcts", folder / f"cartpole_mcts-{seed}", seed=seed, resume=True)
        for seed in range(5)
    ]
    viz.plot(runs, IMAGES / "learning_curve.png")

    trace = folder / "trace.html"
    # With subtree reuse the trees are larger, so this is the harder case.
    bindings = ["StochasticMCTSAgent.n_passes = 200", "StochasticMCTSAgent.reuse_subtree = True"]
    n_moves = len(viz.trace(runs[0], trace, bindings=bindings).transition_batch.reward)
    with offline_page() as page:
        start = time.perf_counter()
        page.goto(trace.as_uri())
        page.wait_for_selector("#picture img")
        seconds = time.perf_counter() - start
        page.fill("#move", "120")
        page.wait_for_selector("text=Move 121")
        page.click("#rows tr.principal >> nth=3")
        page.keyboard.press("ArrowDown")
        page.screenshot(path=IMAGES / "trace_viewer.png")
    size = trace.stat().st_size / 1e6
    print(f"A trace of {n_moves} moves at 200 passes: {size:.1f} MB, open in {seconds:.2f} s")


if __name__ == "__main__":
    main()
