"""The commands that train: ``run``, ``submit``, ``confirm`` and ``replay``."""

from __future__ import annotations

import os
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import click

from ..slurm.batch_script import SlurmOptions
from ..study.config import NO_FILE, RunnerConfig, RunnerFlags, SearchFlags, Target, count
from ..study.locator import StudyLocator
from . import common_options, flags_of, say, with_options

T = TypeVar("T")

_module_option = click.option(
    "-m", "is_module", is_flag=True, help="FILE is a module, PACKAGE.MODULE, as for python -m."
)
_file = click.argument("target", metavar="FILE[:FUNCTION]", type=click.Path())
_optional_file = click.argument(
    "target", metavar="[FILE[:FUNCTION]]", type=click.Path(), required=False
)
_run_options = with_options(_file, _module_option, flags_of(SearchFlags), flags_of(RunnerFlags))
OPTUNAS_NAMES = {"n_trials": "trials", "n_jobs": "workers", "study_name": "study"}


class ScriptCommand(click.Command):
    """Passes on to the script only what stands after ``--``: anything else is a slip."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        try:
            extra = super().parse_args(ctx, args[:end])
        except click.NoSuchOption as error:
            if ours := OPTUNAS_NAMES.get(error.option_name[2:].replace("-", "_")):
                ctx.fail(f"Here, {error.option_name} is called --{ours}.")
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
    """From some or all of the options of ``run``."""
    found = NO_FILE if target is None else Target.parse(target, is_module=given["is_module"])
    return _filled(RunnerConfig, given | vars(locator) | {"target": found})


def _filled(kind: type[T], given: dict[str, Any]) -> T:
    """A field keeps its default, unless it has been given a value."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    return kind(**{name: given[name] for name in names if given.get(name) is not None})


@click.command("run", cls=ScriptCommand)
@_run_options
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


@click.command("submit", cls=ScriptCommand)
@flags_of(SlurmOptions)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and submit nothing.")
@_run_options
@common_options
def submit_command(locator: StudyLocator, /, *, dry_run: bool, **given: Any) -> None:
    """Submit a Slurm job array of runners that join one study.

    It needs PostgreSQL or MariaDB, and a --dir that all the nodes share. A job that is preempted
    or out of time is requeued, and its trials go on from their last checkpoint.

    \b
    Examples:
      trialyard submit train.py --direction minimize --trials 200 --jobs 8 \\
          --partition gpu --gpus-per-job 1 --cpus 8 --mem 32G --time 4h
      trialyard submit train.py --jobs 4 --dry-run > job.sh
    """
    from ..slurm.submit import Request

    request = Request(_filled(SlurmOptions, given), to_options(locator, **given))
    if dry_run:
        click.echo(request.dry_run(), nl=False)
        return
    notes, lines = request.submit()
    say(*notes, err=True)
    say(*lines)


@click.command("confirm", cls=ScriptCommand)
@click.option(
    "--top",
    type=count(1, 100),
    default=3,
    metavar="K",
    help="How many of the best settings to train again.  [default: 3]",
)
@click.option(
    "--seeds",
    type=count(1, 1000),
    default=5,
    help="The fresh seeds for each. Raised later, it trains only the new ones.  [default: 5]",
)
@click.option("--json", "as_json", is_flag=True, help="As JSON: a list, best mean first.")
@with_options(_optional_file, _module_option, flags_of(RunnerFlags))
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
@_optional_file
@click.argument("number", metavar="[TRIAL]", type=count(0), required=False)
@click.option("--pdb", "post_mortem", is_flag=True, help="Open the debugger if the trial raises.")
@click.option("--seed", type=count(0, 2**32 - 1), help="Another seed.  [default: the trial's]")
@_module_option
@flags_of(RunnerFlags, "nproc_per_trial", "gpus_per_trial")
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

    replay(options, given["nproc_per_trial"], number, post_mortem=post_mortem)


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
