"""The trace page, in a real Chromium."""

import os
import shutil
from pathlib import Path

import gin
import pytest
from playwright.sync_api import expect

from benchmarks.browser import offline_page
from ponder import viz
from ponder.testing import TabularEnv

pytestmark = pytest.mark.skipif(
    not shutil.which("chromium") and not os.environ.get("CI"), reason="needs chromium on PATH"
)

MARKUP = "</script><img src=x onerror=\"document.title='owned'\"><!-- {{js}} \\1"


@gin.configurable
class Marked(TabularEnv):
    def __init__(self):
        transitions = {"start": {0: (MARKUP, 0, False), 1: ("end", -0.25, True)}}
        super().__init__("start", 2, transitions | {MARKUP: {0: ("end", 1, True)}})

    def get_action_meanings(self):
        return [MARKUP, "quit"]

    def render(self):
        return f"at {self._state}"


@pytest.fixture(scope="module")
def browser_page():
    with offline_page() as page:
        yield page


@pytest.fixture
def show(browser_page):
    page, problems = browser_page, []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))

    def open_trace(config, *bindings, **kwargs):
        episode = viz.trace(config, "trace.html", bindings=bindings, **kwargs)
        page.goto(Path("trace.html").resolve().as_uri())
        page.wait_for_selector("#rows tr")
        return page, episode.transition_batch

    yield open_trace
    assert not problems


def table(page):
    return [row.locator("td").all_text_contents() for row in page.locator("#rows tr").all()]


def test_a_known_tree_is_shown_and_users_text_stays_text(show):
    page, _ = show("cartpole_dummy", "Runner.env_class = @Marked")
    # The network says 0. The middle state is worth 6 / 7, its action 0.99 times that,
    # and the root (7 × 0.8486 - 0.25) / 9.
    assert table(page) == [
        ["root", "8", "–", "–", "–", "0.6322"],
        [f"action {MARKUP} (played)", "7", "0.8486", "0.5", "0", "0.8571"],
        [f"action {MARKUP}terminated", "6", "1", "1", "1", "0"],
        ["action quitterminated", "1", "-0.25", "0.5", "-0.25", "0"],
    ]
    page.keyboard.press("ArrowDown")
    expect(page.locator("#picture")).to_have_text(f"at {MARKUP}")
    expect(page.locator("#line")).to_have_text(f"Principal line: {MARKUP} → {MARKUP}")
    assert page.locator("img").count() == 0 and page.title() == "cartpole_dummy"


def test_everything_works_by_keyboard(show):
    page, steps = show("cartpole_dummy", "StochasticMCTSAgent.n_passes = 60")
    selected, press = page.locator('[aria-selected="true"]'), page.keyboard.press
    for key, move in zip("pnnp", (1, 2, 3, 2), strict=True):
        press(key)
        heading = f"Move {move} of {len(steps.action)}: played {steps.action[move - 1]}"
        expect(page.locator("#heading")).to_contain_text(heading)
    real_picture = page.get_attribute("#picture img", "src")
    press("ArrowLeft")
    assert len(table(page)) == 1
    press("ArrowRight"), press("ArrowRight")
    expect(selected).to_have_attribute("aria-level", "2")
    expect(selected).to_be_focused()
    press("l")
    depth = page.text_content("#line").count("→") + 2
    expect(selected).to_have_attribute("aria-level", str(depth))
    press("ArrowLeft"), press("ArrowLeft")
    assert page.get_attribute("#picture img", "src") != real_picture
    press("Home")
    assert page.get_attribute("#picture img", "src") == real_picture


def test_chance_outcomes_unfold_and_loops_end(show):
    page, _ = show("frozenlake_mcts", "Runner.network_class = @DummyNetwork", max_nodes=5)
    page.keyboard.press("l")
    labels = " ".join(row[0] for row in table(page))
    assert "outcomes" in labels and "by chance" in labels and "already on this line" in labels


def test_shooting_shows_returns_by_first_action(show):
    page, _ = show("cartpole_shooting", "Runner.env_class = @Marked")
    assert table(page) == [[f"action {MARKUP}played", "0.5", "1"], ["action quit", "0.5", "-0.25"]]
