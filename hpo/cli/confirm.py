"""``trialyard confirm``."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..study.locator import StudyLocator
from .common_options import common_options
from .param_types import Count
from .run import ScriptCommand, runner_options, to_options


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
    metavar="N",
    help="The fresh seeds for each. Raised later, it trains only the new ones.  [default: 5]",
)
@click.option("--json", "as_json", is_flag=True, help="As JSON: a list, best mean first.")
@runner_options
@common_options
def command(locator: StudyLocator, /, *, top: int, seeds: int, as_json: bool, **given: Any) -> None:
    """Check the winner for luck: train the best settings again, on fresh seeds.

    Every setting gets the same seeds, and none is pruned. The study's own trials stay as they are.
    If it is interrupted, the same command goes on.

    \b
    Examples:
      trialyard confirm train.py
      trialyard confirm train.py --top 4 --seeds 10 --workers 4 -- --data ./images
    """
    options = to_options(locator, **given)

    from ..confirm.job import ConfirmJob
    from ..supervisor.main import run

    sys.exit(run(ConfirmJob(options, top=top, seeds=seeds, as_json=as_json)))
