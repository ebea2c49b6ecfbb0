"""The commands that train: ``run``, ``confirm`` and ``replay``."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..study.config import NO_FILE, PRUNERS, SAMPLERS, RunnerConfig, Target
from ..study.locator import StudyLocator
from .options import Count, CountOrAll, Duration, NameOrFactory, common_options, with_options

MAX_WORKERS = 1024

nproc_option = click.option(
    "--nproc-per-trial",
    type=Count(1, MAX_WORKERS),
    help="Processes that train each trial together, as under torchrun.  "
    "[default: 1; for confirm and replay, the study's]",
)
gpus_per_trial_option = click.option(
    "--gpus-per-trial",
    type=Count(0, MAX_WORKERS),
    help="GPUs for each trial.  [default: --nproc-per-trial]",
)

module_option = click.option(
    "-m", "is_module", is_flag=True, help="FILE is a module, PACKAGE.MODULE, as for python -m."
)

_OPTIONAL_FILE = click.argument(
    "target", metavar="[FILE[:FUNCTION]]", type=click.Path(), required=False
)
_SEARCH = (
    click.option(
        "--direction",
        "directions",
        type=click.Choice(["minimize", "maximize"], case_sensitive=False),
        multiple=True,
        help="Needed for a new study, unless the script sets it. Repeat it for several objectives.",
    ),
    click.option(
        "--trials",
        type=Count(),
        help="The study's total of complete and pruned trials, across hosts and restarts.",
    ),
    click.option(
        "--total-epochs",
        type=Count(),
        help="The study's total of epochs. No trial starts once they are spent.",
    ),
    click.option(
        "--sampler",
        type=NameOrFactory(SAMPLERS),
        help=f"{', '.join(SAMPLERS)}.  [default: the script's, or curve]",
    ),
    click.option(
        "--pruner",
        type=NameOrFactory(PRUNERS),
        help=f"{', '.join(PRUNERS)}.  [default: the script's, or curve]",
    ),
    click.option(
        "--pause/--no-pause",
        default=None,
        help="Pause trials that fall behind, and go on with those that come to look hopeful. It is "
        "stored with the study.  [default: on for a new study with the curve pruner]",
    ),
    click.option(
        "--max-paused",
        type=Count(0),
        help="The most trials that are paused at once.  [default: 50]",
    ),
    click.option(
        "--from", "from_study", metavar="STUDY", help="Start from an earlier study's best settings."
    ),
    click.option(
        "--baseline",
        multiple=True,
        metavar="NAME=VALUE",
        help="Your present setting: the first trial, never pruned. Repeat it for each parameter.",
    ),
    click.option(
        "--accept-changes",
        is_flag=True,
        help="Join a study whose code, arguments or data have changed: the values still compare.",
    ),
    click.option(
        "--seed",
        type=Count(0, 2**32 - 1),
        help="Seeds the sampler and each trial.  [default: drawn once, and stored]",
    ),
)
_RUNNER = (
    click.option(
        "--timeout",
        type=Duration(),
        help="Start no trial later than this after the first: 90s, 15m, 2h.",
    ),
    click.option(
        "--workers",
        type=Count(1, MAX_WORKERS),
        help="Trials at a time on this host.  [default: a script's n_jobs, or 1; for an objective, "
        "as many as the GPUs fit]",
    ),
    click.option("--gpus", metavar="LIST", help="Such as 0,2, or none.  [default: all visible]"),
    nproc_option,
    gpus_per_trial_option,
    click.option(
        "--keep-best",
        type=CountOrAll(),
        help="Keep the weights of this many of the best trials.  [default: 3]",
    ),
    click.option(
        "--independent",
        is_flag=True,
        help="Keep all workers, even if trials change the same variables or files.",
    ),
    click.option("--isolate", is_flag=True, help="A fresh process for every trial."),
    click.option(
        "--max-failures",
        type=Count(0),
        help="Stop after this many failed trials in a row; 0 never stops.  [default: 10]",
    ),
    click.option("--trial-timeout", type=Duration(), help="Fail a trial that runs for longer."),
    click.option(
        "--lease-timeout",
        type=Duration(least=1),
        help="After this much silence, other hosts take this runner's trials.  [default: 60s]",
    ),
    click.option(
        "--grace",
        type=Duration(least=1),
        help="How long the runner may take to save and leave after a signal.  "
        "[default: 10s; for submit, most of --signal's time]",
    ),
    click.option("--no-wait", is_flag=True, help="Return once other hosts hold the last trials."),
    click.option("--no-progress", is_flag=True, help="Show no progress."),
    click.option("--no-tensorboard", is_flag=True, help="Write no TensorBoard events."),
    click.option("--no-csv", is_flag=True, help="Write no epochs.csv."),
)
_FILE = click.argument("target", metavar="FILE[:FUNCTION]", type=click.Path())
run_options = with_options(_FILE, module_option, *_SEARCH, *_RUNNER)
_OPTUNAS_FLAGS = {"--n-trials": "--trials", "--n-jobs": "--workers", "--study-name": "--study"}


class ScriptCommand(click.Command):
    """Passes on to the script only what stands after ``--``: anything else is a slip."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        try:
            extra = super().parse_args(ctx, args[:end])
        except click.NoSuchOption as error:
            if ours := _OPTUNAS_FLAGS.get(error.option_name.replace("_", "-")):
                ctx.fail(f"Here, {error.option_name} is called {ours}.")
            ctx.fail(f"{error.format_message()} A script's own options go after `--`.")
        if extra and not ctx.resilient_parsing:
            ctx.fail(
                f"Got the unexpected argument {extra[0]!r}. "
                "The script's own arguments go after `--`."
            )
        ctx.params["arguments"] = tuple(args[end + 1 :])
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]


def to_options(locator: StudyLocator, *, target: str | None, **given: Any) -> RunnerConfig:
    """From some or all of ``run_options``. The defaults are ``RunnerConfig``'s."""
    is_module = given.pop("is_module")
    off = {name for name in ("progress", "tensorboard", "csv") if given.pop(f"no_{name}", False)}
    return RunnerConfig(
        target=NO_FILE if target is None else Target.parse(target, is_module=is_module),
        root=locator.root,
        storage=locator.storage,
        study=locator.study,
        wait=not given.pop("no_wait", False),
        switched_off=frozenset(off),
        **{name: value for name, value in given.items() if value is not None},
    )


@click.command("run", cls=ScriptCommand)
@run_options
@common_options
def run_command(locator: StudyLocator, /, **given: Any) -> None:
    """Run a study, or join it, or go on with it.

    FILE is an Optuna script, whose every optimize is taken over, or a file with a function
    named objective. FILE:FUNCTION imports that function instead of running the file. A .yaml
    file is a sweep file, which describes any command and its parameters.

    \b
    Examples:
      trialyard run train.py --direction minimize --trials 50 --workers 2
      trialyard run optuna_script.py --workers 8 -- --data ./images
      trialyard run train.py:small --direction maximize --timeout 2h
      trialyard run -m project.tune --workers 4
    """
    options = to_options(locator, **given)
    _fix_hash_seed()

    from ..runner.jobs import RunnerJob
    from ..runner.main import run
    from ..script.command import main
    from ..study.run_record import run_key

    sys.exit(run(RunnerJob(replace(options, run_key=run_key(options))), main))


@click.command("confirm", cls=ScriptCommand)
@click.option(
    "--top",
    type=Count(1, 100),
    default=3,
    metavar="K",
    help="How many of the best settings to train again.  [default: 3]",
)
@click.option(
    "--seeds",
    type=Count(1, 1000),
    default=5,
    help="The fresh seeds for each. Raised later, it trains only the new ones.  [default: 5]",
)
@click.option("--json", "as_json", is_flag=True, help="As JSON: a list, best mean first.")
@with_options(_OPTIONAL_FILE, module_option, *_RUNNER)
@common_options
def confirm_command(
    locator: StudyLocator, /, *, top: int, seeds: int, as_json: bool, **given: Any
) -> None:
    """Check the winner for luck: train the best settings again, on fresh seeds.

    Every setting gets the same seeds, and none is pruned. The study's own trials and their files
    stay as they are. If it is interrupted, the same command goes on. Without FILE it runs the
    source that the study has stored, and without ARGS it takes the study's own.

    \b
    Examples:
      trialyard confirm
      trialyard confirm --top 4 --seeds 10 --workers 4
      trialyard confirm train.py -- --epochs 100
    """
    options = to_options(locator, **given)
    _fix_hash_seed()

    from ..runner.jobs import ConfirmJob
    from ..runner.main import run
    from ..script.command import main
    from ..study.run_record import as_it_ran

    options, set_up = as_it_ran(options, given["nproc_per_trial"])
    sys.exit(run(ConfirmJob(options, set_up, top=top, seeds=seeds, as_json=as_json), main))


@click.command("replay", cls=ScriptCommand)
@_OPTIONAL_FILE
@click.argument("number", metavar="[TRIAL]", type=Count(0), required=False)
@click.option("--pdb", "post_mortem", is_flag=True, help="Open the debugger if the trial raises.")
@click.option("--seed", type=Count(0, 2**32 - 1), help="Another seed.  [default: the trial's]")
@module_option
@nproc_option
@gpus_per_trial_option
@common_options
def replay_command(
    locator: StudyLocator,
    /,
    target: str | None,
    number: int | None,
    post_mortem: bool,
    **given: Any,
) -> None:
    """Train a trial again, here and outside its study.

    It gets its own seed and parameters, and a new folder. The default is the best trial. It runs
    in this process, so breakpoint() and debuggers work. Without FILE it runs the source that the
    study has stored, and without ARGS it takes the study's own.

    \b
    Examples:
      trialyard replay
      trialyard replay 21 --seed 7
      trialyard replay train.py 21 --pdb
      python -m pdb -m trialyard replay train.py 21
    """
    if number is None and target and target.isdecimal():
        number, target = int(target), None
    _fix_hash_seed(keeps_debugger=True)
    options = to_options(locator, target=target, **given)

    from ..script.replay import replay
    from ..study.run_record import as_it_ran

    replay(*as_it_ran(options, given["nproc_per_trial"]), number, post_mortem=post_mortem)


def _fix_hash_seed(*, keeps_debugger: bool = False) -> None:
    """Start again, so that a set of strings has the same order whenever the set-up is repeated."""
    is_random = os.environ.get("PYTHONHASHSEED", "random") == "random"
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    is_command = Path(sys.argv[0]).name == "trialyard" or module == "trialyard.__main__"
    is_debugged = "pdb" in sys.orig_argv[:3] or (keeps_debugger and sys.gettrace())
    if is_command and is_random and sys.flags.hash_randomization and not is_debugged:
        own = len(sys.orig_argv) - len(sys.argv)  # The words before ours are Python's.
        flags = [word for word in sys.orig_argv[1:own] if word not in ("-E", "-I")]
        words = [sys.executable, "-P", *flags, *sys.orig_argv[own:]]
        os.execve(sys.executable, words, os.environ | {"PYTHONHASHSEED": "0"})
