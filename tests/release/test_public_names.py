"""These lists only ever grow: a program written against a release must keep working."""

import importlib

import pytest

from trialyard.hpo.cli import COMMANDS, main

PUBLIC = {
    "trialyard": "Observer Progress Run evaluate fit load_best observe set_seed "
    "fit_lightning fit_transformers run_command",
    "trialyard.hpo": "CurvePruner CurveSampler",
    "trialyard.storage": "Storage",
    "trialyard.trials": "Run evaluate fit observe set_seed",
    "trialyard.observers": "AverageMeter CSVBatchLogger ElapsedRealTime EpochCSV ExamplesPerSecond "
    "GroupMeter LoggingMetrics MetricLogger Observer Profiler Progress ProgressView SampleCount "
    "Speed Tee TensorBoard accuracy",
}
EVERYWHERE = "--dir --storage --study --single-host"
RUNNER = (
    "--timeout --workers --gpus --keep-best --isolate --max-failures --trial-timeout "
    "--lease-timeout --grace --no-wait --nproc-per-trial --gpus-per-trial -m "
    "--no-progress --no-tensorboard --no-csv"
)
RUN = (
    f"{RUNNER} --direction --trials --total-epochs --sampler --pruner --seed "
    "--pause --max-paused --from --baseline"
)
FLAGS = {
    "run": RUN,
    "submit": f"{RUN} --jobs --at-once -p --partition -A --account --qos -t --time -c --cpus "
    "--cpus-per-task --mem --gpus-per-job --gres -J --job-name --signal --idle-timeout --sbatch "
    "--setup --dry-run",
    "status": "--watch --json",
    "dashboard": "--port --tensorboard-port --host",
    "logs": "--follow -f",
    "stop": "--now",
    "best": "--top --json",
    "confirm": f"{RUNNER} --top --seeds --json",
    "report": "-o --output",
    "doctor": "--json",
    "export": "--format",
    "replay": "--pdb --seed -m --nproc-per-trial --gpus-per-trial",
    "enqueue": "--from --unchecked --no-prune",
    "retry": "--resume",
    "list": "--json",
    "delete": "--yes -y",
}


@pytest.mark.parametrize("package", PUBLIC)
def test_each_package_offers_exactly_its_public_names(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(PUBLIC[package].split())
    assert all(callable(getattr(module, name)) for name in module.__all__)


@pytest.mark.parametrize("name", sorted({*COMMANDS, *FLAGS}))
def test_each_command_takes_exactly_its_flags(name):
    words = (word for param in main.get_command(None, name).params for word in param.opts)
    assert {word for word in words if word[0] == "-"} == {*f"{EVERYWHERE} {FLAGS[name]}".split()}
