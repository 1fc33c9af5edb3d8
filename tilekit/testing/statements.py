"""Which statements of a kernel's source ran, worked out from the compiled ops that did.

Many statements leave no op, and some ops move. So this walks the source as Python would, and asks
the ops only which way each branch went.
"""

import ast
import contextlib
import linecache
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

Arc = tuple[int, int]
"""From one line to the next. As in coverage.py, a function's negated first line is its outside."""
_ARITHMETIC = (
    ast.Name, ast.Constant, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Load, ast.boolop,
    ast.operator, ast.unaryop, ast.cmpop,
)  # fmt: skip


@dataclass
class Evidence:
    """About one function, in one specialization."""

    compiled: set[int] = field(default_factory=set)
    ran: set[int] = field(default_factory=set)
    ways: dict[tuple[int, int], set[bool]] = field(default_factory=dict)
    """For the line and column of each branch made at run time: the ways that it went."""
    constants: dict[str, Any] = field(default_factory=dict)


@lru_cache(256)
def _functions(source: str) -> list[ast.FunctionDef]:
    with contextlib.suppress(SyntaxError):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    return []


def function_at(file: str, name: str, line: int) -> ast.FunctionDef | None:
    functions = _functions("".join(linecache.getlines(file)))
    around = [f for f in functions if f.name == name and _start(f) <= line <= (f.end_lineno or 0)]
    return around[-1] if around else None


def _start(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _is_inert(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, ast.Global | ast.Nonlocal)


def lines(suite: list[ast.stmt]) -> set[int]:
    """The first line of each statement, without the bodies of nested functions."""
    found = {statement.lineno for statement in suite if not _is_inert(statement)}
    for statement in suite:
        if not isinstance(statement, ast.FunctionDef):
            found |= lines([*getattr(statement, "body", ()), *getattr(statement, "orelse", ())])
    return found


def _span(suite: list[ast.stmt]) -> set[int]:
    return set(range(suite[0].lineno, (suite[-1].end_lineno or 0) + 1)) if suite else set()


def arcs(function: ast.FunctionDef, evidence: Evidence) -> set[Arc]:
    walk = _Walk(function, evidence)
    walk.link(walk.suite(function.body, {walk.outside}), walk.outside)
    return walk.arcs


class _Walk:
    def __init__(self, function: ast.FunctionDef, evidence: Evidence) -> None:
        self.outside, self.arcs, self._evidence = -_start(function), set[Arc](), evidence
        names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
        assigned = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
        self._constants = {n: v for n, v in evidence.constants.items() if n not in assigned}
        self._loops: list[tuple[int, set[int]]] = []
        """The line of each enclosing loop, and those that break out of it."""

    def link(self, sources: set[int], line: int) -> None:
        self.arcs.update((source, line) for source in sources)

    def suite(self, suite: list[ast.stmt], sources: set[int]) -> set[int]:
        """Takes the lines that lead into the statements, and gives those that lead out."""
        for statement in (statement for statement in suite if not _is_inert(statement)):
            own = set() if hasattr(statement, "body") else _span([statement])
            if not sources or (own & self._evidence.compiled and not own & self._evidence.ran):
                return set()
            self.link(sources, statement.lineno)
            sources = self._statement(statement)
        return sources

    def _statement(self, statement: ast.stmt) -> set[int]:
        line = statement.lineno
        match statement:
            case ast.If():
                arms = {True: statement.body, False: statement.orelse}
                return set().union(*(self.suite(arms[w], {line}) for w in self._ways(statement)))
            case ast.For() | ast.While():
                self._loops.append((line, {line}))
                ways = self._evidence.ways.get((line, statement.col_offset))
                if True in ways if ways is not None else self._may_have_run(statement.body):
                    self.link(self.suite(statement.body, {line}), line)
                return self._loops.pop()[1]
            case ast.With():
                return self.suite(statement.body, {line})
            case ast.Return():
                self.link({line}, self.outside)
            case ast.Continue():
                self.link({line}, self._loops[-1][0])
            case ast.Break():
                self._loops[-1][1].add(line)
            case _:
                return {line}
        return set()

    def _ways(self, branch: ast.If) -> set[bool]:
        evidence, arms = self._evidence, {True: branch.body, False: branch.orelse}
        ways = evidence.ways.get((branch.lineno, branch.col_offset))
        if ways is not None:
            return ways
        # The front end chose, and compiled only that arm.
        if all(isinstance(node, _ARITHMETIC) for node in ast.walk(branch.test)):
            with contextlib.suppress(NameError, TypeError, ArithmeticError):
                code = compile(ast.Expression(branch.test), "<test>", "eval")
                return {bool(eval(code, {"__builtins__": {}}, self._constants))}
        ways = {way for way, arm in arms.items() if _span(arm) & evidence.ran}
        ways = ways or {way for way, arm in arms.items() if self._may_have_run(arm)}
        is_past = max(evidence.ran, default=0) > (branch.end_lineno or 0)
        if is_past and isinstance(branch.body[-1], ast.Return):
            return {False} | ({True} if _span(branch.body) & evidence.ran else set())
        return ways or {False}

    def _may_have_run(self, suite: list[ast.stmt]) -> bool:
        """Without a call, statements may have been worked out at compile time."""
        if _span(suite) & self._evidence.compiled:
            return bool(_span(suite) & self._evidence.ran)
        return not any(isinstance(node, ast.Call) for part in suite for node in ast.walk(part))
