"""Sweep files: a command and its parameters, in YAML."""

from pathlib import Path


def is_sweep_file(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")
