import io
import math

import pytest
from PIL import Image

from amdllm.core.runs.metrics import REWARD
from tests.support.browser import CHROMIUM, start_browser
from tests.support.run_folders import (
    ab_run,
    expert_run,
    gemm_run,
    page_of,
    state,
    training_run,
    validation_row,
    with_rollouts,
    write,
)

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, or in AMDLLM_CHROMIUM"),
]

HOSTILE = "\"'><img src=x onerror=alert(1)></script><script>alert(2)</script><!--{{7*7}}&amp;"
FIRST = "figure .plot"
OPEN_ALL = "document.querySelectorAll('details').forEach(fold => fold.open = true)"
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(*folders, **screen):
        (tmp_path / "page.html").write_text(page_of(*folders).html)
        browser.open(tmp_path / "page.html", **screen)

    yield show
    assert browser.trouble() == []


def count(browser, selector):
    return len(browser.texts(selector))


def traces(browser, chart=0):
    plot = f"document.querySelector('[data-chart=\"{chart}\"] .plot')"
    return browser.ask(f"{plot}.data.map(({{x, y}}) => ({{x, y}}))")


def curve(folder, steps, reward, **others):
    rows = [{"step": step, REWARD: reward(step), **others} for step in range(1, steps + 1)]
    return write(folder, {"run.json": state(step=steps), "metrics.jsonl": rows})


def tips_by_keyboard(browser, presses):
    press = f"document.querySelector('{FIRST}').dispatchEvent(new KeyboardEvent('keydown', {{key: 'ArrowRight'}}))"
    return browser.ask(
        f"Array.from({{length: {presses}}}, () => ({press}, [...tip.children].map(row => row.textContent)))"
    )


def test_a_reader_can_point_zoom_hide_and_search(browser, show, tmp_path):
    show(training_run(tmp_path / "slow"), training_run(tmp_path / "fast", gain=2))
    browser.mouse(FIRST, across=0.98)
    assert browser.texts("#tip > *") == ["step: 10", "fast2", "slow1"]
    browser.mouse(FIRST, "mousePressed", across=0.69)
    browser.mouse(FIRST, "mouseReleased", across=0.77)
    assert browser.texts("[data-chart='2'] .xtick text") == ["6", "7", "8"]
    browser.click("#unzoom")
    assert browser.texts("[data-chart='2'] .xtick text")[0] == "0"
    browser.click("[data-run='1']")
    assert [trace["y"][-1] for trace in traces(browser)] == [1]
    browser.click("[data-filters=figure]")
    browser.call("Input.insertText", text="ONE_out")
    assert browser.texts("details[open] figure:not([hidden]):has(.js-line) h3") == ["odd/one_out"]
    for title, metric in {"KL from the reference": "actor/kl_loss", "Response length": "response_length/mean"}.items():
        browser.type("[data-filters=figure]", title)
        assert browser.texts("details[open] figure:not([hidden]) h3") == [metric]


def test_zoomed_into_20000_steps_every_step_is_drawn_as_it_was(browser, show, tmp_path):
    show(curve(tmp_path / "long", 20_000, lambda step: step * 37 % 101))
    browser.type("#smoothing", 0)
    for _ in range(3):
        browser.mouse(FIRST, "mousePressed", across=0.5)
        browser.mouse(FIRST, "mouseReleased", across=0.55)
    (drawn,) = traces(browser)
    assert 2 <= len(drawn["x"]) < 10 and drawn["x"] == list(range(drawn["x"][0], drawn["x"][-1] + 1))
    assert drawn["y"] == [step * 37 % 101 for step in drawn["x"]] and not browser.texts(".thinned, .annotation")


def test_a_longer_run_says_that_it_is_thinned_and_draws_means_within_their_range(browser, show, tmp_path):
    show(curve(tmp_path / "longer", 30_000, lambda step: step % 2))
    low, high, mean = traces(browser)
    assert "mean of up to 8 steps" in browser.texts(".thinned")[0]
    assert (set(low["y"][1:-1]), set(high["y"][1:-1])) == ({0}, {1}) and mean["y"] == pytest.approx(
        [0.5] * len(mean["y"]), abs=0.02
    )
    assert "mean of steps 8 to 15, from 0 to 1" in tips_by_keyboard(browser, 2)[1][1]


def test_every_step_can_be_reached_and_an_overlay_compares_the_same_step(browser, show, tmp_path):
    def noise(step):
        return step * 7919 % 13

    show(curve(tmp_path / "worse", 300, noise), curve(tmp_path / "better", 261, lambda step: noise(step) + 1))
    browser.type("#smoothing", 0)
    tips = tips_by_keyboard(browser, 300)
    assert [tip[0] for tip in tips] == [f"step: {step}" for step in range(1, 301)]
    for step, (_, *rows) in enumerate(tips, 1):
        expected = [f"better{noise(step) + 1}"] * (step <= 261) + [f"worse{noise(step)}"]
        assert rows == expected
    move = "(x => (plot.dispatchEvent(new PointerEvent('pointermove', {clientX: x})), tip.firstChild.textContent))"
    xs = "Array.from({length: innerWidth}, (_, x) => x)"
    assert len(set(browser.ask(f"(plot => {xs}.map({move}))(document.querySelector('{FIRST}'))"))) == 300


def test_smoothing_can_be_set_and_is_labelled(browser, show, tmp_path):
    show(curve(tmp_path / "run", 200, lambda step: 3 * (step % 3 == 0)))
    assert browser.texts(".smoothing output") == ["mean of 5 steps"]
    browser.type("#smoothing", 1)
    raw, smooth = traces(browser)
    assert set(raw["y"]) == {0, 3} and set(smooth["y"][1:-1]) == {1}
    browser.type("#smoothing", 0)
    assert traces(browser) == [raw] and browser.texts(".smoothing output") == ["off"]


def test_on_a_phone_a_finger_zooms_each_chart_names_its_runs_and_table_rows_are_low(browser, show, tmp_path):
    show(
        training_run(tmp_path / "slow"),
        training_run(tmp_path / "fast", gain=2),
        expert_run(tmp_path / "tuned"),
        width=360,
    )
    browser.swipe(FIRST, 0.5, 0.8)
    assert 2 <= len(traces(browser)[0]["x"]) < 8
    keys = "document.querySelector('figure').querySelectorAll('.key')"
    names = f"[...{keys}].filter(key => key.offsetWidth).map(key => key.textContent)"
    assert browser.ask(names) == ["slow", "fast"]
    browser.ask(OPEN_ALL)
    assert 0 < max(browser.ask("[...document.querySelectorAll('.wide tbody tr')].map(row => row.offsetHeight)")) < 40


def test_rollouts_are_browsed_by_step_reward_and_text(browser, show, tmp_path):
    show(with_rollouts(training_run(tmp_path / "run")))

    def responses():
        return browser.texts(".samples .sample > :last-child .text")

    assert len(responses()) == 12 and responses()[0].endswith("of step 3")
    browser.type("[name=step]", "2")
    browser.type("[name=order]", "-1")
    assert responses() == [f"response {number} of step 2" for number in (3, 2, 1, 0)]
    browser.type("[name=most]", "2")
    browser.type("[name=text]", "PROMPT 1")
    assert responses() == ["response 2 of step 2"]


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_chart_of_every_kind_is_drawn_and_fits(scheme, width, browser, show, tmp_path):
    def is_dark():
        return Image.open(io.BytesIO(browser.picture())).convert("L").getpixel((2, 2)) < 128

    show(
        *(make(tmp_path / make.__name__) for make in (training_run, expert_run, gemm_run, ab_run)),
        scheme=scheme,
        width=width,
    )
    browser.ask(OPEN_ALL)
    assert count(browser, "figure:has(.js-line, .point)") == count(browser, "figure") > 20
    assert browser.ask(OVERFLOW) <= 0 and is_dark() == (scheme == "dark")
    browser.click("#theme")
    assert is_dark() != (scheme == "dark")


def test_awkward_numbers_get_readable_axes(browser, show, tmp_path):
    def row(step):
        spiky = {REWARD: 50 if step == 1234 else None if step == 2500 else math.sin(step)}
        scales = {"zero": 0, "tiny": 1e-12 * step, "huge": 1e308 * math.sin(step), "close": 1e6 + step / 3000}
        return {"step": step, "least": 5e-324 * step, "never": None, **spiky, **scales}

    show(write(tmp_path / "run", {"run.json": state(), "metrics.jsonl": list(map(row, range(1, 3001)))}))
    browser.ask(OPEN_ALL)
    assert browser.texts(".annotation") == ["no finite value here"]
    ticks = "[...plot.querySelectorAll('.ytick')].map(text => text.textContent)"
    axes = browser.ask(f"[...document.querySelectorAll('.plot:has(.ytick)')].map(plot => {ticks})")
    assert all(2 <= len(set(labels)) == len(labels) <= 8 and max(map(len, labels)) < 14 for labels in axes), axes
    raw, _, gaps = traces(browser)
    assert gaps["x"] == [2500] and raw["y"][1233] == 50
    browser.ask("document.querySelectorAll('.log').forEach(button => button.click())")
    assert "no value above zero" in browser.texts(".annotation") and not browser.ask(
        "/NaN/.test(document.querySelector('main').innerHTML)"
    )


def test_hostile_text_stays_text(browser, show, tmp_path):
    text = f"{HOSTILE}\x1b[31m\u202e\ud800{'W' * 300}"
    entry = dict.fromkeys(("name", "reason", "source", "key", "value", "message", "fix"), text)
    files = {
        "run.json": state(status="failed", error=text, model=text, name=text, notices=[{"step": 1, "text": text}]),
        "config.yaml": {HOSTILE: HOSTILE},
        "plan.json": {"problems": [entry], "workarounds": [entry], "derived": [entry]},
        "metrics.jsonl": [{"step": 1, REWARD: 1, text: 1, f"reward/{text}/mean": 1}],
        "validation/0.jsonl": [validation_row(text, text, 0) | {"gts": text}],
        "rollouts/step-1.jsonl": [{"file_format": 1, "prompt": text, "response": text, text: text}],
    }
    name = HOSTILE.replace("/", "")
    odd = write(tmp_path / "odd", {"run.json": state(text, text)})
    others = [training_run(tmp_path / "b"), expert_run(tmp_path / "c", text), expert_run(tmp_path / "d"), odd]
    for folders in ([write(tmp_path / name, files)], [tmp_path / name, *others]):
        show(*folders, width=360)
        browser.ask(OPEN_ALL)
        assert browser.texts(".sample .text")[:3] == [f"{HOSTILE}\\x1b[31m\\u202e\\ud800{'W' * 300}"] * 3
        assert count(browser, "img") == 0 and count(browser, "script") == 3 and browser.ask(OVERFLOW) <= 0
        assert browser.trouble() == []
    browser.mouse(FIRST, across=0.2)
    assert f"{name}1" in browser.texts("#tip div") and any(HOSTILE in key for key in browser.texts(".legend .key"))


def test_the_watch_on_the_console_and_the_network_works(browser, tmp_path):
    (tmp_path / "page.html").write_text("<img src=missing.png><script>nothing()</script>")
    browser.open(tmp_path / "page.html")
    assert (tmp_path / "missing.png").as_uri() in browser.trouble() and "ReferenceError" in str(browser.trouble())
