"""What ``submit`` can know before any job has waited in the queue.

The user's file is read but never run: it may need the job's set-up lines, or a GPU.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy.engine import URL

from ...storage.rows import study_identity, study_rows
from ...storage.snapshots import Budget
from ...storage.sql.connection import Session
from ...storage.sql.url import parse_url, scrub
from ..errors import UsageError
from ..script.objective_checks import check_definition
from ..study.join import check_study_name, needs_direction
from ..study.run_options import RunOptions
from ..study.script_settings import ScriptSettings
from ..study.settings import Settings, check_directions, joined_settings
from ..sweep import is_sweep_file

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


def shared_url(options: RunOptions) -> URL:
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
        if scrub(literal) != literal or _PASSWORD_VARIABLE.search(literal):
            raise UsageError(
                "An argument or a set-up line holds a password, which would be written into the "
                "batch script. Export it before `trialyard submit`: the jobs inherit variables."
            )


def scan_script(options: RunOptions) -> ScriptScan:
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
    return ScriptScan(
        study=name, only_objective=bool(options.target.name) or (defined and not used)
    )


def _scan_sweep(options: RunOptions) -> ScriptScan:
    from ..sweep.sweep_file import read_sweep

    # A job's set-up lines may be what puts the program on the PATH.
    direction = read_sweep(options.target, options.arguments, on_path=False).direction
    name = options.study or options.target.file.stem
    check_study_name(name)
    return ScriptScan(study=name, only_objective=True, directions=(direction,) if direction else ())


def check_study(session: Session, options: RunOptions, scan: ScriptScan) -> Budget:
    """Refuse what each job would. Returns the study's budget so far."""
    name = scan.study
    key = study_identity.find_study(session, name)
    if key is None:
        if scan.only_objective and not (options.directions or scan.directions):
            raise needs_direction(name)
        return Budget()
    if scan.only_objective or options.study:
        script = ScriptSettings(has_study=not scan.only_objective, directions=scan.directions)
        stored = Settings.load(study_rows.system_attrs.get(session, key.study_id))
        if stored:
            joined_settings(name, stored, options, script)
        has = tuple(d.name.lower() for d in study_rows.directions_of(session, key.study_id))
        check_directions(name, has, stored.flags if stored else (), options, script)
    return study_identity.read_budget(session, key)
