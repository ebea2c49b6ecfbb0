"""``trialyard submit`` from start to end: check, write the script, and hand it to sbatch."""

import ast
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from ...observers.formatting import counted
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
from ..script.loader import check_definition
from ..study import join
from ..study.config import RunnerConfig, ScriptSettings, StudyConfig, Target, is_sweep_file
from ..study.copies import InPlace, copy_source, source_or_empty
from ..study.enqueue import baseline_of, find_earlier
from ..study.source import code_of_files
from . import commands
from .batch_script import STORAGE_VARIABLE, BatchScript, SlurmOptions

# How to reach the cluster. Slurm's other variables describe the job that we may be inside.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
_JOB_VARIABLES = ("SLURM_", "GPU_DEVICE_ORDINAL", *VARIABLES)
_PASSWORD = re.compile(
    r"(?i)\b(PGPASSWORD|MYSQL_PWD)=|^--[\w-]*(password|passwd|secret|db[_-]pass|pwd)(=|$)"
)
_STARTING = re.compile(r"subprocess|os\.(system|popen)|run_command|run_path")
_PROGRAM = re.compile(r"""["'](?:(?:python\S*|sh|bash) )?([\w./-]{1,200}\.(?:py|sh))["' ]""")
_SETTINGS = re.compile(r"(?i)conf|cfg|setting")
_READING = re.compile(r"load|read|open\(|default")
_WRITING = re.compile(r"""dump|save|write|["'][wa]b?["']""")
_RESULTS = re.compile(r"(?i)best|result|out")


class Request:
    """Making one refuses all that can be told without the database or Slurm."""

    def __init__(self, slurm: SlurmOptions, run: RunnerConfig) -> None:
        url = parse_url(run.storage) if run.storage else None
        if url is None or url.get_backend_name() == "sqlite":
            raise UsageError(
                "Jobs on several nodes cannot share SQLite, which is "
                f"{'this' if url else 'the default'} storage. Name a PostgreSQL or MariaDB "
                "database that the nodes can reach: export "
                "TRIALYARD_STORAGE=postgresql://USER@HOST/NAME. "
                "`submit` does not read a storage that the script names."
            )
        self._run, self._url, self._folder = run, url, run.root / "slurm"
        self._file = _scan_sweep(run) if is_sweep_file(run.target.file) else _scan(run)
        self._study = run.study or self._file.study
        join.check_study_name(self._study)
        baseline_of(run)
        self._script = BatchScript(slurm, run, self._study, has_secret(url))
        self._keeps_logs = not self._script.value_of("--output")
        for text in (*run.arguments, *slurm.setup, *self._script.options):
            # A value that the shell will fetch, as in PGPASSWORD=$(cat FILE), is no password.
            literal = re.sub(r"""\w+=["']?\$\S*|\S*:\$\S*""", "", text)
            if mask(literal) != literal or _PASSWORD.search(literal):
                raise UsageError(
                    "An argument or a set-up line holds a password, which would be written into "
                    "the batch script. Export it before `trialyard submit`: the jobs inherit "
                    "variables."
                )

    def dry_run(self) -> str:
        """For a person to submit. Slurm makes no folders, so it names only one that exists."""
        if self._keeps_logs and self._folder.is_dir():
            self._script.keep_logs_in(self._folder)
        return self._script.text()

    def submit(self) -> tuple[list[str], list[str]]:
        """Returns the notes and warnings, and the lines that say what was done."""
        run, script, slurm = self._run, self._script, self._script.slurm
        commands.require("sbatch")
        join.check_writable(self._folder)
        for name in ("--output", "--error"):  # A job that cannot open its log fails without a word.
            folder = Path(script.value_of("--chdir") or ".", script.value_of(name) or "log").parent
            if "%" not in str(folder) and not folder.is_dir():
                raise UsageError(
                    f"The folder of sbatch's {name}, {folder}, does not exist. Make it first."
                )
        if self._keeps_logs:
            script.keep_logs_in(self._folder)
        with closing(open_database(self._url)) as database:
            database.check_writable()
            budget = database.read(self._check_study)
            # Each job's runner has a connection, and so has the process that watches over it.
            jobs = min(slurm.jobs, slurm.at_once or slurm.jobs)
            notes = starting_warnings(database, run.root, jobs * (run.workers or 1), 2 * jobs - 1)
            job, said = self._sbatch()
            new = Submission(
                token=script.token, job=job, job_name=script.job_name, study_name=self._study
            )
            try:
                database.write(lambda session: slurm_arrays.add(session, new), timeout=10)
            except BaseException:  # `stop` could not find these jobs.
                commands.call("scancel", job)
                raise
        limits = (run.trials, run.total_epochs, run.timeout, budget.trials, budget.epochs)
        if self._file.only_objective and not any(limits):
            notes.append(
                "Warning: the study has no --trials, --total-epochs or --timeout. "
                "Its jobs will be requeued until `trialyard stop`."
            )
        where = ["--study", self._study]
        if run.storage != os.environ.get(STORAGE_VARIABLE):
            where += ["--storage", "URL" if script.has_secret else shown(self._url)]
        return [*said.splitlines(), *notes, *as_warnings(check_reach_of_jobs(self._url))], [
            f"Submitted array {job}: {counted(slurm.jobs, 'job')} for study {self._study!r}.",
            *([f"Logs: {self._folder}/{job}_*.log"] if self._keeps_logs else []),
            "",
            "Once a job has started:",
            f"  trialyard status {shlex.join(where)} --watch",
            "To stop them:",
            f"  trialyard stop {shlex.join(where)}",
        ]

    def _check_study(self, session: Session) -> Budget:
        """Refuse what each job would. Returns the study's budget so far."""
        run, name, file = self._run, self._study, self._file
        key = study_rows.find_study(session, name)
        if key is None and file.only_objective and not (run.directions or file.directions):
            raise join.needs_direction(name)
        if key and (file.only_objective or run.study):
            script = ScriptSettings(has_study=not file.only_objective, directions=file.directions)
            if stored := StudyConfig.load(study_rows.system_attrs.get(session, key.study_id)):
                join.joined_settings(name, stored, run, script)
            join.checked_directions(session, key, run, script)
        if run.from_study:
            find_earlier(session, name=run.from_study, own_name=name)
        return study_rows.read_budget(session, key) if key else Budget()

    def _sbatch(self) -> tuple[str, str]:
        script, source = self._script, self._folder / f"source-{self._script.token}"
        text, made = script.text(source), [each for each in source.parents if not each.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        copy_source(source, self._file.files, self._file.roots, self._file.in_place)
        env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_CLIENT_VARIABLES) or not name.startswith(_JOB_VARIABLES)
        } | {STORAGE_VARIABLE: str(self._run.storage)}
        try:
            # A site's SBATCH_ variables outrank the script's lines, but not arguments.
            return commands.sbatch(
                text, script.options, env, name=script.job_name, token=script.token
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


class _Scan(NamedTuple):
    """What the user's file says. It is never run: it may need the job's set-up lines, or a GPU."""

    study: str
    """Its likely name. The first job to join it puts that right."""
    only_objective: bool
    """Whether the file surely says nothing about its study, other than ``directions``."""
    files: Sequence[Path]
    roots: Sequence[Path]
    """The jobs run a copy of the files, and of the Python files under the roots."""
    in_place: InPlace
    directions: tuple[str, ...] = ()


def _scan(run: RunnerConfig) -> _Scan:
    file, function = run.target.file, run.target.name
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError, OSError) as error:
        raise UsageError(f"{file.name} cannot be read as Python: {error}. Mend it first.") from None
    if function:
        check_definition(file, tree, function)
    names, defines, uses = set(), bool(function), False
    for node in () if function else ast.walk(tree):
        match node:
            case ast.FunctionDef(name="objective"):
                defines = True
            case ast.Name(id="objective") | ast.Attribute(attr="optimize"):
                uses = True
            case ast.Call() if ast.unparse(node.func).endswith("_study"):
                given = (each.value for each in node.keywords if each.arg == "study_name")
                names |= {str(each.value) for each in given if isinstance(each, ast.Constant)}
    files = [t.file for t in (run.target, run.sampler, run.pruner) if isinstance(t, Target)]
    name = (len(names) == 1 and names.pop()) or run.target.stem
    code = _with_imports([file])
    in_place = InPlace(_settings_of(code, run.arguments), _with_imports(_programs_run_by(code)))
    roots = [*(each.parent for each in files), Path.cwd()]
    return _Scan(name, defines and not uses, files, roots, in_place)


def _with_imports(files: Sequence[Path]) -> list[Path]:
    return list(code_of_files(list(files)).paths.values())


def _lines_of(code: Sequence[Path]) -> list[str]:
    """Without comments and docstrings."""
    text = "\n".join(source_or_empty(file).decode(errors="replace") for file in code)
    return re.sub(r'''(?ms)#.*?$|^\s*""".*?"""''', "", text).splitlines()


def _programs_run_by(code: Sequence[Path]) -> list[Path]:
    """Those that a string names alone or as a command, if the code starts any."""
    lines = _lines_of(code)
    others = (line for line in lines if not re.search("print|copy|log", line))
    names = _PROGRAM.findall("\n".join(others)) if any(map(_STARTING.search, lines)) else []
    found = (root / name for name in names for root in (Path.cwd(), code[0].parent))
    return [each for each in found if each.is_file() and each not in code]


def _settings_of(code: Sequence[Path], words: Sequence[str]) -> list[Path]:
    """The files of settings that it surely reads. Any other may be one that a job writes."""
    from ..study.sweep import settings_named_in, with_inherited

    def is_read(file: Path) -> bool:
        own = "\n".join(line for line in lines if file.name in line)  # Hydra's have none.
        is_input = not own or _READING.search(own) or _SETTINGS.search(file.stem)
        return bool(is_input) and not (_WRITING.search(own) or _RESULTS.search(file.name))

    def is_settings(name: str) -> bool:
        is_json = name.endswith(".json") and _SETTINGS.search(name)
        return bool(is_json) or name.endswith((".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin"))

    lines, given = _lines_of(code), (word.rpartition("=")[2] for word in words)
    quoted = re.findall(r"""["']([\w./-]{1,200}\.json)["']""", "\n".join(lines))
    named = [*settings_named_in(code, Path.cwd(), [*words]), *filter(is_settings, quoted)]
    # Those that the command names take the place of the program's default.
    found = (Path(each).absolute() for each in list(filter(is_settings, given)) or named)
    return list(filter(is_read, with_inherited(found, Path.cwd())))


def _scan_sweep(run: RunnerConfig) -> _Scan:
    from ..study.sweep import read_sweep

    # A job's set-up lines may be what puts the program on the PATH.
    file, sweep = run.target.file, read_sweep(run.target, run.arguments, on_path=False)
    code, command = _with_imports(sweep.source_files), sweep.options.command
    settings = [each for each in _settings_of(code, command) if each not in code]
    directions = (sweep.direction,) if sweep.direction else ()
    if sweep.runs_in_place:
        return _Scan(file.stem, True, [file], [], InPlace(trials=code + settings), directions)
    roots = [each.parent for each in code if each.suffix == ".py"]
    return _Scan(file.stem, True, [file, *code], roots, InPlace(trials=settings), directions)
