"""Recognising a study's database and folders, which a script's set-up must not delete."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from ...storage.sql.sqlite_files import has_our_tables
from ...storage.trial_folders import LOG


def holds_a_study(folder: Path) -> bool:
    for depth in ("", "*/", "*/*/"):
        if any(folder.glob(f"{depth}trial-[0-9]*/{LOG}")):
            return True
        if any(map(is_our_database, folder.glob(f"{depth}*.[ds][bq]*"))):  # .db, .sqlite3
            return True
    return False


def is_our_database(path: Any) -> bool:
    file = Path(re.sub(r"-(wal|shm|journal)$", "", os.fsdecode(path))).absolute()
    return has_our_tables(file)
