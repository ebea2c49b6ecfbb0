"""The options that every command takes: where the studies are, and which one is meant."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import click

from ..study.locator import StudyLocator

P = ParamSpec("P")


def _complete_study(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    with suppress(Exception):  # Completion has nowhere to show an error.
        root = ctx.params.get("root") or Path("runs")
        locator = StudyLocator(root=root.absolute(), storage=ctx.params.get("storage"))
        return [name for name in locator.study_names() if name.startswith(incomplete)]
    return []


_OPTIONS = (
    click.option(
        "--dir",
        "root",
        type=click.Path(path_type=Path),
        default="runs",
        show_default=True,
        metavar="DIR",
        help="The folder of the trials' files.",
    ),
    click.option(
        "--storage",
        envvar="TRIALYARD_STORAGE",
        metavar="URL",
        help="The database. With a password, set TRIALYARD_STORAGE instead.  "
        "[default: SQLite in DIR/studies.db]",
    ),
    click.option(
        "--study",
        metavar="NAME",
        shell_complete=_complete_study,
        help="The study.  [default: the only one; for run, the script's or the file's name]",
    ),
    click.option(
        "--single-host",
        is_flag=True,
        help="Allow SQLite on a network file system, which only this host uses.",
    ),
)


def common_options(function: Callable[Concatenate[StudyLocator, P], None]) -> Callable[..., None]:
    """Adds ``--dir``, ``--storage`` and ``--study``, and passes them on as one ``StudyLocator``."""

    @functools.wraps(function)
    def command(
        root: Path, storage: str | None, study: str | None, single_host: bool, **others: Any
    ) -> None:
        if single_host:
            os.environ["TRIALYARD_SINGLE_HOST"] = "1"
        if study == "":
            raise click.BadParameter("a study's name cannot be empty.", param_hint="--study")
        locator = StudyLocator(
            root=root.expanduser().absolute(), storage=storage or None, study=study
        )
        function(locator, **others)  # type: ignore[call-arg]

    decorated: Callable[..., None] = command
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
