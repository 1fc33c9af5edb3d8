"""Rewrites a function so that every value is a tile, and nothing idle is left to execute."""

from ..ir import TOKEN, Function, Location, Op, Region, Tile, Value
from ..ir.elements import I32, I64
from ..ir.kinds import ACCESSES
from .ops import PURE
from .ops.access import ADDRESS_ROLES

# Blocks run their ops in program order, which satisfies every token.
_TOKEN_ONLY = ("make_token", "join_tokens", "memory_fence_alias_tko")
_VIEWS = (
    "make_tensor_view",
    "make_partition_view",
    "make_strided_view",
    "make_gather_scatter_view",
)
REWRITTEN_AWAY = _TOKEN_ONLY + _VIEWS
_MOST_PARTS = 32


def simplify(function: Function, observed: bool) -> None:
    """An observer needs assumptions, broadcasts and address arithmetic left as they were."""
    simplifier = _Simplifier(function, observed)
    simplifier.region(function.body)
    function.body.ops[:0] = [value.op for value in simplifier.constants.values() if value.op]
    _remove_unused(function.body, set())


class _Simplifier:
    def __init__(self, function: Function, observed: bool) -> None:
        self.function, self.observed = function, observed
        self.same: dict[Value, Value] = {}
        self.constants: dict[int, Value] = {}

    def region(self, region: Region) -> None:
        region.arguments = [value for value in region.arguments if value.type != TOKEN]
        kept = []
        for op in region.ops:
            operands = zip(op.roles, op.operands, strict=True)
            op.set_operands([(r, self.same.get(v, v)) for r, v in operands if v.type != TOKEN])
            op.results = [value for value in op.results if value.type != TOKEN]
            for inner in op.regions:
                self.region(inner)
            if not self.observed and (
                op.name == "assume" or _multiplies_by_one(op) or _marked_slice(op)
            ):
                self.same[op.results[0]] = op.operands[0]
                continue
            if "view" in op.roles:
                self._inline_view(op)
            elif op.name in ACCESSES:
                self._factor_pointers(op)
            elif op.name in ("reduce", "scan"):
                _declare_captures(op)
            if self.observed and op.name in ACCESSES:
                self._declare_slices(op)
            if op.name not in REWRITTEN_AWAY:
                kept.append(op)
        region.ops = kept

    def _constant(self, number: int) -> Value:
        if number not in self.constants:
            data = number.to_bytes(8, "little", signed=True)
            op = Op("constant", Location(), attributes={"data": data})
            op.results = [self.function.new_value(Tile(I64, ()), op)]
            self.constants[number] = op.results[0]
        return self.constants[number]

    def _inline_view(self, op: Op) -> None:
        """Views never pass through control flow, so each access can name its view's operands."""
        (view,) = op.named("view")
        assert view.op is not None
        tensor = view.op.operands[0].op
        assert tensor is not None
        op.attributes["view"] = view.type

        def by_tile_axis(role: str, sizes: tuple[int | None, ...]) -> list[tuple[str, Value]]:
            dynamic = iter(tensor.named(role))
            values = [next(dynamic) if size is None else self._constant(size) for size in sizes]
            return [(role, values[axis]) for axis in view.type.axes]

        extents = by_tile_axis("extent", view.type.tensor.shape)
        if op.name not in ACCESSES:
            op.set_operands(extents)
            return
        rest = [(role, value) for role in ("index", "value") for value in op.named(role)]
        strides = by_tile_axis("stride", view.type.tensor.strides)
        op.set_operands([("base", tensor.operands[0]), *extents, *strides, *rest])

    def _factor_pointers(self, op: Op) -> None:
        """Keeps `base + rows + columns` and `row_mask & column_mask` as their small parts."""

        base, terms, masks, indices = op.operands[0], [], op.named("mask"), []
        if base.op and base.op.name == "offset" and not _marked_slice(base.op):
            base, offset = base.op.operands
            terms = [offset] if self.observed else _parts(_before_widening(offset), "addi")
            indices = _axis_indices(op, offset) if self.observed else []
        if not self.observed:
            masks = [part for mask in masks for part in _parts(mask, "andi")]
        operands = zip(op.roles, op.operands, strict=True)
        op.set_operands(
            [("base", base)]
            + [("term", term) for term in terms]
            + [("mask", mask) for mask in masks]
            + [("axis_index", index) for index in indices]
            + [(role, value) for role, value in operands if role not in (*ADDRESS_ROLES, "mask")]
        )

    def _declare_slices(self, access: Op) -> None:
        """Adds the start, length and axis of each slice on the way to the base, outermost last."""
        pointer = _behind(access.operands[0], "broadcast", "reshape", "assume")
        while (maker := pointer.op) and maker.name == "offset" and not maker.type.shape:
            access.operands += (bounds := _marked_slice(maker))
            access.roles += ["slice"] * len(bounds)
            pointer = _behind(maker.operands[0], "assume")


def _marked_slice(op: Op) -> list[Value]:
    """The start, length and axis in an offset of `(start & length) & (axis & 0)`, if it is one."""
    mark = _behind(op.operands[1], "assume").op if op.name == "offset" else None
    if not mark or mark.name != "andi":
        return []
    bounds, zero = (_behind(operand, "assume").op for operand in mark.operands)
    if not (bounds and zero and bounds.name == zero.name == "andi"):
        return []
    last = _behind(zero.operands[1], "assume", "exti").op
    is_zero = last and last.name == "constant" and not any(last.attributes["data"])
    return [*bounds.operands, zero.operands[0]] if is_zero else []


def _behind(value: Value, *names: str) -> Value:
    while value.op and value.op.name in names:
        value = value.op.operands[0]
    return value


def _multiplies_by_one(op: Op) -> bool:
    """As a gather does with its index along a dense axis."""
    if op.name != "muli" or not (factor := op.operands[1].op) or factor.name != "constant":
        return False
    return factor.attributes["data"] == (1).to_bytes(op.type.element.dtype.itemsize, "little")


def _before_widening(offset: Value) -> Value:
    """An int32 sum's terms stay int32, and so it wraps as it should when they are added."""
    maker = offset.op
    if maker and maker.name == "exti" and maker.attributes["signed"]:
        return maker.operands[0] if maker.operands[0].type.element is I32 else offset
    return offset


def _parts(value: Value, combiner: str) -> list[Value]:
    """The operands of a tree of one op, or the value itself if the tree is too large to gain."""
    parts, pending = [], [value]
    while pending:
        if (maker := (part := pending.pop()).op) and maker.name == combiner:
            pending += reversed(maker.operands)
        else:
            parts.append(part)
        if len(parts) + len(pending) > _MOST_PARTS:
            return [value]
    return parts


def _axis_indices(access: Op, offset: Value) -> list[Value]:
    """The indices of a gather, from the sum of products that the front end made of them."""
    terms = _parts(offset, "addi") if offset.type.element is I64 else [offset]
    products = [term.op for term in terms]
    own = [op for op in products if op and op.name == "muli" and op.location == access.location]
    return [op.operands[0] for op in own] if len(own) == len(products) else []


def _declare_captures(op: Op) -> None:
    """Makes operands of the outer values that a reduce or scan body reads."""
    body = op.regions[0]
    inner = {*body.arguments, *(value for step in body.ops for value in step.results)}
    outer = dict.fromkeys(v for step in body.ops for v in step.operands if v not in inner)
    op.operands += outer
    op.roles += ["captured"] * len(outer)


def _remove_unused(region: Region, used: set[Value]) -> None:
    kept = []
    for op in reversed(region.ops):
        if op.name in PURE and used.isdisjoint(op.results):
            continue
        op.attributes["unread"] = used.isdisjoint(op.results)
        for inner in op.regions:
            _remove_unused(inner, used)
        used.update(op.operands)
        kept.append(op)
    region.ops = kept[::-1]
