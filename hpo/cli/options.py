"""The options by which every command finds its study, and the kinds of value that options take."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import click
from click.shell_completion import CompletionItem

from ...observers.formatting import parse_duration
from ..errors import UsageError
from ..study.config import KeepBest, Target
from ..study.locator import StudyLocator

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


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
    def command(**given: Any) -> None:
        if given["storage"]:
            from ..runner.command_line import hide_secrets

            hide_secrets(())
        function(take_locator(given), **given)  # type: ignore[call-arg]

    return with_options(*_OPTIONS)(command)


def take_locator(given: dict[str, Any]) -> StudyLocator:
    """Takes the common options out of ``given``."""
    if given.pop("single_host"):
        os.environ["TRIALYARD_SINGLE_HOST"] = "1"
    if (study := given.pop("study")) == "":
        raise click.BadParameter("a study's name cannot be empty.", param_hint="--study")
    root = given.pop("root").expanduser().absolute()
    return StudyLocator(root=root, storage=given.pop("storage") or None, study=study)


def with_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator for them all."""
    return lambda function: functools.reduce(lambda f, add: add(f), reversed(options), function)


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    """A kind of value whose ``parse`` says in a ``ValueError`` what is wrong."""

    parse: Callable[..., Any]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value)
        except (ValueError, UsageError) as error:
            self.fail(str(error), param, ctx)


class Duration(_Parsed):
    name = "duration"

    def __init__(self, *, least: float = 0.0) -> None:
        self._least = least

    def parse(self, value: Any) -> float:
        if (seconds := parse_duration(str(value))) < self._least:
            raise ValueError(f"{value!r} is too short. Give at least {self._least:g} s.")
        return seconds


class Count(_Parsed):
    """Unlike ``click.IntRange``, it keeps its bounds out of ``--help``."""

    name = "n"

    def __init__(self, least: int = 1, most: int = 2**31 - 1) -> None:
        self._least, self._most = least, most

    def parse(self, value: Any) -> int:
        with suppress(ValueError):
            if self._least <= (number := int(value)) <= self._most:
                return number
        raise ValueError(f"{value!r} is not a whole number from {self._least} to {self._most:,}.")


class NameOrFactory(_Parsed):
    name = "name|file:factory"

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def parse(self, value: Any) -> str | Target:
        if isinstance(value, Target):
            return value
        if value.lower() in self._names:
            return str(value.lower())
        if ":" in value and (target := Target.parse(value)).name:
            return target
        likely = difflib.get_close_matches(value.lower(), self._names, n=1)
        hint = f" Did you mean {likely[0]!r}?" if likely else ""
        raise ValueError(f"{value!r} is none of {', '.join(self._names)} or FILE:FACTORY.{hint}")

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(name) for name in self._names if name.startswith(incomplete)]


class CountOrAll(_Parsed):
    name = "k|all"

    def parse(self, value: Any) -> KeepBest:
        if str(value).lower() == "all":
            return "all"
        if not re.fullmatch(r"[1-9]\d{0,8}", str(value), re.ASCII):
            raise ValueError(f"{value!r} is neither a number from 1 nor 'all'.")
        return int(value)
