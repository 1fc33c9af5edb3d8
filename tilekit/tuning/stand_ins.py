"""The configuration that a launch gets where none was chosen, and none can be now."""

import contextlib
from collections.abc import Callable

import cuda.tile as ct

from tilekit_reference.errors import InvalidKernelError

from ..core.arguments import Arguments
from ..core.backend import LARGEST_GRID_SIDE, Backend
from ..core.keys import CacheKey
from ..core.specialization import Family, Specialization, Target
from ..errors import ArgumentError, CompilerError
from ..launcher import Resolved
from .space import Variant
from .trials import no_configuration_works

Resolve = Callable[[Variant], Resolved]


class StandIns:
    def __init__(self, family: Family, name: str) -> None:
        self._family, self._name = family, name
        self._suited: set[object] = set()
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
            if (failure := self._verdict(key, backend.target)) is None:
                return variant
            errors.append(failure)
        raise no_configuration_works(self._name, variants[0], errors[0])

    def suits(
        self,
        variant: Variant,
        call: Resolved,
        untuned: Arguments,
        backend: Backend,
        may_compile: Callable[[], bool],
    ) -> bool:
        """Whether a variant that was chosen for one call can serve this one."""
        (launcher, args, kwargs), target = call, backend.target
        if target.architecture and max(launcher._grid[1:]) > LARGEST_GRID_SIDE:
            return False
        grid = launcher._grid if self._family.parameters.grids else None
        if (identity := (variant, untuned.key, grid, target)) in self._suited:
            return True
        try:
            key = launcher.key(*args, **kwargs)
            # The launch is about to compile it, and asking first would run the front end twice.
            if not self._family.is_warm(key, target) and may_compile():
                backend.warm(self._family.get(key))
        except (ArgumentError, ct.TileError, InvalidKernelError):
            return False
        except CompilerError:
            if self._verdict(key, target) is None:
                raise
        if is_valid := self._verdict(key, target) is None:
            self._suited.add(identity)
        return is_valid

    def _verdict(self, key: CacheKey, target: Target) -> Exception | None:
        """Why a key cannot be compiled. Only the front end is asked, so nothing becomes warm."""
        if self._family.is_warm(key, target):
            return None
        if (key, target) not in self._verdicts:
            from tilekit_reference.ir.bytecode import decode
            from tilekit_reference.ir.verify import verify

            try:
                specialization = Specialization(self._family, key)
                verify(decode(specialization.export(architecture=target.architecture)))
                self._verdicts[key, target] = None
            except (ct.TileError, InvalidKernelError) as error:
                self._verdicts[key, target] = error
        return self._verdicts[key, target]
