"""The report in Chromium, with the network off."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState
from playwright.sync_api import sync_playwright
from yard import require, wait_until

pytestmark = pytest.mark.slow

PATIENCE_MS = 200_000
MARKUP = ["</script><img src=x onerror=alert(1)>", "<!--<script>", '"><b>x</b>&amp;{{7*7}}']
LABELS = ["<b>b</b>&lt;", "%{x}$y$<br>", '<a href="x">a</a>']


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    require(chromium, "Chromium")
    flags = "disable-gpu disable-quic disable-background-networking disable-component-update"
    arguments = [*(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = {"chromium_sandbox": os.geteuid() != 0, "timeout": PATIENCE_MS}
    with (
        sync_playwright() as playwright,
        closing(
            playwright.chromium.launch(executable_path=chromium, args=arguments, **options)
        ) as b,
    ):
        yield b


@contextmanager
def opened(browser, report):
    """On leaving, there must have been no request, dialog, error or warning."""
    events = []
    with closing(browser.new_context(offline=True, viewport={"width": 1400, "height": 900})) as tab:
        page = tab.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.goto(report.path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        yield page
    assert events == [report.path.as_uri()]


@pytest.fixture(scope="module")
def two_studies(browser, tmp_path_factory, reporter_in):
    """Drawing takes seconds, so the tests that can share a page do."""
    report = reporter_in(tmp_path_factory.mktemp("report"))
    report.add("first", report.varied(), ["loss"])
    trials = [report.trial(params={"lr": 0.01}, values=[n, -n]) for n in range(3)]
    report.add("second", trials, ["loss", "cost"], directions=["minimize"] * 2)
    made = report("first", "second", "--storage", report.url)
    with opened(browser, made) as page:
        yield page, made, report.varied()


def test_the_table_sorts_all_of_its_rows(two_studies):
    def column(index):
        return table.locator(f"tbody td:nth-child({index})").all_text_contents()

    def press(name):
        table.get_by_role("button", name=name, exact=True).dispatch_event("click")

    page, _, trials = two_studies
    table = page.locator("#study-0 .trials")
    for expected in (range(50), range(59, 9, -1)):
        press("Trial")
        assert column(1) == list(map(str, expected))
    press("Next")
    assert column(1) == list(map(str, range(9, -1, -1)))

    press("lr")
    rates = sorted(trial.params["lr"] for trial in trials)
    assert list(map(float, column(4))) == pytest.approx(rates[:50], rel=1e-5)
    for _ in range(2):
        press("momentum")
        assert column(7)[0] != "" and column(7)[-1] == ""


@pytest.mark.parametrize("width", [1400, 390])
def test_every_plot_is_drawn_within_the_window(two_studies, width):
    page, made, _ = two_studies
    page.set_viewport_size({"width": width, "height": 900})
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= width, seconds=60)
    points = page.locator(".plot").evaluate_all(
        "plots => plots.map(plot => plot.querySelectorAll('.trace .point').length)"
    )
    assert len(points) == len(made.figures) > 10 and all(points)


def test_users_text_stays_text(browser, report):
    space = {name: CategoricalDistribution(LABELS) for name in (LABELS[1], *MARKUP)}
    trials = [
        report.trial(n, dict.fromkeys(space, choice), space=space, intermediate_values={1: n})
        for n, choice in enumerate(LABELS)
    ]
    failed = [report.trial(state=TrialState.FAIL, noted={"error": text}) for text in MARKUP]
    for name in (MARKUP[0], LABELS[2]):
        report.add(name, trials + failed, [LABELS[0]])
    with opened(browser, report(MARKUP[0], LABELS[2])) as page:
        assert page.locator("img, svg a, main script").count() == 0
        assert MARKUP[0] in page.title() and MARKUP[0] in page.locator("h1").all_text_contents()
        for selector, texts in {
            "figcaption": MARKUP,
            "td.wide": MARKUP,
            ".trials th": MARKUP,
            ".trials td": [*LABELS, *MARKUP],
            ".xtick text": LABELS,
            ".ytitle": LABELS[:1],
            ".legendtext": LABELS[2:],
        }.items():
            assert set(texts) <= set(page.locator(selector).all_text_contents()), selector

        plot = page.locator(".small .plot").first
        plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 2}])")
        hover = plot.locator(".hovertext").text_content()
        assert f"{LABELS[0]}: 2" in hover and f"{LABELS[1]}: {LABELS[2]}" in hover
