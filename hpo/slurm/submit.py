"""``trialyard submit`` from start to end: check, write the script, and hand it to sbatch."""

from __future__ import annotations

import ast
import os
import re
import secrets
import shlex
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sqlalchemy.engine import URL

from ...observers.formatting import escape_controls
from ...storage.files import remove
from ...storage.queue import slurm_arrays
from ...storage.queue.slurm_arrays import Submission
from ...storage.rows import study_rows
from ...storage.secrets import mask
from ...storage.snapshots import Budget
from ...storage.sql.connection import Session
from ...storage.sql.schema import open_database
from ...storage.sql.url import has_secret, parse_url, shown
from ..doctor import as_warnings, check_reach_of_jobs, starting_warnings
from ..errors import UsageError
from ..gpus import VARIABLES
from ..script.objective_checks import check_definition
from ..study.config import (
    RunnerConfig,
    ScriptSettings,
    StudyConfig,
    Target,
    check_directions,
    is_sweep_file,
    joined_settings,
)
from ..study.join import (
    baseline_of,
    check_study_name,
    check_writable,
    find_earlier,
    needs_direction,
)
from ..study.submitted import copy_source
from . import commands
from .batch_script import STORAGE_VARIABLE, Batch, log_pattern, render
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
        self, run: RunnerConfig, resources: Resources, setup: tuple[str, ...], idle_seconds: float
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
        source = run.root / LOG_FOLDER / f"source-{self._token}"
        script = self._render(options, source)
        commands.require("sbatch")
        check_writable(source.parent)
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
            job, said = self._sbatch(script, options, name, source)
            new = Submission(token=self._token, job=job, job_name=name, study_name=study)
            try:
                database.write(lambda session: slurm_arrays.add(session, new), timeout=10)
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

    def _render(self, options: list[str], source: Path | None = None) -> str:
        batch = Batch(
            directives=tuple(options),
            folder=Path.cwd(),
            setup=self._setup,
            token=self._token,
            study=self._scan.study,
            idle_seconds=self._idle_seconds,
            storage=None if has_secret(self._url) else self._run.storage,
            source=source,
            run=self._run,
        )
        return render(batch)

    def _sbatch(self, script: str, options: list[str], name: str, source: Path) -> tuple[str, str]:
        made = [folder for folder in source.parents if not folder.exists()]
        source.parent.mkdir(parents=True, exist_ok=True)
        copy_source(source, self._scan.files, self._scan.roots)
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
            remove(source)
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


_PASSWORD_VARIABLE = re.compile(
    r"\b(PGPASSWORD|MYSQL_PWD)=|^--[\w-]*(password|passwd|secret|db[_-]pass|pwd)(=|$)",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class ScriptScan:
    study: str
    """Its likely name. The first job to join it puts that right."""
    only_objective: bool
    """Whether the file surely says nothing about its study, other than ``directions``."""
    directions: tuple[str, ...] = ()
    """A sweep file's."""
    files: tuple[Path, ...]
    roots: tuple[Path, ...]
    """The jobs run a copy of the files, and of the Python files under the roots."""


def shared_url(options: RunnerConfig) -> URL:
    url = parse_url(options.storage) if options.storage else None
    if url is None or url.get_backend_name() == "sqlite":
        raise UsageError(
            "Jobs on several nodes cannot share SQLite, which is "
            f"{'this' if url else 'the default'} storage. Name a PostgreSQL or MariaDB database "
            "that the nodes can reach: export TRIALYARD_STORAGE=postgresql://USER@HOST/NAME. "
            "`submit` does not read a storage that the script names."
        )
    return url


def check_no_password(typed: Iterable[str]) -> None:
    """A value that the shell will fetch, as in ``PGPASSWORD=$(cat FILE)``, is none."""
    for text in typed:
        literal = re.sub(r"""\w+=["']?\$\S*|\S*:\$\S*""", "", text)
        if mask(literal) != literal or _PASSWORD_VARIABLE.search(literal):
            raise UsageError(
                "An argument or a set-up line holds a password, which would be written into the "
                "batch script. Export it before `trialyard submit`: the jobs inherit variables."
            )


def scan_script(options: RunnerConfig) -> ScriptScan:
    """The user's file is read but never run: it may need the job's set-up lines, or a GPU."""
    file = options.target.file
    if is_sweep_file(file):
        return _scan_sweep(options)
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError, OSError) as error:
        raise UsageError(f"{file.name} cannot be read as Python: {error}. Mend it first.") from None
    if options.target.name:
        check_definition(file, tree, options.target.name)
    nodes = [] if options.target.name else list(ast.walk(tree))
    names = {
        str(keyword.value.value)
        for call in nodes
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("_study")
        for keyword in call.keywords
        if keyword.arg == "study_name" and isinstance(keyword.value, ast.Constant)
    }
    name = options.study or (names.pop() if len(names) == 1 else None) or options.target.stem
    check_study_name(name)
    defined = any(isinstance(n, ast.FunctionDef) and n.name == "objective" for n in nodes)
    used = any(
        (isinstance(n, ast.Name) and n.id == "objective")
        or (isinstance(n, ast.Attribute) and n.attr == "optimize")
        for n in nodes
    )
    targets = (options.target, options.sampler, options.pruner)
    files = tuple(each.file for each in targets if isinstance(each, Target))
    return ScriptScan(
        study=name,
        only_objective=bool(options.target.name) or (defined and not used),
        files=files,
        roots=(*(each.parent for each in files), Path.cwd()),
    )


def _scan_sweep(options: RunnerConfig) -> ScriptScan:
    from ..study.sweep import read_sweep

    # A job's set-up lines may be what puts the program on the PATH.
    sweep = read_sweep(options.target, options.arguments, on_path=False)
    # A module is found by its name, so a copy of it could not be run in its place.
    programs = [] if "-m" in sweep.options.command else sweep.source_files
    name = options.study or options.target.file.stem
    check_study_name(name)
    return ScriptScan(
        study=name,
        only_objective=True,
        directions=(sweep.direction,) if sweep.direction else (),
        files=(options.target.file, *programs),
        roots=tuple(each.parent for each in programs if each.suffix == ".py"),
    )


def check_study(session: Session, options: RunnerConfig, scan: ScriptScan) -> Budget:
    """Refuse what each job would. Returns the study's budget so far."""
    name = scan.study
    key = study_rows.find_study(session, name)
    if key is None:
        if scan.only_objective and not (options.directions or scan.directions):
            raise needs_direction(name)
        return Budget()
    if scan.only_objective or options.study:
        script = ScriptSettings(has_study=not scan.only_objective, directions=scan.directions)
        stored = StudyConfig.load(study_rows.system_attrs.get(session, key.study_id))
        if stored:
            joined_settings(name, stored, options, script)
        has = tuple(d.name.lower() for d in study_rows.directions_of(session, key.study_id))
        check_directions(name, has, stored.flags if stored else (), options, script)
    return study_rows.read_budget(session, key)
