"""Says which memory each op of torch reads, writes and allocates."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..arrays import View, describe
from ..errors import ArgumentError

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Accesses(TorchDispatchMode):
    def __init__(
        self,
        note: Callable[[Iterable[View], Iterable[View]], None],
        new: list[View],
        fill: int | None,
    ) -> None:
        """`new` receives each tensor that an op allocates."""
        super().__init__()
        self._note, self._new, self._fill = note, new, fill

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, op._schema
        is_uninitialised = op.namespace == "aten" and op._opname in _UNINITIALISED
        inputs: list[View] = []
        if not (op.is_view or is_uninitialised or op._opname.endswith("_like")):
            given = dict(zip((own.name for own in schema.arguments), args, strict=False)) | kwargs
            aliases = ((own.name, own.alias_info) for own in schema.arguments)
            written = [given.get(name) for name, alias in aliases if alias and alias.is_write]
            inputs = list(_views(given))
            self._note(inputs, _views(written))
        result = op(*args, **kwargs)
        if op.namespace == "aten" and not any(own.alias_info for own in schema.returns):
            earlier = {view.owner.data_ptr() for view in inputs}
            for view in _views(result):
                self._new += [view] * (view.owner.data_ptr() not in earlier)
                if is_uninitialised and self._fill is not None:
                    view.owner.fill_(self._fill)
        return result


def _views(tree: Any) -> Iterator[View]:
    for leaf in tree_leaves(tree):
        try:
            if isinstance(leaf, torch.Tensor):
                own = torch.view_as_real(leaf) if leaf.is_complex() and not leaf.is_conj() else leaf
                if (view := describe("", own)) and view.span and not view.is_fake:
                    yield view
        except ArgumentError:  # it has no plain memory
            continue
