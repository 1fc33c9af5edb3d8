"""Bundles: a manifest's kernels compiled for several GPUs, in one file that needs no tileiras."""

import shlex
import zipfile
from collections.abc import Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path

import cuda.tile as ct

from .. import backends, driver
from ..backends.cuda import context, cubins
from ..backends.cuda.backend import CudaBackend
from ..backends.cuda.cubins import Cubin
from ..compiler import tileiras
from ..core import modes
from ..core.keys import CacheKey, details
from ..core.specialization import Specialization, Target
from ..errors import ArgumentError, CompilerError, TilekitError
from ..support import caller, storage
from ..support.version import VERSION
from ..tuning import choices
from ..warmup import report
from ..warmup.report import Job, WarmupReport
from . import bundle_file, manifest, version1_hints, warmup
from .bundle_file import Bundle, Compiled, Origin
from .manifest import Entry, PathLike


def export_bundle(
    manifest_path: PathLike, path: PathLike, targets: Sequence[str], *, workers: int | None = None
) -> WarmupReport:
    """Compiles what a manifest names for each target, with or without a GPU."""
    targets = [modes.check_target(t) for t in ([targets] if isinstance(targets, str) else targets)]
    if not targets:
        raise ArgumentError("`targets` is empty. Name an architecture, such as 'sm_90'.")
    return _export(manifest.read(manifest_path), path, targets, workers)


def migrate(path: PathLike, destination: PathLike, workers: int | None = None) -> None:
    """Writes a manifest or a bundle of any version again, as this release would have made it."""
    if zipfile.is_zipfile(path):
        old = bundle_file.read(path)
        _export(old.entries, destination, old.targets, workers)
    else:
        manifest.write(destination, manifest.read(path))


def _planned(entries: list[Entry], target: str) -> list[Specialization]:
    calls = [call for entry in entries if "operation" in entry for call in manifest.calls(entry)]
    chosen = manifest.chosen(entries)
    needed = (call.specializations(target, tokens, chosen) for call, tokens in calls)
    return list({specialization: 0 for each in needed for specialization in each})


def _export(
    entries: list[Entry], path: PathLike, targets: list[str], workers: int | None
) -> WarmupReport:
    storage.check_destination(Path(path), bundle_file.FORMAT)
    compiler = tileiras.find()
    versions = {"tilekit": VERSION, "cuda_tile": ct.__version__, "tileiras": compiler.version}
    bundle = Bundle(versions | {"bytecode": compiler.bytecode_version}, targets, entries)
    source = cache(partial(Specialization.export, with_lines=False))

    def add(target: str, specialization: Specialization) -> CacheKey:
        # Code in memory may be older than the globals that the fingerprint will see.
        key = specialization.key
        cubin = specialization.compiled(
            partial(cubins.compile, architecture=target, with_lines=False)
        )
        compiled = Compiled(key.kernel, cubin.image, sorted(cubin.written))
        bundle.code[Origin.of(source(specialization), details(key).options, target)] = compiled
        specialization.install(Target("cuda", target), cubin)
        return key

    own = [(entry, manifest.candidates(entry)) for entry in entries if manifest.is_kernel(entry)]
    jobs: list[Job] = [
        (manifest.title(entry), partial(warmup.build_entry, partial(add, target), entry, found))
        for entry, found in own
        for target in targets
    ]
    jobs += [(s.key.kernel, partial(add, t, s)) for t in targets for s in _planned(entries, t)]
    outcome = report.run(jobs, workers).check()
    pairs = zip(product(own, targets), outcome.results, strict=False)
    built = {id(entry) for ((entry, _), _), result in pairs if result.key}
    bundle.entries = [e for e in entries if id(e) in built or not manifest.is_kernel(e)]
    bundle_file.write(path, bundle)
    return outcome


def load_bundle(path: PathLike) -> list[CacheKey]:
    """Makes a bundle's kernels warm, or none of them. A bundle is code: load only your own."""
    bundle = bundle_file.read(path)
    here = CudaBackend(None, None) if backends.may_use_gpu() else None
    if here and here.architecture not in bundle.targets:
        raise TilekitError(
            f"Bundle {path} holds code for {', '.join(bundle.targets)}, and this GPU is"
            f" {here.architecture}. Export it again with that target."
        )
    targets = [t for t in bundle.targets if not here or t in driver.architectures()]
    found: dict[tuple[Specialization, str], Cubin | None] = {}
    for entry in bundle.entries:
        if manifest.is_kernel(entry):
            found |= _own_code(path, bundle, entry, targets)
    for target in targets:
        for specialization in _planned(bundle.entries, target):
            source = specialization.export(with_lines=False)
            found[specialization, target] = _stored(bundle, specialization, source, target)
    chosen = manifest.chosen(bundle.entries)
    _rebuild(path, [wanted for wanted, cubin in found.items() if cubin is None])
    for (specialization, target), cubin in found.items():
        if cubin:
            specialization.install(Target("cuda", target), cubin)
        if here and target == here.architecture:
            here.warm(specialization)
    for entry in bundle.entries:
        for operation, tokens in manifest.calls(entry) if "operation" in entry else ():
            operation.note_use(tokens)
    for choice in chosen:
        choices.remember(*choice)
    context.bundled.update(bundle.targets)
    return [specialization.key for specialization in dict.fromkeys(s for s, _ in found)]


def _stored(
    bundle: Bundle, specialization: Specialization, source: bytes, target: str
) -> Cubin | None:
    key = specialization.key
    if (compiled := bundle.code.get(Origin.of(source, details(key).options, target))) is None:
        return None
    written = cubins.written_by(source) if compiled.written is None else frozenset(compiled.written)
    return Cubin(key, compiled.image, written, bundle.made_with["bytecode"])


def _own_code(
    path: PathLike, bundle: Bundle, entry: Entry, targets: list[str]
) -> dict[tuple[Specialization, str], Cubin | None]:
    """The code of a user's kernel. None where its source is the same, and its code unsound."""
    found: dict[tuple[Specialization, str], Cubin | None] = {}
    for specialization in manifest.candidates(entry):
        try:
            source = specialization.export(with_lines=False)
            old = version1_hints.bytecode(specialization) if bundle.version == 1 else None
        except (ct.TileError, TypeError, ValueError):
            continue  # the kernel no longer even takes these arguments
        stored = {t: _stored(bundle, specialization, old or source, t) for t in targets}
        if entry.get("optional"):  # it need not have compiled for every target
            found |= {(specialization, t): cubin for t, cubin in stored.items() if cubin}
            if specialization.key not in specialization.family.ready:
                specialization.family.optional.add(specialization.key)
        elif all(stored.values()):
            is_sound = old is None or version1_hints.has_same_control_flow(old, source)
            found |= {(specialization, t): c if is_sound else None for t, c in stored.items()}
    if not (found or entry.get("optional")):
        raise TilekitError(
            f"Bundle {path} does not match the source of kernel {entry['kernel']}: the kernel, a"
            " helper or a global has changed, or cuda-tile has (then"
            f" {bundle.made_with.get('cuda_tile')}, now {ct.__version__}). Export the bundle again."
        )
    return found


def _rebuild(path: PathLike, stale: list[tuple[Specialization, str]]) -> None:
    if not stale:
        return
    kernels = ", ".join(sorted({specialization.key.kernel for specialization, _ in stale}))
    problem = f"Bundle {path} holds no code that this release can serve for {kernels}"
    cure = f"Where tileiras is installed, run `tilekit migrate {shlex.quote(str(path))}`."
    try:
        tileiras.find()
    except CompilerError:
        raise CompilerError(f"{problem}, and there is no tileiras to rebuild it. {cure}") from None
    caller.warn(f"{problem}, so it is being rebuilt. {cure}")

    def build(specialization: Specialization, target: str) -> CacheKey:
        CudaBackend(None, target).warm(specialization)
        return specialization.key

    report.run([(s.key.kernel, partial(build, s, target)) for s, target in stale]).check()
