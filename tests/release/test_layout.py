import ast
from collections import Counter

from yard import ROOT

SOURCE = [
    p for name in ("hpo", "trials", "observers", "storage") for p in (ROOT / name).rglob("*.py")
]


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCE for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_statements_are_written_only_in_storage():
    with_sql = {
        p.relative_to(ROOT).parts[0] for p in SOURCE if "from sqlalchemy import" in p.read_text()
    }
    assert with_sql == {"storage"}
