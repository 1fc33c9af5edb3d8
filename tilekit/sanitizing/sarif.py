"""Findings as SARIF 2.1.0, which code hosts and editors show beside the source."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tilekit_reference.ir import Frame
from tilekit_reference.sanitizer import KINDS, Finding

from ..support import storage
from ..support.version import VERSION
from .log import Log

FORMAT = storage.Format(
    "SARIF log of tilekit", 1, (".sarif",), rb'\s*\{.{0,300}"driver": \{\s*"name": "tilekit"'
)
_ROOT = "SRCROOT"


def save(path: Path, log: Log, root: Path) -> None:
    """Files under `root` are named relative to it."""
    # GitHub would raise an alert for a result, even for one that is marked as suppressed.
    waived = [
        _result(finding, root) | {"waived": source} for finding, source in log.waived.values()
    ]
    run = {
        "tool": {"driver": {"name": "tilekit", "version": VERSION, "rules": [*map(_rule, KINDS)]}},
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().rstrip("/") + "/"}},
        "results": [_result(finding, root) for finding in log.findings],
        "properties": {"waived": waived},
    }
    document = {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [run],
    }
    storage.save(path, json.dumps(document, indent=1).encode() + b"\n", FORMAT)


def _rule(name: str) -> dict[str, Any]:
    summary, cause, cure = KINDS[name]
    waiver = f"To accept the finding, end its line with `# tilekit: allow[{name}]`."
    return {
        "id": name,
        "shortDescription": {"text": summary},
        "fullDescription": {"text": cause},
        "help": {"text": f"{cure} {waiver}"},
    }


def _result(finding: Finding, root: Path) -> dict[str, Any]:
    other = "the other access" if finding.other_block else "where the value came from"
    related = [(frame, "called from here") for frame in finding.location[1:]]
    related += [(frame, other) for frame in finding.other_location or ()]
    argument = f", argument `{finding.argument}`" * bool(finding.argument)
    facts = "kernel", "block", "argument", "index", "other_block", "seed"
    return {
        "ruleId": finding.kind,
        "level": "error",
        "message": {"text": f"Kernel {finding.kernel}{argument}: {finding.message}."},
        "locations": [_location(frame, root) for frame in finding.location[:1]],
        "relatedLocations": [
            _location(frame, root) | {"id": number, "message": {"text": text}}
            for number, (frame, text) in enumerate(related)
        ],
        "properties": {name: getattr(finding, name) for name in facts},
    }


def _location(frame: Frame, root: Path) -> dict[str, Any]:
    file = root / frame.file
    artifact = {"uri": file.as_uri()}
    if file.is_relative_to(root):
        artifact = {"uri": quote(file.relative_to(root).as_posix()), "uriBaseId": _ROOT}
    region = {"startLine": max(frame.line, 1), "startColumn": frame.column + 1}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}
