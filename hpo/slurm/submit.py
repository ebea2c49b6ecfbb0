"""``trialyard submit`` from start to end: check, write the script, and hand it to sbatch."""

from __future__ import annotations

import os
import secrets
import shlex
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...observers.formatting import escape_controls
from ...storage.queue import slurm_arrays
from ...storage.queue.slurm_arrays import Submission
from ...storage.snapshots import Budget
from ...storage.sql.schema import open_database
from ...storage.sql.url import has_secret, shown
from ..doctor.checks import as_warnings, starting_warnings
from ..doctor.slurm import check_reach_of_jobs
from ..errors import UsageError
from ..study.join import check_writable
from ..study.run_options import RunOptions
from ..study.starting_points import baseline_of, find_earlier
from ..supervisor.gpu_discovery import VARIABLES
from . import commands
from .batch_script import STORAGE_VARIABLE, Batch, log_pattern, render
from .preflight import check_no_password, check_study, scan_script, shared_url
from .resources import Resources, directives, fit_grace, job_name, value_of

LOG_FOLDER = "slurm"
# How to reach the cluster. Slurm's other variables describe the job that we may be inside.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True, kw_only=True)
class Submitted:
    job: str
    study: str
    logs: Path | None
    notes: tuple[str, ...]


class Request:
    """Making one refuses all that can be told without the database or Slurm."""

    def __init__(
        self, run: RunOptions, resources: Resources, setup: tuple[str, ...], idle_seconds: float
    ) -> None:
        resources, run = fit_grace(resources, run)
        self._run, self._resources = run, resources
        self._setup, self._idle_seconds = setup, idle_seconds
        self._url = shared_url(run)
        self._scan = scan_script(run)
        baseline_of(run)
        self._token = secrets.token_hex(6)
        secret = has_secret(self._url)
        self._options = directives(resources, run, self._scan.study, secret=secret)
        check_no_password([*run.arguments, *setup, *self._options])
        own_log = value_of(self._options, "--output")
        self._logs = None if own_log else run.root / LOG_FOLDER

    def script(self) -> str:
        """For a person to submit. Slurm makes no folders, so it names only one that exists."""
        return self._render(
            self._with_logs() if self._logs and self._logs.is_dir() else self._options
        )

    def submit(self) -> Submitted:
        run, study, options = self._run, self._scan.study, self._with_logs()
        script = self._render(options)
        commands.require("sbatch")
        check_writable(self._logs or run.root)
        _check_log_folders(self._options)
        with closing(open_database(self._url)) as database:
            database.check_writable()
            budget = database.read(lambda session: check_study(session, run, self._scan))
            if run.from_study:
                database.read(partial(find_earlier, name=run.from_study, own_name=study))
            # Each job's runner has a connection, and so has the process that watches over it.
            jobs = min(self._resources.jobs, self._resources.at_once or self._resources.jobs)
            checked = starting_warnings(database, run.root, jobs * (run.workers or 1), 2 * jobs - 1)
            name = job_name(self._resources, study)
            job, said = self._sbatch(script, options, name)
            new = Submission(token=self._token, job=job, job_name=name, study_name=study)
            try:
                database.write(lambda session: slurm_arrays.add(session, new), patience=10)
            except BaseException:  # `stop` could not find these jobs.
                commands.cancel(job)
                raise
        notes = (*said.splitlines(), *checked, *self._warnings(budget))
        return Submitted(job=job, study=study, logs=self._logs, notes=notes)

    def hint(self, command: str) -> str:
        words = ["trialyard", command, "--study", self._scan.study]
        if self._run.storage != os.environ.get(STORAGE_VARIABLE):
            words += ["--storage", "URL" if has_secret(self._url) else shown(self._url)]
        return escape_controls(shlex.join(words))

    def _with_logs(self) -> list[str]:
        return self._options + ([f"--output={log_pattern(self._logs)}"] if self._logs else [])

    def _render(self, options: list[str]) -> str:
        batch = Batch(
            directives=tuple(options),
            folder=Path.cwd(),
            setup=self._setup,
            token=self._token,
            study=self._scan.study,
            idle_seconds=self._idle_seconds,
            storage=None if has_secret(self._url) else self._run.storage,
            run=self._run,
        )
        return render(batch)

    def _sbatch(self, script: str, options: list[str], name: str) -> tuple[str, str]:
        folders = [self._logs, *self._logs.parents] if self._logs else []
        made = [folder for folder in folders if not folder.exists()]
        for folder in reversed(made):
            folder.mkdir(exist_ok=True)
        try:
            # A site's SBATCH_ variables outrank the script's lines, but not arguments.
            return commands.sbatch(
                script, options, self._environment(), name=name, token=self._token
            )
        except commands.ControllerSilent as error:
            raise UsageError(
                f"Slurm's controller does not answer.\n{error}\n"
                "It may have taken the job even so: look at `squeue --me` before you submit again."
            ) from None
        except commands.SlurmError as error:
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()
            raise UsageError(
                f"Slurm refused the job.\n{error}\n"
                "`sinfo` lists the partitions and their limits, and --dry-run shows what was asked."
            ) from None

    def _environment(self) -> dict[str, str]:
        kept = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_CLIENT_VARIABLES)
            or not name.startswith(("SLURM_", "GPU_DEVICE_ORDINAL", *VARIABLES))
        }
        return kept | {STORAGE_VARIABLE: str(self._run.storage)}

    def _warnings(self, budget: Budget) -> list[str]:
        run, warnings = self._run, []
        limited = run.trials or run.total_epochs or run.timeout or budget != Budget()
        if self._scan.only_objective and not limited:
            warnings.append(
                "Warning: the study has no --trials, --total-epochs or --timeout. "
                "Its jobs will be requeued until `trialyard stop`."
            )
        return warnings + as_warnings(check_reach_of_jobs(self._url))


def _check_log_folders(options: list[str]) -> None:
    """A job that cannot open its log fails without a word."""
    base = Path(value_of(options, "--chdir") or ".")
    for name in ("--output", "--error"):
        folder = (base / (value_of(options, name) or "log")).parent
        if "%" not in str(folder) and not folder.is_dir():
            raise UsageError(
                f"The folder of sbatch's {name}, {folder}, does not exist. Make it first."
            )
