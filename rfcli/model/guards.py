"""Reads the source around a running line: does the code insist on a GPU or a package, or can it do without?"""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType

from rfcli.model.places import call_user, is_model_code

_NEGATION = re.compile(r"\bnot\b|!=|\bFalse\b")
_PLACES_A_TENSOR = re.compile(r"torch\.(zeros|ones|empty|full|eye|arange|linspace|rand|randn|tensor)(_like)?")


def model_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frames of the model's code, from this one outwards."""
    while frame and frame.f_code is not call_user.__code__:
        if is_model_code(frame):
            yield frame
        frame = frame.f_back


def has_fallback(frame: FrameType) -> bool:
    """Whether the model's code may catch an error in this frame and go on. Code without source is taken to."""
    around = map(_statements_around, model_frames(frame))
    return any(statements is None or any(map(_catches, statements)) for statements in around)


def insists_on_a_gpu(frame: FrameType) -> bool:
    """Whether the frame is at a test like `assert x.is_cuda`, or like `if not x.is_cuda: raise`."""
    if "cuda" not in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
        return False
    match _statements_around(frame):
        case [*_, (ast.Assert(test=test), _)]:
            insists = not _NEGATION.search(ast.unparse(test))
        case [*_, (ast.If(test=test, body=[ast.Raise()]), _)]:
            insists = bool(_NEGATION.search(ast.unparse(test)))
        case _:
            return False
    return insists and not has_fallback(frame)


def dtype_compared_with(frame: FrameType) -> str | None:
    """Returns the source of what the running `.dtype` is compared with, unless that is another tensor's dtype."""
    return _compared_with(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(1024)
def _compared_with(code: CodeType, file: str, instruction: int) -> str | None:
    end = _end_of(code, instruction)
    for node in _nodes_in(file):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        others = [ast.unparse(side) for side in sides if (side.end_lineno, side.end_col_offset) != end]
        if len(others) < len(sides) and not any(other.endswith(".dtype") for other in others):
            return " ".join(others)
    return None


def only_places_a_tensor(frame: FrameType) -> bool:
    """Whether the running `.device` goes straight into a call like `torch.zeros(3, device=...)`.

    `y.to(...)` does not count, since `y` may be an object of the user's that keeps the device.
    """
    return _is_a_placement(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(1024)
def _is_a_placement(code: CodeType, file: str, instruction: int) -> bool:
    end = _end_of(code, instruction)
    for call in (node for node in _nodes_in(file) if isinstance(node, ast.Call)):
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            if isinstance(argument, ast.Attribute) and (argument.end_lineno, argument.end_col_offset) == end:
                return argument.attr == "device" and bool(_PLACES_A_TENSOR.fullmatch(ast.unparse(call.func)))
    return False


def _end_of(code: CodeType, instruction: int) -> tuple[int | None, int | None]:
    """Returns the line and the column at which an instruction's expression ends."""
    _, line, _, column = list(code.co_positions())[instruction // 2]
    return line, column


def _nodes_in(file: str) -> Iterable[ast.AST]:
    return ast.walk(tree) if (tree := _tree_of(file)) else ()


def _tree_of(file: str) -> ast.Module | None:
    linecache.checkcache(file)
    return _parsed("".join(linecache.getlines(file)))


def _catches(around: tuple[ast.stmt, int]) -> bool:
    statement, line = around
    if isinstance(statement, ast.With):
        return any("suppress" in ast.unparse(item) for item in statement.items)
    if isinstance(statement, ast.Try) and any(_spans(part, line) for part in statement.body):
        return any(not isinstance(handler.body[-1], ast.Raise) for handler in statement.handlers)
    return False


def _spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def _statements_around(frame: FrameType) -> list[tuple[ast.stmt, int]] | None:
    """Returns the statements of the frame's function that hold its line, the outermost first, each with that line."""
    tree, line = _tree_of(frame.f_code.co_filename), frame.f_lineno
    if tree is None:
        return None
    around: list[tuple[ast.stmt, int]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and _spans(node, line):
            is_function = isinstance(node, ast.FunctionDef) and any(_spans(part, line) for part in node.body)
            around = [] if is_function else [*around, (node, line)]
    return around


@lru_cache(16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source) if source else None
    except SyntaxError:  # A notebook's cell, or a file that has been edited since.
        return None
