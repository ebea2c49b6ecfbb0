import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from yard import Yard, require, wait_until

from trialyard.hpo.display.dashboard import listen

pytestmark = pytest.mark.slow

FREE_PORTS = ("--port", 0, "--tensorboard-port", 0)
# Trial 0 is trained by `fit`, 1 only reports, 2 only returns, and 3 waits in its third epoch.
SCRIPT = """
    import threading, torch, trialyard

    def objective(trial):
        lr = trial.suggest_float("lr", 0.01, 0.1)
        print("hello from trial", trial.number)
        trial.suggest_categorical("depth", [None, 5])
        if trial.number == 2:  # As a framework's logger does.
            from torch.utils.tensorboard import SummaryWriter
            from torch.utils.tensorboard.summary import hparams
            with SummaryWriter(trialyard.trial_dir(trial) / "logs") as writer:
                writer.add_hparams({"other": 1}, {"hp_metric": -1})
            with SummaryWriter(trialyard.trial_dir(trial)) as writer:
                writer.file_writer.add_summary(hparams({"other": 1}, {"hp_metric": -1})[0])
        if trial.number == 1:
            trial.suggest_categorical("style", ["<b>plain</b>"])
            for epoch in (1, 2):
                trial.report(5.0 - epoch, epoch)
        if trial.number in (1, 2):
            return 2.0 + trial.number

        class Wait(trialyard.Observer):
            def on_epoch_start(self, progress):
                if (progress.trial, progress.epoch) == (3, 3):
                    threading.Event().wait()

        model = torch.nn.Linear(2, 1)
        batches = [(torch.ones(4, 2), torch.ones(4, 1))] * 8
        return trialyard.fit(
            trial, model, torch.optim.SGD(model.parameters(), lr=lr), train=batches, val=batches,
            loss=torch.nn.functional.mse_loss, epochs=4, observers=[Wait()],
        )
"""


BROWSER = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
)


def get(url, body=None, *, method=None, opener=BROWSER, headers=None):
    kind = "application/json" if "/api/" in url else "text/plain"
    headers = {"Content-Type": kind, **(headers or {})}
    with opener.open(urllib.request.Request(url, body, headers, method=method), None, 60) as answer:
        return answer.read().decode()


def printed_addresses(command):
    def printed():
        assert command.poll() is None, command.err
        found = re.findall(r"http://127\.0\.0\.1:\d+/\?token=\w+\n", command.out)
        return found if len(found) == 2 else None

    return [address.strip() for address in wait_until(printed, "both addresses")]


def addresses(command):
    """Without their token, once the browser has opened them."""
    found = printed_addresses(command)
    assert all("<title>" in get(address) for address in found)
    return [address.partition("?")[0] for address in found]


def study_from(dashboard):
    (summary,) = json.loads(get(f"{dashboard}api/studies"))["study_summaries"]
    return summary["study_id"], json.loads(get(f"{dashboard}api/studies/{summary['study_id']}"))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with closing(Yard(tmp_path_factory.mktemp("served"))) as yard:
        yard.write("train.py", SCRIPT)
        run = yard.start("run", "train.py", "--direction=minimize", "--trials=4", "--pruner=none")

        def last_trial_waits():
            assert run.poll() is None, run.err
            return any(len(trial.intermediate_values) == 2 for trial in yard.trials()[3:])

        wait_until(last_trial_waits)
        command = yard.start("dashboard", *FREE_PORTS)
        dashboard, tensorboard = addresses(command)
        token = printed_addresses(command)[0].partition("=")[2]
        yield SimpleNamespace(yard=yard, dashboard=dashboard, tensorboard=tensorboard, token=token)


def test_only_who_has_the_token_gets_in(served):
    stranger = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    study = f"{served.dashboard}api/studies/1"
    for url, options in [
        (study, {"opener": stranger, "method": "DELETE"}),
        (f"{study}?token=%C3%A9", {"opener": stranger}),
        (f"{served.tensorboard}data/runs", {"opener": stranger}),
        (study, {"method": "DELETE", "headers": {"Sec-Fetch-Site": "same-site"}}),
    ]:
        with pytest.raises(urllib.error.HTTPError, match="403"):
            get(url, b"{}" if "method" in options else None, **options)
    through_tunnel = {"Host": "localhost:1234"}
    assert json.loads(get(study, headers=through_tunnel))["name"] == "train"


def rename(dashboard, study_id, name):
    body = json.dumps({"study_name": name}).encode()
    return json.loads(get(f"{dashboard}api/studies/{study_id}/rename", body))


def test_a_running_study_is_not_renamed(served):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        rename(served.dashboard, 1, "new")
    assert b"Stop it first" in refusal.value.read()


def test_each_trial_has_its_curve_outcome_worker_epoch_and_eta(served):
    _, study = study_from(served.dashboard)
    assert study["objective_names"] == ["val_loss"]
    assert [len(trial["intermediate_values"]) for trial in study["trials"]] == [4, 2, 0, 2]
    noted = [{a["key"]: a["value"] for a in trial["user_attrs"]} for trial in study["trials"]]
    assert [each.get("yard:outcome") for each in noted] == ["finished"] * 3 + [None]
    assert {each["yard:worker"] for each in noted} == {"0"}
    assert (study["trials"][3]["state"], noted[3]["yard:epoch"]) == ("Running", "2")
    assert float(noted[3]["yard:eta_seconds"]) >= 0


@pytest.mark.parametrize(("number", "epochs"), [(0, 4), (2, None), (3, 2)])
def test_the_log_and_the_csv_are_artifacts_even_while_a_trial_runs(served, number, epochs):
    study_id, study = study_from(served.dashboard)
    trial = study["trials"][number]
    folder = f"{served.dashboard}artifacts/{study_id}/{trial['trial_id']}/"
    files = {each["filename"]: get(folder + each["artifact_id"]) for each in trial["artifacts"]}
    assert f"hello from trial {number}" in files["output.log"]
    assert (files["epochs.csv"].count("\n") - 1 if "epochs.csv" in files else None) == epochs
    assert not any("artifacts" in key for t in served.yard.trials() for key in t.system_attrs)


def test_tensorboard_has_the_curves_and_one_hparams_row_a_trial(served):
    statuses = [f"STATUS_{each}" for each in ("UNKNOWN", "SUCCESS", "FAILURE", "RUNNING")]
    query = json.dumps({"allowedStatuses": statuses, "sliceSize": 100}).encode()

    def rows():
        with suppress(urllib.error.HTTPError):
            answer = get(f"{served.tensorboard}data/plugin/hparams/session_groups", query)
            groups = json.loads(answer)["sessionGroups"]
            return len(groups) >= 4 and all(each["metricValues"] for each in groups[:3]) and groups
        return None

    groups = wait_until(rows, "TensorBoard to load every trial", seconds=60)
    assert [group["hparams"] for group in groups] == [
        t.params | {"depth": str(t.params["depth"])} for t in served.yard.trials()
    ]
    for group, trial in zip(groups[:3], served.yard.trials(), strict=False):
        assert pytest.approx(trial.value) in [each["value"] for each in group["metricValues"]]
    curve = get(f"{served.tensorboard}data/plugin/scalars/scalars?run=trial-0000&tag=loss/val")
    reported = served.yard.trials()[0].intermediate_values
    assert {step: value for _, step, value in json.loads(curve)} == pytest.approx(reported)


def test_a_browser_shows_the_trials(served, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    require(chromium, "Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync virtual-time-budget=8000 dump-dom"
    flags += " no-sandbox" if os.geteuid() == 0 else ""
    study_id, _ = study_from(served.dashboard)
    command = [
        chromium,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"{served.dashboard}dashboard/studies/{study_id}/trials?numbers=1,3&token={served.token}",
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
    for text in ("Trial 3", "yard:outcome", "yard:eta_seconds", "output.log", "epochs.csv"):
        assert text in page
    assert "&lt;b&gt;plain&lt;/b&gt;" in page


def test_plain_optuna_dashboard_reads_the_same_database(served):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = [str(Path(sys.executable).with_name("optuna-dashboard"))]
    where = ("--host=127.0.0.1", f"--port={port}")
    server = served.yard.start(served.yard.url, *where, program=program)

    def answer():
        assert server.poll() is None, server.err
        with suppress(urllib.error.URLError):
            return study_from(f"http://127.0.0.1:{port}/")
        return None

    stock, ours = wait_until(answer)[1], study_from(served.dashboard)[1]
    assert stock["trials"] == [trial | {"artifacts": []} for trial in ours["trials"]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_is_one_process_and_a_signal_stops_both_servers(served, number):
    command = served.yard.start("dashboard", *FREE_PORTS)
    urls = addresses(command)
    assert command.descendants() == []
    command.send_signal(number)
    assert "Traceback" not in command.finish(128 + number).err
    for url in urls:
        with pytest.raises(urllib.error.URLError):
            get(url)


@pytest.mark.parametrize("flag", ["--port", "--tensorboard-port"])
def test_a_port_in_use_is_refused_by_name(served, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refusal = served.yard("dashboard", *FREE_PORTS, flag, port, code=2)
    assert f"Port {port} is in use" in refusal.err and f"with {flag};" in refusal.err
    assert refusal.out == ""


def test_with_no_port_given_the_next_free_one_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        usual = taken.getsockname()[1]
        with listen("127.0.0.1", None, usual=usual, flag="--port") as listener:
            assert usual < listener.getsockname()[1] < usual + 20


def test_a_missing_extra_is_named(served):
    code = "import sys; sys.modules['optuna_dashboard'] = None\n"
    code += "from trialyard.hpo.cli import main; main()"
    assert "pip install optuna-dashboard" in served.yard.python("-c", code, "dashboard", code=2).err


def test_without_a_database_nothing_is_made(yard):
    assert "studies.db" in yard("dashboard", *FREE_PORTS, code=2).err
    assert list(yard.dir.iterdir()) == []


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_it_serves_every_study_of_a_server_and_renames_and_deletes_them(any_yard):
    any_yard.write("plain.py", "def objective(trial): return trial.suggest_float('x', 0, 1)")
    for name in ("first", "second"):
        any_yard("run", "plain.py", "--direction=minimize", "--trials=1", f"--study={name}")
    command = any_yard.start("dashboard", *FREE_PORTS)
    dashboard, tensorboard = addresses(command)
    studies = json.loads(get(f"{dashboard}api/studies"))["study_summaries"]
    assert [study["study_name"] for study in studies] == ["first", "second"]
    wait_until(lambda: len(json.loads(get(f"{tensorboard}data/runs"))) == 2, "both runs", 60)
    second = studies[1]["study_id"]
    with pytest.raises(urllib.error.HTTPError, match="400"):
        rename(dashboard, second, "first")
    assert rename(dashboard, second, "new")["study_id"] == second
    assert any_yard.json("status", "--study=new")["budget"] == 1
    shutil.rmtree(any_yard.folder(any_yard.trials("first")[0]))
    for study in studies:
        get(f"{dashboard}api/studies/{study['study_id']}", b"{}", method="DELETE")
    assert any_yard.json("list") == []
