"""The kinds of value that options take."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import click
from click.shell_completion import CompletionItem

from ...observers.durations import parse_duration
from ..errors import UsageError
from ..study.run_options import KeepBest, Target

T = TypeVar("T")

if TYPE_CHECKING:
    _ParamType = click.ParamType
else:

    class _ParamType(click.ParamType, Generic[T]):
        """Click's own class takes a type argument only from 8.4 on."""


class Duration(_ParamType[float]):
    name = "duration"

    def __init__(self, *, least: float = 0.0) -> None:
        self._least = least

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if seconds < self._least:
            self.fail(f"{value!r} is too short. Give at least {self._least:g} s.", param, ctx)
        return seconds


class Count(_ParamType[int]):
    """Unlike ``click.IntRange``, it keeps its bounds out of ``--help``."""

    name = "n"

    def __init__(self, least: int = 1, most: int = 2**31 - 1) -> None:
        self._least, self._most = least, most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        with suppress(ValueError):
            if self._least <= (number := int(value)) <= self._most:
                return number
        bounds = f"from {self._least} to {self._most:,}"
        self.fail(f"{value!r} is not a whole number {bounds}.", param, ctx)


class NameOrFactory(_ParamType[str | Target]):
    name = "name|file:factory"

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> str | Target:
        if isinstance(value, Target):
            return value
        if value.lower() in self._names:
            return str(value.lower())
        if ":" in value:
            try:
                if (target := Target.parse(value)).name:
                    return target
            except UsageError as error:
                self.fail(str(error), param, ctx)
        likely = difflib.get_close_matches(value.lower(), self._names, n=1)
        hint = f" Did you mean {likely[0]!r}?" if likely else ""
        self.fail(
            f"{value!r} is none of {', '.join(self._names)} or FILE:FACTORY.{hint}", param, ctx
        )

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(name) for name in self._names if name.startswith(incomplete)]


class CountOrAll(_ParamType[KeepBest]):
    name = "k|all"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> KeepBest:
        if str(value).lower() == "all":
            return "all"
        if not re.fullmatch(r"[1-9]\d{0,8}", str(value), re.ASCII):
            self.fail(f"{value!r} is neither a number from 1 nor 'all'.", param, ctx)
        return int(value)
