"""``best --out``: a folder from which somebody else can use a trial, and train it again.

::

    README.md, trial.json
    train.py ...          the study's source, as this trial ran it
    runs/                 a copy of the study in SQLite, with this trial's folder only

With a study of its own, the folder needs no special command: ``replay`` and ``load_best`` work in
it as they do beside the original.
"""

import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from ...storage import Storage, attrs
from ...storage.secrets import MASK, is_known_in, mask, mask_file, remember_arguments
from ...storage.sql.url import sqlite_url
from ...storage.trial_folders import LOG, PREFIX
from ..effects.files import last_written_by
from ..errors import UsageError
from ..study.config import is_sweep_file
from ..study.copies import FOLDER, stored_command
from ..study.locator import DATABASE_FILE, StudyLocator
from ..study.run_record import RecordedCall
from ..study.source import stored_code
from .results import check_weights, finite, result_of

ROOT = "runs"


def write_bundle(locator: StudyLocator, trial: FrozenTrial, target: Path) -> str:
    """Only its owner can read it. Returns sentences on what it holds that may be private."""
    if trial.state is not TrialState.COMPLETE:
        raise UsageError(f"Trial {trial.number} is not complete. Choose one that `best` lists.")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    umask = os.umask(0o077)
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UsageError(f"{target} exists already. Give --out a new or empty folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".bundle-", dir=target.parent) as draft:
            notes = list(_files_elsewhere(locator, trial))
            has_source = _fill(Path(draft, "new"), locator, trial, notes)
            notes += _mask_own_files(Path(draft, "new"))
            Path(draft, "new").replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {target}. {error}") from None
    finally:
        os.umask(umask)
    if has_source:
        return " ".join(["It holds the study's source, so only you can read it.", *notes])
    return " ".join(
        ["It lacks the source, of which the study has no copy that you can read.", *notes]
    )


def _files_elsewhere(locator: StudyLocator, trial: FrozenTrial) -> Iterator[str]:
    """They are only named, since another study may have overwritten them."""
    own = locator.settings and locator.within_root(locator.settings.folder)
    if own and (paths := last_written_by(own, trial.number)):
        names = ", ".join(map(os.path.relpath, paths[:5])) + ", ..." * (len(paths) > 5)
        yield f"The trial also wrote {names}, which this folder does not hold."


def _mask_own_files(folder: Path) -> Iterator[str]:
    """A program may have saved its arguments. Yields a sentence for each file that has a secret."""
    for file in sorted(folder.glob(f"{ROOT}/*/trial-*/**/*")):
        if file.is_file() and is_known_in(file):
            with file.open("rb") as opened:
                is_text = b"\0" not in opened.read(1 << 16)
            if is_text:
                mask_file(file)
            yield f"A secret from the arguments {'was masked' if is_text else 'is'} in {file.name}."


def _fill(folder: Path, locator: StudyLocator, trial: FrozenTrial, notes: list[str]) -> bool:
    result, name, root = result_of(locator, trial), locator.key.name, folder / ROOT
    root.mkdir(parents=True)
    for weights in filter(None, (each.checkpoint for each in (result, *result.folds))):
        check_weights(weights, trial.number)
    if result.dir and result.dir.is_dir():
        own = root / result.dir.relative_to(locator.root)
        shutil.copytree(result.dir, own, ignore=partial(_left_out, result.dir))
    code = stored_code(locator.opened.get_study_system_attrs(locator.key.study_id)) or {}
    version = trial.system_attrs.get(attrs.CODE_VERSION)
    command = _copy_source(folder, locator, version)
    if not (is_latest := version in (None, code.get("number"))):
        later = "packages" if command.get("number") == version else "arguments and the packages"
        notes = [
            *notes,
            f"The source is version {version} of the study's code, which this trial ran. The "
            f"{later} are those of version {code.get('number')}.",
        ]
    # A script's earlier calls of `optimize` get their studies back when it is replayed.
    calls = [RecordedCall(**call) for call in command.get("calls", ())][:-1]
    with closing(Storage(sqlite_url(root / DATABASE_FILE))) as copy:
        for study in dict.fromkeys([*(call.study for call in calls), name]):
            _copy_study(study, locator.opened, copy)
        handed = [trial.number, copy.get_n_trials(study_id := copy.get_study_id_from_name(name))]
        copy.set_study_system_attr(study_id, attrs.HANDED_OVER, handed)
    for call in calls:
        if call.variables_file(locator.root).exists():
            call.variables_file(root).parent.mkdir(exist_ok=True)
            shutil.copyfile(call.variables_file(locator.root), call.variables_file(root))

    def within(path: Path | None) -> Path | None:
        return path and ROOT / path.relative_to(locator.root)

    facts = {
        **{"version": 1, "study": name, "number": trial.number, "value": result.value},
        **{"params": result.params, "seed": result.seed, "dir": within(result.dir)},
        "checkpoint": within(result.checkpoint),
        "folds": [{"value": f.value, "checkpoint": within(f.checkpoint)} for f in result.folds],
        **{"code_version": version, "git": code.get("git") if is_latest else None},
        "packages": {"trialyard": metadata.version("trialyard"), **code.get("packages", {})},
    }
    (folder / "trial.json").write_text(json.dumps(finite(facts), indent=2) + "\n")
    readme = _readme(facts, command, notes)
    (folder / "README.md").write_text(readme, encoding="utf-8", errors="backslashreplace")
    return bool(command)


def _copy_study(name: str, source: Storage, target: Storage) -> None:
    """With secrets masked in the user's attributes, where many scripts put their arguments."""
    optuna.copy_study(
        from_study_name=name, from_storage=source, to_storage=(staged := InMemoryStorage())
    )
    study = optuna.load_study(study_name=name, storage=staged)
    for key, value in _masked(study.user_attrs).items():
        study.set_user_attr(key, value)
    for trial in study.get_trials(deepcopy=False):
        trial.user_attrs = trial.user_attrs | _masked(attrs.users_own(trial.user_attrs))
    optuna.copy_study(from_study_name=name, from_storage=staged, to_storage=target)


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return mask(value) if isinstance(value, str) else value


def _left_out(trial_folder: Path, folder: str, names: list[str]) -> list[str]:
    """A link out of the folder leads to a sweep's data, and the log may repeat an argument."""
    targets = {name: Path(folder, name).resolve() for name in names}
    own = trial_folder.resolve()
    links = [n for n, to in targets.items() if not (to.is_relative_to(own) and to.exists())]
    return links + [name for name in names if name == LOG or name.startswith(PREFIX)]


def _copy_source(folder: Path, locator: StudyLocator, version: int | None) -> dict[str, Any]:
    """Returns the study's command, with paths from ``folder``. It is empty without the source."""
    own = locator.settings and locator.within_root(locator.settings.folder)
    if not (own and version and (command := stored_command(own, version))):
        return {}
    stored, originals = own / FOLDER / str(version), command["paths"]
    places = {}
    for file in filter(Path.is_file, stored.rglob("*")):
        place = file.relative_to(stored)
        original = Path(originals.get(place.as_posix(), place))
        # Python finds a module by its name, and a sweep's command finds a file by its path.
        if is_sweep_file(Path(command["file"])) and original.is_relative_to(command["cwd"]):
            place = original.relative_to(command["cwd"])
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / place)
        if file.read_bytes().startswith((b"#!", b"\x7fELF")):  # A sweep may run it directly.
            (folder / place).chmod(0o700)
        places[str(original)] = place.as_posix()
    if command["file"] not in places:
        return {}
    remember_arguments(command["arguments"])
    command |= {"file": places[command["file"]], "cwd": ".", "paths": {}, "copies": {}}
    command["arguments"] = list(map(mask, command["arguments"]))
    file = folder / ROOT / own.relative_to(locator.root) / FOLDER / "command.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(command))
    return command


def _readme(facts: dict[str, Any], command: dict[str, Any], on_files: list[str]) -> str:
    number, study = facts["number"], facts["study"]
    words = ["trialyard", "replay", *([] if command else ["FILE"]), str(number), f"--study={study}"]
    words += [f"--storage=sqlite:///{ROOT}/{DATABASE_FILE}"]
    words += ["--", *command["arguments"]] if command.get("arguments") else []
    notes = [
        "The study's data and files of settings are not here. Put them where the source or the "
        "arguments look for them, with relative paths starting from this folder."
    ]
    if not command:
        notes.append(
            "The source is not here either, since the study holds no copy that could be read. In "
            "place of FILE, name a file that has the objective, with its arguments after `--`."
        )
    elif any(MASK in word for word in command["arguments"]):
        notes.append(f"Put your own secret in place of each `{MASK}`.")
    weights = [each["checkpoint"] for each in facts["folds"] or [facts] if each["checkpoint"]]
    where = f"Its weights are in {', '.join(f'`{path}`' for path in weights)}."
    if not weights:
        where = f"Its own files are in `{facts['dir']}`." if facts["dir"] else "It has no files."
    loading = ""
    if weights and not is_sweep_file(Path(command.get("file", ""))):
        which = "best.folds[0]" if facts["folds"] else "best"
        loading = f"`{which}.load_into(model).eval()` loads its weights into your model. "
    paragraphs = [
        f"# Trial {number} of study {study}",
        f"It gave {facts['value']}, with the seed {facts['seed']} and these parameters:",
        "\n".join(f"- `{name}` = `{each!r}`" for name, each in facts["params"].items()),
        "## Train it again",
        "With trialyard and the packages below installed, run this in this folder:",
        f"```sh\n{shlex.join(words)}\n```",
        *notes,
        "## Use it",
        f"{where} In this folder, `best = trialyard.load_best("
        f"{study!r}, trial={number})` gives its `params`, and the `dir` of its own files. {loading}"
        "From elsewhere, give the path of this folder's `runs` as `dir=`. `trial.json` has the "
        "same facts as this page.",
        *on_files,
        "## Versions",
        ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
        + (f". The source was at git commit {facts['git']}." if facts["git"] else "."),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
