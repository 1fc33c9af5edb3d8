"""Lays structured control flow out as numbered basic blocks.

The numbers follow the source, and a loop's single back edge comes after its body. So running the
lowest-numbered waiting basic block first joins diverged tile blocks again as early as possible.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from .elements import I1
from .nodes import Function, Op, Region, Tile, Value


@dataclass(eq=False)
class Edge:
    target: "BasicBlock"
    arguments: Sequence[Value] = ()


@dataclass(eq=False)
class BasicBlock:
    """Ends with no edge (return), one, or two: taken where `condition` is true and false."""

    parameters: Sequence[Value] = ()
    ops: list[Op] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    condition: Value | None = None
    source: Op | None = None
    """The `if` or loop that this basic block's edges belong to."""
    number: int = -1


@dataclass
class _Exits:
    on_yield: BasicBlock | None = None
    on_continue: BasicBlock | None = None
    on_break: BasicBlock | None = None


class Flow:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.blocks: list[BasicBlock] = []
        self.loops: list[tuple[BasicBlock, BasicBlock]] = []
        """The first and last basic block of each loop. A counted loop's last has a condition."""
        self._begin(BasicBlock())
        self._region(function.body, _Exits())
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        for block in self.blocks:
            for op in block.ops:
                self._sources.update(dict.fromkeys(op.results, op.operands))
            for edge in block.edges:
                for parameter, argument in zip(edge.target.parameters, edge.arguments, strict=True):
                    self._sources[parameter].append(argument)

    def sources(self, value: Value) -> list[Value]:
        """The operands of the op that makes a value, or what the edges into its block pass."""
        return self._sources.get(value, [])

    def influences(
        self, values: Iterable[Value], opaque: Callable[[Op], bool] = lambda op: False
    ) -> set[Value]:
        """The values and all that they are computed from, not looking past `opaque` ops."""
        found, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                if not (value.op and opaque(value.op)):
                    pending += self.sources(value)
        return found

    def _begin(self, block: BasicBlock) -> BasicBlock:
        block.number = len(self.blocks)
        self.blocks.append(block)
        return block

    def _jump(self, target: BasicBlock | None, arguments: Sequence[Value] = ()) -> None:
        assert target is not None
        self.blocks[-1].edges = [Edge(target, arguments)]

    def _branch(self, op: Op, condition: Value, taken: Edge, otherwise: Edge) -> None:
        current = self.blocks[-1]
        current.source, current.condition, current.edges = op, condition, [taken, otherwise]

    def _fresh(self, values: Sequence[Value]) -> list[Value]:
        return [self.function.new_value(value.type) for value in values]

    def _region(self, region: Region, exits: _Exits) -> None:
        for op in region.ops:
            match op.name:
                case "if":
                    self._if(op, exits)
                case "for":
                    self._for(op)
                case "loop":
                    self._while(op)
                case "yield" | "continue" | "break":
                    self._jump(getattr(exits, f"on_{op.name}"), op.operands)
                case "return":
                    pass
                case _:
                    self.blocks[-1].ops.append(op)

    def _if(self, op: Op, exits: _Exits) -> None:
        arms, after = [BasicBlock(), BasicBlock()], BasicBlock(op.results)
        self._branch(op, op.operands[0], *map(Edge, arms))
        for arm, region in zip(arms, op.regions, strict=True):
            self._begin(arm)
            self._region(region, _Exits(after, exits.on_continue, exits.on_break))
        self._begin(after)

    def _while(self, op: Op) -> None:
        (body,) = op.regions
        head, after = BasicBlock(body.arguments), BasicBlock(op.results)
        latch = BasicBlock(self._fresh(body.arguments), source=op)
        self._jump(head, op.operands)
        self._begin(head)
        self._region(body, _Exits(None, latch, after))
        self._begin(latch)
        self._jump(head, latch.parameters)
        self._begin(after)
        self.loops.append((head, latch))

    def _for(self, op: Op) -> None:
        (body,), (start, stop, step, *initial) = op.regions, op.operands
        index, *carried = body.arguments
        head, latch = BasicBlock(body.arguments), BasicBlock(self._fresh(carried))
        self.loops.append((head, latch))
        after = BasicBlock(op.results)

        def emit(name: str, type: Tile, *operands: Value, **attributes: object) -> Value:
            made = Op(name, op.location, list(operands), ["x"] * len(operands), [], attributes)
            made.attributes["implicit"] = True
            made.results = [self.function.new_value(type, made)]
            self.blocks[-1].ops.append(made)
            return made.results[0]

        def enter_or_leave(index: Value, values: Sequence[Value]) -> None:
            signed = not op.attributes["unsigned"]
            more = emit("cmpi", Tile(I1, ()), index, stop, predicate="lt", signed=signed)
            self._branch(op, more, Edge(head, [index, *values]), Edge(after, values))

        enter_or_leave(start, initial)
        self._begin(head)
        self._region(body, _Exits(on_continue=latch))
        self._begin(latch)
        enter_or_leave(emit("next_index", index.type, index, stop, step), latch.parameters)
        self._begin(after)
