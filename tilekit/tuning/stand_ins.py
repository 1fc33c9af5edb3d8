"""The configuration that a launch gets where none was chosen, and none can be now."""

import contextlib
from collections.abc import Callable

import cuda.tile as ct

from tilekit_reference.errors import InvalidKernelError

from ..core.backend import Backend
from ..core.keys import CacheKey
from ..core.specialization import Family, Specialization, Target
from ..errors import ArgumentError
from ..launcher import Resolved
from .space import Variant
from .trials import no_configuration_works

Resolve = Callable[[Variant], Resolved]


class StandIns:
    def __init__(self, family: Family, name: str) -> None:
        self._family, self._name = family, name
        self._verdicts: dict[tuple[CacheKey, Target], Exception | None] = {}

    def warm(
        self, preferred: list[Variant], variants: list[Variant], resolve: Resolve, backend: Backend
    ) -> Variant:
        """One that needs no compile, if there is any."""
        for variant in (*preferred, *variants):
            with contextlib.suppress(ArgumentError):
                launcher, args, kwargs = resolve(variant)
                if self._family.is_warm(launcher.key(*args, **kwargs), backend.target):
                    return variant
        return preferred[0] if preferred else self.first_valid(variants, resolve, backend)

    def first_valid(self, variants: list[Variant], resolve: Resolve, backend: Backend) -> Variant:
        errors: list[Exception] = []
        for variant in variants:
            try:
                launcher, args, kwargs = resolve(variant)
                if backend.target.architecture:
                    backend.check_grid(launcher._grid)
                key = launcher.key(*args, **kwargs)
            except ArgumentError as error:
                errors.append(error)
                continue
            if (key, backend.target) not in self._verdicts:
                self._verdicts[key, backend.target] = self._verdict(key, backend.target)
            if (failure := self._verdicts[key, backend.target]) is None:
                return variant
            errors.append(failure)
        raise no_configuration_works(self._name, variants[0], errors[0])

    def _verdict(self, key: CacheKey, target: Target) -> Exception | None:
        """Why a key cannot be compiled. Only the front end is asked, so nothing becomes warm."""
        from tilekit_reference.ir.bytecode import decode
        from tilekit_reference.ir.verify import verify

        if self._family.is_warm(key, target):
            return None
        try:
            verify(
                decode(Specialization(self._family, key).export(architecture=target.architecture))
            )
        except (ct.TileError, InvalidKernelError) as error:
            return error
        return None
