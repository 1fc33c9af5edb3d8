"""Picks a configuration that works, for a call that has no tuned choice and cannot be tuned."""

import contextlib
from collections.abc import Callable

import cuda.tile as ct

from tilekit_reference.errors import InvalidKernelError

from ..core.backend import LARGEST_GRID_SIDE, Backend
from ..core.keys import CacheKey
from ..core.specialization import Family, Specialization, Target
from ..errors import ArgumentError, CompilerError
from .calls import TunedCall
from .space import Variant
from .trials import no_configuration_works


class Fallbacks:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._suited: set[object] = set()
        self._errors: dict[tuple[CacheKey, Target], Exception | None] = {}

    def warm(
        self, preferred: list[Variant], variants: list[Variant], call: TunedCall, backend: Backend
    ) -> Variant:
        """One that needs no compile, if there is any."""
        for variant in (*preferred, *variants):
            with contextlib.suppress(ArgumentError):
                if self._family.is_warm(call.launch_with(variant).arguments.key, backend.target):
                    return variant
        return preferred[0] if preferred else self.first_valid(variants, call, backend)

    def first_valid(self, variants: list[Variant], call: TunedCall, backend: Backend) -> Variant:
        errors: list[Exception] = []
        for variant in variants:
            try:
                launch = call.launch_with(variant)
                if backend.target.architecture:
                    backend.check_grid(launch.grid)
            except ArgumentError as error:
                errors.append(error)
                continue
            if (failure := self._compile_error(launch.arguments.key, backend.target)) is None:
                return variant
            errors.append(failure)
        raise no_configuration_works(self._family.parameters.kernel, variants[0], errors[0])

    def suits(
        self, variant: Variant, call: TunedCall, backend: Backend, may_compile: Callable[[], bool]
    ) -> bool:
        """Whether a variant that was chosen for one call can serve this one."""
        grid, target = call.grid_with(variant), backend.target
        if target.architecture and grid[1] | grid[2] > LARGEST_GRID_SIDE:
            return False
        constant_grid = grid if self._family.parameters.grids else None
        if (identity := (variant, call.arguments.key, constant_grid, target)) in self._suited:
            return True
        try:
            key = call.launch_with(variant).arguments.key
            # The launch is about to compile it, and asking first would run the front end twice.
            if not self._family.is_warm(key, target) and may_compile():
                backend.warm(self._family.get(key))
        except (ArgumentError, ct.TileError, InvalidKernelError):
            return False
        except CompilerError:
            if self._compile_error(key, target) is None:
                raise
        if is_valid := self._compile_error(key, target) is None:
            self._suited.add(identity)
        return is_valid

    def _compile_error(self, key: CacheKey, target: Target) -> Exception | None:
        """Why a key cannot be compiled. Only the front end is asked, so nothing becomes warm."""
        if self._family.is_warm(key, target):
            return None
        if (key, target) not in self._errors:
            from tilekit_reference.ir.bytecode import decode
            from tilekit_reference.ir.verify import verify

            try:
                specialization = Specialization(self._family, key)
                verify(decode(specialization.export(architecture=target.architecture)))
                self._errors[key, target] = None
            except (ct.TileError, InvalidKernelError) as error:
                self._errors[key, target] = error
        return self._errors[key, target]
