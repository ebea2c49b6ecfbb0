"""The database and the trial folders."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .optuna_storage import Storage

__all__ = ["Storage"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On first use: the training loop and `--help` need neither SQLAlchemy nor a database.
        if name == "Storage":
            from .optuna_storage import Storage

            return Storage
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
