"""Writes a trace as Python: its guards, and then its effects.

What follows from sizes alone goes into `from_sizes`, whose latest results are kept, so a repeated
shape skips that arithmetic. A trace that was learnt at one of those guards is a branch: it reads
nothing that its trunk has read, and the kept result leads straight to it.
"""

import textwrap
from collections import Counter
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from .traces import Guard, Node, Trace

FAILED = -1
"""The exit of a call for which reading an argument raised."""
_LONGEST_INLINED = 200
_TRUNK = """
def from_sizes({sizes}):
{0[1]}
    return None, ({results})

def warm({inputs}):
    while True:
        try:
{0[0]}
            branch, results = kept({sizes})
        except Exception:
            exit = FAILED
            break
        if branch:
            return branch({inputs}{carried}results)
"""
_BRANCH = """
def from_sizes({sizes}):
{0[1]}
    return warm, ({results})

def warm({inputs}{carried}results):
    while True:
"""
_REST = """\
        try:
            [{results}] = results
{0[2]}
        except Exception:
            exit = FAILED
            break
{0[3]}
        return {result}
    return exits[exit]({inputs})
"""


class Stage(IntEnum):
    READING, SIZES, CHECKING, EFFECTS = range(4)


class Trunk(NamedTuple):
    """What a trace gives its branches."""

    sizes: list[Node]
    carried: list[Node]


class Source:
    """A call that fails one of `guards` goes to `exits`, by its index and any value that it pins.

    An expression that is used once is written where it is used, and an unused one nowhere.
    """

    def __init__(
        self,
        trace: Trace,
        inputs: Sequence[Node],
        result: Node,
        passed: Collection[Guard],
        trunk: Trunk | None,
    ) -> None:
        """A call that comes here is known to pass the guards in `passed`."""
        self._trace, self._inputs, self._is_branch = trace, inputs, trunk is not None
        self._sizes = trunk.sizes if trunk else trace.sizes
        self._given = dict.fromkeys([*trunk.sizes, *trunk.carried] if trunk else [])
        self.stages: dict[Any, Stage] = dict.fromkeys(self._given, Stage.READING)
        for step in (*trace.steps, *trace.watched):
            self.stages.setdefault(step, self._stage_of(step))
        own = (step for step in self.stages if isinstance(step, Guard) and step not in passed)
        self.guards: list[Guard] = sorted(own, key=self.stages.__getitem__)
        self.scope: dict[str, Any] = {"FAILED": FAILED}
        uses, sizes, results, carried = self._uses(result)
        self.trunk = trunk or Trunk(sizes, list(dict.fromkeys([*sizes, *carried])))
        self.text = self._written(uses, results, result)

    def _is_fixed(self, node: Node) -> bool:
        return not (node.operands or node in self._inputs)

    def _stage_of(self, step: Node | Guard) -> Stage:
        first = Stage.CHECKING if self._is_branch else Stage.READING
        if isinstance(step, Guard):
            return self.stages[step.failure] or first
        if step.is_late:
            return Stage.EFFECTS
        # An object, such as a function, may give another result for the same sizes.
        operands = [own for own in step.operands if not (own.template and self._is_fixed(own))]
        stages = [self.stages[operand] for operand in operands]
        are_sizes = (
            stage is Stage.SIZES or (stage is Stage.READING and operand in self._sizes)
            for operand, stage in zip(operands, stages, strict=True)
        )
        # True and 1.0 would find the results that were kept for 1.
        if operands and all(are_sizes) and step.template != "type({})":
            return Stage.SIZES
        return Stage.CHECKING if any(stages) else first

    def _uses(self, result: Node) -> tuple[Counter[Node], list[Node], list[Node], list[Node]]:
        """Also the nodes that go into `from_sizes`, those that come out, and those that pass it."""
        stages, effects = self.stages, self._trace.effects
        uses = Counter([result, *effects, *effects])
        uses.update(node for guard in self.guards for node in guard if node)
        sizes, results, carried = dict[Node, None](), dict[Node, None](), dict[Node, None]()
        for node in reversed([step for step in stages if isinstance(step, Node)]):
            for operand in node.operands if uses[node] and node not in self._given else ():
                uses[operand] += 1
                is_earlier = stages[operand] < stages[node] and stages[operand] <= Stage.SIZES
                if operand.operands and is_earlier:
                    uses[operand] += 1  # so that it has a name
                    is_input = stages[node] is Stage.SIZES
                    (results if stages[operand] else sizes if is_input else carried)[operand] = None
        return uses, [*sizes], [*results], [*carried]

    def _written(self, uses: Counter[Node], results: list[Node], result: Node) -> str:
        numbers = {guard: number for number, guard in enumerate(self.guards)}
        texts = {node: f"v{number}" for number, node in enumerate(self._given)}
        lines = [["pass"] for _ in Stage]
        for step, stage in self.stages.items():
            if isinstance(step, Node) and uses[step] and step not in texts:
                self._write(step, uses[step], texts, lines[stage])
            elif isinstance(step, Guard) and step in numbers:
                exit = f"({numbers[step]}, {texts[step.pinned]})" if step.pinned else numbers[step]
                leave = f"exit = {exit}; break"
                if stage is Stage.SIZES:
                    leave = f"return exits.from_sizes({exit}, SIZES)"
                lines[stage].append(f"if {texts[step.failure]}: {leave}")

        def listed(nodes: Sequence[Node]) -> str:
            return "".join(f"{texts[node]}, " for node in nodes)

        sizes, indents = listed(self.trunk.sizes), (" " * width for width in (12, 4, 12, 8))
        blocks = list(map(textwrap.indent, map("\n".join, lines), indents))
        blocks[Stage.SIZES] = blocks[Stage.SIZES].replace("SIZES)", f"{sizes})")
        return ((_BRANCH if self._is_branch else _TRUNK) + _REST).format(
            blocks,
            inputs="".join(f"{node.template}, " for node in self._inputs),
            sizes=sizes,
            carried=listed(self.trunk.carried),
            results=listed(results),
            result=texts[result],
        )

    def _write(self, node: Node, uses: int, texts: dict[Node, str], lines: list[str]) -> None:
        name = texts[node] = f"v{len(texts)}"
        text = node.template.format(*(texts[operand] for operand in node.operands))
        if not node.template:
            self.scope[name] = node.constant
        elif self._trace.effects.get(node):
            lines.append(text)
        elif not node.operands or (uses == 1 and len(text) < _LONGEST_INLINED):
            texts[node] = text if text.isidentifier() else f"({text})"
        else:
            lines.append(f"{name} = {text}")
