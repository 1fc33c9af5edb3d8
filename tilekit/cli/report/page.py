"""The report's HTML. It has no scripts, and everything that a user wrote is escaped."""

import base64
import linecache
import math
import os
from collections import defaultdict
from html import escape

from ...inspection.advice import Advice
from . import pictures
from .survey import Map, Survey

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>tilekit report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 64rem; margin: 1.5rem auto;
       padding: 0 1rem }
h2 { border-top: 1px solid #d0d7de; padding-top: 1rem; font-size: 1.2rem }
small, figcaption span { color: #57606a; font-weight: normal }
pre, table { font: 13px/1.5 ui-monospace, monospace }
pre { background: #fff0ef; border-left: 4px solid #dc1e1e; padding: .6rem; white-space: pre-wrap;
      overflow-wrap: anywhere }
.source { overflow-x: auto } table { border-collapse: collapse; width: 100%; margin: .5rem 0 }
td, th { padding: 0 .5rem; text-align: right; white-space: pre; color: #57606a }
td:last-child, th:last-child { text-align: left; width: 100%; color: inherit }
th { background: #f6f8fa } .found { background: #ffd9d6 } mark { background: #dc1e1e; color: #fff }
.advice { background: #fff8c5 } .advice td:last-child { white-space: normal }
.maps { display: flex; flex-wrap: wrap; gap: 1.2rem } figure { margin: 0; max-width: 20rem }
img { image-rendering: pixelated; border: 1px solid #8c959f; max-width: 100% }
i { display: inline-block; width: .9em; height: .9em; border: 1px solid #8c959f; margin: 0 .2em }
</style><h1>tilekit report</h1>"""
_PICTURE_SIDE, _THINNEST = 300, 24


def render(surveys: list[Survey], launches: int, advice: dict[str, list[Advice]]) -> str:
    findings = sum(len(survey.findings) for survey in surveys)
    summary = f"<p>{findings} finding(s). {len(surveys)} of {launches} launch(es) are shown.</p>"
    swatches = "".join(map(_swatch, pictures.BLOCKS))
    legend = (
        f"<p>{swatches} one block (0, 1, 2, …) {_swatch(pictures.UNTOUCHED)} no block"
        f" {_swatch(pictures.OVERLAP)} written by several {_swatch(pictures.SHARED_READ)} read by"
        " several</p>"
    )
    return "\n".join(
        [
            _HEAD,
            summary,
            legend,
            *(_launch(survey, advice.get(survey.kernel, [])) for survey in surveys),
            "</html>",
        ]
    )


def _relative(text: str) -> str:
    """A page gets passed round, and is clearer without the author's directories."""
    return text.replace(f"{os.getcwd()}{os.sep}", "")


def _swatch(colour: tuple[int, int, int]) -> str:
    return f'<i style="background: rgb{colour}"></i>'


def _launch(survey: Survey, advice: list[Advice]) -> str:
    title = f"{escape(survey.kernel)} <small>launch {survey.number}, grid {survey.grid}</small>"
    return "\n".join(
        [
            f"<h2>{title}</h2>",
            *(f"<pre>{escape(_relative(str(finding)))}</pre>" for finding in survey.findings),
            f'<div class="source">{_source(survey, advice)}</div>',
            f'<div class="maps">{"".join(map(_figure, survey.maps))}</div>',
        ]
    )


def _size(count: int) -> str:
    power = min(int(math.log2(count or 1)) // 10, 3)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}" if count else ""


def _source(survey: Survey, advice: list[Advice]) -> str:
    kinds: dict[tuple[str, int], set[str]] = defaultdict(set)
    for finding in survey.findings:
        for frame in (*finding.location, *(finding.other_location or ())):
            kinds[frame.file, frame.line].add(finding.kind)
    functions: dict[tuple[str, str], list[int]] = defaultdict(list)
    for file, line, function in sorted(survey.lines):
        functions[file, function].append(line)
    rows = []
    for (file, function), lines in functions.items():
        title = escape(f"{function} in {_relative(file)}")
        rows.append(f"<tr><th>line<th>read<th>written<th>{title}")
        for line in range(lines[0], lines[-1] + 1):
            found = sorted(kinds.get((file, line), ()))
            read, written = (_size(survey.moved[file, line, verb]) for verb in ("read", "written"))
            text = escape(linecache.getline(file, line).rstrip())
            marks = "".join(f" <mark> {kind} </mark>" for kind in found)
            style = ' class="found"' if found else ""
            rows.append(f"<tr{style}><td>{line}<td>{read}<td>{written}<td>{text}{marks}")
            rows += [
                f'<tr class="advice"><td><td><td><td><b>{item.kind}</b>: {escape(item.message)}'
                for item in advice
                if (item.file, item.line) == (file, line)
            ]
    return f"<table>{''.join(rows)}</table>"


def _figure(map: Map) -> str:
    picture, name = map.picture, escape(map.array)
    scale = _PICTURE_SIDE / max(picture.width, picture.height)
    width, height = (
        max(round(side * scale), _THINNEST) for side in (picture.width, picture.height)
    )
    facts = f"{picture.untouched} elements by no block, {picture.shared} by several"
    return (
        f'<figure><img alt="Where {name} was {map.verb}" width="{width}" height="{height}"'
        f' src="data:image/png;base64,{base64.b64encode(picture.png).decode()}">'
        f"<figcaption><b>{name}</b> {list(map.shape)}, {map.verb}<br>"
        f"<span>{facts}{'; ' * bool(picture.note)}{picture.note}</span></figcaption></figure>"
    )
