"""The errors that end a run, and how an error of the user's own code is shown."""

import signal
import traceback
from importlib.util import find_spec
from pathlib import Path


class UsageError(Exception):
    """Bad input, refused before any harm is done. The message names the cause and the remedy."""


class StudyFailed(RuntimeError):
    """The study could not go on, as after ``max_failures`` failed trials in a row."""


class ScriptError(Exception):
    """The user's code failed outside a trial. The message holds its traceback."""


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    from ..storage.secrets import mask

    optuna = find_spec("optuna")
    hpo, library = Path(__file__).parent, Path(str(optuna and optuna.origin)).parent
    ours = (str(hpo), str(hpo.with_name("trials")), str(library), "<frozen ")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    return mask("".join(traceback.format_exception(type(error), error, frames))).rstrip()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"with exit status {code}"
    try:
        return f"by {signal.Signals(-code).name}"
    except ValueError:
        return f"by signal {-code}"
