"""The report and the summary at 10,000 trials, and how often advice is given without cause.

python benchmarks/report.py          # time to make, size, and the page in Chromium
python benchmarks/report.py large    # the same, with 100 epochs and 20 parameters in each trial
python benchmarks/report.py advice   # the share of simulated studies that get each piece of advice
"""

import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import optuna
from filled import fill, made_up_trials

from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.hpo.analysis.advice import advise
from trialyard.hpo.analysis.study_results import StudyResults
from trialyard.hpo.display.summary import summarize
from trialyard.storage import Storage, attrs

TRIALS, WORKERS, REPEATS = 10_000, 8, 3
STUDIES, STUDY_TRIALS, EPOCHS = 100, 40, 12
RULES = {
    "bound": "Widen the range",
    "epochs": "still improving",
    "gaining": "still finding",
    "stopped": "stopped gaining",
    "region": "share a region",
}
WATCH = """
    window.longest = 0;
    new PerformanceObserver((tasks) => {
        for (const task of tasks.getEntries()) window.longest = Math.max(longest, task.duration);
    }).observe({type: "longtask", buffered: true});
"""
SORT = """async () => {
    const began = performance.now();
    document.querySelectorAll(".trials th")[3].click();
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - began;
}"""
ZOOM = """async () => {
    const plot = document.querySelectorAll(".plot")[2], began = performance.now();
    plot.scrollIntoView();
    await Plotly.relayout(plot, {"xaxis.range": [2, 12]});
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - began;
}"""


def timed_trials(epochs, parameters):
    """Each has all its reports, a worker and its times."""
    free = [datetime(2026, 1, 1)] * WORKERS
    names = [f"x{i}" for i in range(parameters)]
    for number, trial in enumerate(made_up_trials(TRIALS, names)):
        worker, seconds = number % WORKERS, 20 + 10 * trial.params["x0"]
        trial.intermediate_values = {step: trial.value + 1 / step for step in range(1, epochs + 1)}
        trial.user_attrs = {attrs.WORKER: worker, attrs.SECONDS: seconds, attrs.EPOCH: epochs}
        trial.datetime_start = free[worker]
        trial.datetime_complete = free[worker] = free[worker] + timedelta(seconds=seconds)
        yield trial


def measure_report(epochs, parameters):
    with tempfile.TemporaryDirectory() as folder:
        url, page = f"sqlite:///{folder}/studies.db", Path(folder) / "report.html"
        fill(url, timed_trials(epochs, parameters))
        command = [Path(sys.executable).with_name("trialyard"), "report", "--dir", folder]
        seconds = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            subprocess.run([*command, "-o", page], check=True, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - began)
        print(f"made in {statistics.median(seconds):.1f} s, {page.stat().st_size / 1e6:.1f} MB")
        used = os.times()
        print(f"  CPU time: {(used.children_user + used.children_system) / REPEATS:.1f} s")
        study = optuna.load_study(study_name="study", storage=Storage(url))
        study.get_trials(deepcopy=False)
        began = time.perf_counter()
        summarize(study)
        print(f"the summary of trials already read: {time.perf_counter() - began:.2f} s")
        measure_page(page)
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def measure_page(file):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(offline=True, viewport={"width": 1400, "height": 900})
        page.add_init_script(WATCH)
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")
        began = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        print(f"all plots drawn after {time.perf_counter() - began:.1f} s")
        metrics = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
        print(f"  CPU time of the page's thread: {metrics['ThreadTime']:.1f} s")
        print(f"longest time without answering meanwhile: {page.evaluate('longest'):.0f} ms")
        print(f"sorting the table: {page.evaluate(SORT):.0f} ms")
        print(f"zooming the curves: {page.evaluate(ZOOM):.0f} ms")
        browser.close()


def simulated(case, sampler, seed):
    """Four parameters. Only in the real case is there a bound to widen, or a region that fails."""
    random = np.random.default_rng(seed)

    def objective(trial):
        a, b, _, _ = (trial.suggest_float(name, 1, 2) - 1 for name in "abcd")
        if {"real": a > 0.75, "outage": 25 <= trial.number < 33}.get(case, random.random() < 0.1):
            raise MemoryError
        level = {"noise": 0, "real": (1.2 - b) ** 2}.get(case, (a - 0.5) ** 2 + (b - 0.7) ** 2)
        level += random.normal(0, 0.02)
        for epoch in range(1, EPOCHS + 1):
            left = 1 - epoch / EPOCHS if case == "real" else math.exp(-epoch)
            trial.report(value := level + left + random.normal(0, 0.01), epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    pruner = CurvePruner() if sampler is CurveSampler else optuna.pruners.NopPruner()
    study = optuna.create_study(sampler=sampler(seed=seed), pruner=pruner)
    study.optimize(objective, n_trials=STUDY_TRIALS, catch=[MemoryError])
    return " ".join(advise(StudyResults.of(study)))


def measure_advice():
    print(f"{'':22}" + "".join(f"{rule:>9}" for rule in RULES))
    for case in ("noise", "inner", "outage", "real"):
        for sampler in (optuna.samplers.RandomSampler, optuna.samplers.TPESampler, CurveSampler):
            texts = [simulated(case, sampler, seed) for seed in range(STUDIES)]
            shares = (sum(phrase in text for text in texts) / STUDIES for phrase in RULES.values())
            print(
                f"{case:7}{sampler.__name__:15}" + "".join(f"{s:9.0%}" for s in shares), flush=True
            )


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if sys.argv[1:] == ["advice"]:
        measure_advice()
    elif sys.argv[1:] == ["large"]:
        measure_report(epochs=100, parameters=20)
    else:
        measure_report(epochs=20, parameters=5)
