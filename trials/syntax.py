"""Reading the syntax tree of the user's code."""

import ast
import inspect
import linecache
import textwrap
import warnings
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from tokenize import TokenError
from types import CodeType, FunctionType


def parse(text: str | bytes) -> ast.Module | None:
    """``None`` if it is not Python. Running it gives the errors and warnings."""
    with (
        warnings.catch_warnings(action="ignore"),
        suppress(SyntaxError, ValueError, RecursionError),
    ):
        return ast.parse(text)
    return None


def nodes_of_file(file: str) -> list[ast.AST]:
    """Its syntax tree, root first. It is shared, so change nothing."""
    return _nodes_of("".join(linecache.getlines(file)))


@lru_cache(maxsize=8)
def _nodes_of(text: str) -> list[ast.AST]:
    tree = parse(text)  # The file may have been edited, or be a cell with magics.
    return list(ast.walk(tree)) if tree else []


def statements_from(code: CodeType, line: int) -> tuple[ast.stmt | None, list[ast.stmt]]:
    """Of a function: its innermost statement that holds this line, and those below that one."""
    functions = (n for n in nodes_of_file(code.co_filename) if isinstance(n, ast.FunctionDef))
    own = (n for n in functions if n.name == code.co_name and n.lineno <= line <= _end(n))
    found = [n for function in own for n in ast.walk(function) if isinstance(n, ast.stmt)]
    found.sort(key=lambda each: (each.lineno, each.col_offset))
    around = [each for each in found if each.lineno <= line <= _end(each)]
    # A loop's body may begin on the loop's own line.
    loops = (each for each in around if each.lineno == line and type(each) is ast.For)
    if not (inner := next(chain(loops, reversed(around)), None)):
        return None, []
    within = set(ast.walk(inner))
    return inner, [each for each in found[found.index(inner) :] if each not in within]


def _end(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def source_tree(function: FunctionType) -> ast.AST | None:
    """``inspect.getsource`` would first go through all the modules that are loaded."""
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    linecache.checkcache(file)
    if not (lines := linecache.getlines(file, function.__globals__)):
        return None
    with suppress(SyntaxError, IndexError, TokenError):
        if function.__name__ != "<lambda>":
            text = "".join(inspect.getblock(lines[line - 1 :]))
            is_indented = text[:1].isspace()  # `dedent` would fail on a string of several lines.
            first = ast.parse(f"if True:\n{text}" if is_indented else text).body[0]
            return first.body[0] if is_indented else first  # type: ignore[attr-defined]
        module = ast.parse(textwrap.dedent("".join(lines)))
        found = [n for n in ast.walk(module) if isinstance(n, ast.Lambda) and n.lineno == line]
        return found[0] if len(found) == 1 else ast.Tuple(list(found))
    return None


def name_of(node: ast.AST | None) -> object:
    """The variable, attribute or constant key that it stands for, if any."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return node.slice.value
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)


def called(call: ast.Call) -> str:
    """The name of the function or method, if it has one."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def calls_in(tree: ast.AST) -> list[str]:
    return [called(node) for node in ast.walk(tree) if isinstance(node, ast.Call)]


def imports_in(tree: ast.AST) -> list[str]:
    """The modules that it imports, if only when a function is called."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            found.append(node.module)
    return found


def is_loop(node: ast.AST) -> bool:
    return isinstance(node, ast.For | ast.While) or hasattr(node, "generators")
