"""Picks a configuration that works, for a call that has no tuned choice and cannot be tuned."""

import contextlib

import cuda.tile as ct

from tilekit_reference.errors import InvalidKernelError

from ..core.backend import Backend, Launch
from ..core.specialization import Specialization, Target
from ..errors import ArgumentError
from ..warmup.screening import no_configuration_works
from .calls import TunedCall
from .space import Variant

REFUSALS = ct.TileError, InvalidKernelError
"""What cuTile raises for a configuration that makes no sense."""


def is_warm(variant: Variant, call: TunedCall, backend: Backend) -> bool:
    with contextlib.suppress(ArgumentError):
        return all(_is_loaded(launch, backend.target) for launch in call.launches(variant))
    return False


def _is_loaded(launch: Launch, target: Target) -> bool:
    return bool(launch.family.loaded(launch.arguments.key, target))


class Fallbacks:
    def __init__(self) -> None:
        self._errors: dict[tuple[Specialization, Target], Exception | None] = {}

    def warm(
        self, preferred: list[Variant], variants: list[Variant], call: TunedCall, backend: Backend
    ) -> Variant:
        """One that needs no compile, if there is any."""
        for variant in dict.fromkeys((*preferred, *variants)):
            if is_warm(variant, call, backend):
                return variant
        return preferred[0] if preferred else self.first_valid(variants, call, backend)

    def first_valid(self, variants: list[Variant], call: TunedCall, backend: Backend) -> Variant:
        errors: list[Exception] = []
        for variant in variants:
            try:
                launches = call.launches(variant)
                for launch in launches if backend.target.architecture else ():
                    backend.check_grid(launch.grid)
            except ArgumentError as error:
                errors.append(error)
                continue
            failures = (self.compile_error(launch, backend.target) for launch in launches)
            if (failure := next(filter(None, failures), None)) is None:
                return variant
            errors.append(failure)
        raise no_configuration_works(call.space.binder.kernel, variants[0].config, errors[0])

    def compile_error(self, launch: Launch, target: Target) -> Exception | None:
        """Why it cannot be compiled. Only the front end is asked, so nothing becomes warm."""
        if _is_loaded(launch, target):
            return None
        if (place := (launch.specialization, target)) not in self._errors:
            from tilekit_reference.ir.bytecode import decode
            from tilekit_reference.ir.verify import verify

            try:
                verify(decode(launch.specialization.export(architecture=target.architecture)))
                self._errors[place] = None
            except REFUSALS as error:
                self._errors[place] = error
        return self._errors[place]
