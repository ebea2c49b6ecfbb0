"""The commands for clusters and their hosts: ``submit`` and ``doctor``."""

from __future__ import annotations

import json
import re
import shutil
import sys
import textwrap
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

from ...observers.formatting import escape_controls, parse_duration
from ..errors import UsageError
from ..slurm.batch_script import IDLE_SECONDS
from ..slurm.commands import parse_time
from ..slurm.resources import Resources
from ..study.locator import StudyLocator
from .options import Count, Duration, common_options
from .run import ScriptCommand, run_options, to_options

if TYPE_CHECKING:
    from ..doctor import Finding

_COUNT = Count(most=1_000_000)
_SBATCHS_OWN = ("partition", "account", "qos", "cpus_per_task", "mem", "gres")


def _time(text: str) -> float:
    """Slurm's forms come first, so a bare number is minutes here."""
    seconds = parse_time(text)
    if seconds == 0:
        raise ValueError("a job needs some time. Leave the option out for the partition's limit.")
    try:
        return seconds or parse_duration(text)
    except ValueError:
        raise ValueError(f"{text!r} is no time limit. Write 90m, 4h, 4:00:00 or 1-12.") from None


def _signal(text: str) -> tuple[str | None, float | None]:
    if text.lower() == "none":
        return None, None
    match = re.fullmatch(r"(?:B:)?(?:(?:SIG)?(USR[12])(?:@|$))?([\d.].*)?", text, re.IGNORECASE)
    if not (match and text):
        raise ValueError(f"{text!r} is no warning. Write 2m, USR1@120, USR2@2m or none.")
    return (match[1] or "USR1").upper(), parse_duration(match[2]) if match[2] else None


@click.command("submit", cls=ScriptCommand)
@click.option("--jobs", type=_COUNT, default=1, metavar="N", help="Runners.  [default: 1]")
@click.option("--at-once", type=_COUNT, metavar="N", help="The most jobs that run together.")
@click.option("--partition", "-p", metavar="NAME", help="Slurm's partition.")
@click.option("--account", "-A", metavar="NAME", help="The account to charge.")
@click.option("--qos", metavar="NAME", help="Slurm's quality of service.")
@click.option(
    "--time",
    "-t",
    "time_seconds",
    type=_time,
    metavar="LIMIT",
    help="For each job: 4h, or as for sbatch. A job that reaches it is requeued.",
)
@click.option(
    "--cpus-per-task",
    "--cpus",
    "-c",
    type=_COUNT,
    metavar="N",
    help="CPUs for each job.  [default: --workers]",
)
@click.option("--mem", metavar="SIZE", help="Memory for each job, such as 16G.")
@click.option("--gpus-per-job", metavar="[TYPE:]N", help="GPUs for each job, such as 2 or a100:2.")
@click.option("--gres", metavar="LIST", help="Slurm's generic resources.")
@click.option("--job-name", "-J", metavar="NAME", help="[default: trialyard-STUDY]")
@click.option(
    "--signal",
    "warning",
    type=_signal,
    default="USR1",
    metavar="[USR1|USR2@]DURATION|none",
    help="How long before its time limit a job is warned, and leaves.  [default: USR1@60s]",
)
@click.option(
    "--idle-timeout",
    type=Duration(),
    default=IDLE_SECONDS,
    help="A job that has had no trial for this long gives its node up.  [default: 30s]",
)
@click.option(
    "--sbatch",
    "extra",
    multiple=True,
    metavar="OPTION",
    help="Any other option of sbatch, as in --sbatch=--constraint=a100. Repeat it.",
)
@click.option(
    "--setup",
    multiple=True,
    metavar="LINE",
    help="A line of bash that each job runs first, such as 'module load cuda'. Repeat it.",
)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and submit nothing.")
@run_options
@common_options
def submit_command(
    locator: StudyLocator,
    /,
    *,
    warning: tuple[str | None, float | None],
    gpus_per_job: str | None,
    idle_timeout: float,
    setup: tuple[str, ...],
    dry_run: bool,
    **given: Any,
) -> None:
    """Submit a Slurm job array of runners that join one study.

    It needs PostgreSQL or MariaDB, and a --dir that all the nodes share. A job that is preempted
    or out of time is requeued, and its trials go on from their last checkpoint.

    \b
    Examples:
      trialyard submit train.py --direction minimize --trials 200 --jobs 8 \\
          --partition gpu --gpus-per-job 1 --cpus 8 --mem 32G --time 4h
      trialyard submit train.py --jobs 4 --dry-run > job.sh
    """
    named = {name.replace("_", "-"): given.pop(name) for name in _SBATCHS_OWN}
    if gpus_per_job is not None:
        if not re.fullmatch(r"([\w.-]+:)?[1-9]\d*", gpus_per_job, re.ASCII):
            raise UsageError(f"--gpus-per-job {gpus_per_job!r} is no count. Write 2, or a100:2.")
        named["gres"] = ",".join(filter(None, [f"gpu:{gpus_per_job}", named["gres"]]))
    resources = Resources(
        **{n: given.pop(n) for n in ("jobs", "at_once", "job_name", "time_seconds", "extra")},
        signal=warning[0],
        warning_seconds=warning[1],
        named=named,
    )
    options = to_options(locator, **given)

    from ..slurm.submit import Request

    request = Request(options, resources, setup, idle_timeout if options.wait else 0.0)
    if dry_run:
        click.echo(request.script(), nl=False)
        return
    done = request.submit()
    for note in done.notes:
        click.echo(escape_controls(note), err=True)
    jobs = f"{resources.jobs} job{'s' * (resources.jobs > 1)}"
    click.echo(f"Submitted array {done.job}: {jobs} for study {done.study!r}.")
    if done.logs:
        click.echo(escape_controls(f"Logs: {done.logs}/{done.job}_*.log"))
    click.echo(f"\nOnce a job has started:\n  {request.hint('status')} --watch")
    click.echo(f"To stop them:\n  {request.hint('stop')}")


_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}
_INDENT = " " * len("warning  connections  ")


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="As JSON: a list of findings.")
@common_options
def doctor_command(locator: StudyLocator, /, *, as_json: bool) -> None:
    """Check what a long study will depend on: versions, GPUs, the database, --dir and Slurm.

    It changes nothing. Each warning and failure comes with its remedy, and a failure makes the
    exit status 1.

    \b
    Examples:
      trialyard doctor
      trialyard doctor --dir /shared/runs --json
    """
    from ...storage.secrets import mask
    from ..doctor import Level, all_checks

    findings = []
    for finding in all_checks(locator):
        findings.append(replace(finding, message=mask(finding.message)))
        if not as_json:
            click.echo(_line(findings[-1]))
    if as_json:
        click.echo(json.dumps(list(map(asdict, findings)), indent=2))
    sys.exit(int(any(finding.status is Level.FAILURE for finding in findings)))


def _line(finding: Finding) -> str:
    text = escape_controls(finding.message)
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - len(_INDENT), 30)
        lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        text = f"\n{_INDENT}".join(lines)
    status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
    return f"{status}  {finding.check:<11}  {text}"
