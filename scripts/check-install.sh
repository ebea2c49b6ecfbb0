#!/usr/bin/env bash
# Installs the project as its users do, and runs the README's example outside the checkout:
#
#   1. from a wheel, under Python 3.12, with the oldest versions that pyproject.toml allows;
#   2. from a git URL (this checkout's HEAD), under Python 3.13, with conda-forge's torch.
#
# On that oldest set, the first also resumes and finishes a real study for each way of training that
# needs no extra. Both run the property test of resuming, since each Python has other frames.
# It needs micromamba, because only conda-forge has small builds of torch for these.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=$root/.venv/bin/python
bin=$work/venv/bin
stored=tests/release/test_stored_studies.py::test_each_way_of_training_goes_on_from_its_recorded_update
opened=tests/release/test_stored_studies.py::test_a_recorded_study_opens_and_is_finished_from_where_it_stood
habits=tests/trials/checkpoint/test_variables.py::test_a_loop_of_many_habits_is_the_same_wherever_it_is_stopped
smoke_tests=(
    "$habits"
    "${opened}[format-2]" "${opened}[format-2-fit]" "${opened}[format-3]" "${stored}[format-2-command]" "${stored}[format-2-ranks]"
    # Here Optuna's versions differ: its private names, and what it keeps in its tables.
    tests/storage/test_optuna_private.py tests/storage/test_beside_stock_optuna.py
)

"$python" - "$root" "$work" <<'PYTHON'
import re, sys, tomllib
from pathlib import Path

root, work = map(Path, sys.argv[1:])
project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
declared = [*project["dependencies"], *extras["postgres"], *extras["mysql"]]
lowest = (re.sub(r"(\[.*\])?>=([^,]+).*", r"==\2", line) for line in declared)
(work / "lowest.txt").write_text("\n".join([*lowest, "protobuf<5", "setuptools<81"]))  # For the oldest TensorBoard.
readme = (root / "README.md").read_text()
(work / "train.py").write_text(re.search(r"```python\n(# train\.py\n.*?)```", readme, re.S)[1])
(work / "example.sh").write_text("\n".join(re.findall(r"^\$ (trialyard (?:run train|best).*)", readme, re.M)[:2]))
PYTHON

run_example() {
    rm -rf "$work/runs"
    (cd "$work" && PATH=$bin:$PATH bash -e example.sh && "$bin/trialyard" best --json >best.json)
    grep -q 'best\.pt' "$work/best.json"
}

git clone --quiet "$root" "$work/trialyard-main"
"$python" -m build --outdir "$work/dist" "$work/trialyard-main" >"$work/build.log" 2>&1 ||
    { cat "$work/build.log"; exit 1; }
wheel=$(echo "$work"/dist/*.whl)

# A subpackage that pyproject.toml does not list is left out silently.
diff <(git -C "$root" ls-tree -r --name-only HEAD | grep -E '^(hpo|trials|observers|storage)/|^[^/]*\.(py|typed)$' | sort) \
    <("$python" -m zipfile -l "$wheel" | awk '/^trialyard\// { print substr($1, 11) }' | sort)

oldest() { sed -n "s/^$1==//p" "$work/lowest.txt"; }
micromamba create --quiet --yes --prefix "$work/venv" -c conda-forge \
    python=3.12 "pytorch=$(oldest torch).0=cpu_generic*" "numpy=$(oldest numpy)" pip >/dev/null
"$bin/pip" install --quiet -c "$work/lowest.txt" "$wheel"
run_example

"$bin/pip" install --quiet -c "$work/lowest.txt" "$wheel[postgres,mysql]" pytest pytest-timeout pytest-xdist \
    torchdata setuptools
(cd "$root" && OMP_NUM_THREADS=1 "$bin/pytest" -q -n 2 -p no:cacheprovider "${smoke_tests[@]}")

bin=$work/newest/bin
micromamba create --quiet --yes --prefix "$work/newest" -c conda-forge \
    python=3.13 "pytorch=*=cpu_generic*" pip >/dev/null
"$bin/pip" install --quiet "git+file://$root" pytest pytest-timeout
run_example
(cd "$root" && OMP_NUM_THREADS=1 "$bin/pytest" -q -p no:cacheprovider "$habits")
echo "Installed from a wheel and from git, the README's example runs."
