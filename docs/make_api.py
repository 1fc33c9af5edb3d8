"""Writes api.md from the source. Run it after a change to a public signature or docstring."""

import ast
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = ("", ".errors", ".debug", ".jit_cache", ".testing", ".testing.strategies", ".moe")
RETURNED = {
    "launcher": ["Launcher"],
    "tuning.kernels": ["Autotuner", "TunedLauncher"],
    "tuning.functions": ["TunedFunction"],
    "tuning.trials": ["TuningReport", "Trial"],
    "tuning.benchmarking": ["Timing"],
    "inspection.report": ["Report"],
    "inspection.advice": ["Advice"],
    "inspection.cost": ["Cost"],
    "warmup.report": ["WarmupReport", "WarmupResult"],
    "core.specialization": ["Counters"],
    "backends.cuda.status": ["GpuStatus"],
}
"""The classes of results, which programs neither import nor construct."""
NOT_CONSTRUCTED = {"TileKernel", "CacheKey", "Entry"}.union(*RETURNED.values())
HEAD = """# API reference

Every public name, with its signature. `python docs/make_api.py` writes this page from the source,
and a test fails when it is out of date. The other pages explain how the parts work together.
"""


def source_of(node, scope):
    """With the values of private constants, which a reader cannot look up."""
    text = re.sub(r"\b_[A-Z_]+\b", lambda name: repr(scope[name[0]]), ast.unparse(node))
    return text.replace("'", '"')


def signature(name, function, scope, is_method=False):
    decorators = " ".join(map(ast.unparse, function.decorator_list))
    returns = source_of(function.returns, scope).strip('"')
    if "property" in decorators:
        return f"{name}: {returns}"
    parameters = source_of(function.args, scope)
    if is_method or "composite" in decorators:  # which takes `draw` first
        parameters = parameters.partition(", ")[2].removeprefix("/, ")
    returns = f"st.SearchStrategy[{returns}]" if "composite" in decorators else returns
    return f"{name}({parameters})" + f" -> {returns}" * (function.name != "__init__")


def block(text, node):
    code = text and f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"
    return "\n\n".join(filter(None, [code, ast.get_docstring(node)]))


def class_entry(name, node, scope):
    constructor, fields, members = "", [], []
    for item in node.body:
        if isinstance(item, ast.FunctionDef) and item.name == "__init__":
            constructor = signature(name, item, scope, is_method=True)
        elif isinstance(item, ast.FunctionDef) and not item.name.startswith("_"):
            words = (ast.get_docstring(item) or "").split()
            members.append(" ".join([f"`{signature(item.name, item, scope, True)}`", *words]))
        elif isinstance(item, ast.AnnAssign):
            text = source_of(item, scope).partition(" = field(")[0].replace("_: KW_ONLY", "*")
            fields += [text] * (not text.startswith("_"))
        elif isinstance(item, ast.Assign):
            names = ast.unparse(item.targets[0]).strip("()").split(", ")
            members += [f"`{own}`" for own in names if not own.startswith("_")]
    if name in NOT_CONSTRUCTED:
        constructor, members = "", [*(f"`{own.partition(' = ')[0]}`" for own in fields), *members]
    elif fields:
        constructor = f"{name}({', '.join(fields)})"
    listed = "\n".join(f"- {member}" for member in members)
    return "\n\n".join(filter(None, [block(constructor, node), listed]))


def definition_of(thing):
    """The last one of its name, which follows any overloads."""
    nodes = ast.parse(inspect.getsource(import_module(thing.__module__))).body
    return [node for node in nodes if getattr(node, "name", None) == thing.__name__][-1]


def entry(name, thing):
    if inspect.ismodule(thing):
        return ""
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return (
            f"### {name}\n\nAn annotation, which [Kernels](kernels.md#the-decorator) describes.\n"
        )
    node, scope = definition_of(thing), vars(import_module(thing.__module__))
    if isinstance(node, ast.ClassDef):
        return f"### {name}\n\n{class_entry(name, node, scope)}\n"
    return f"### {name}\n\n{block(signature(name, node, scope), node)}\n"


def page():
    parts, seen = [HEAD], {}
    for suffix in MODULES:
        module = import_module(f"tilekit{suffix}")
        parts.append(f"## {module.__name__}\n")
        for name in module.__all__:
            thing = getattr(module, name)
            if (first := seen.setdefault(id(thing), module)) is module:
                parts.append(entry(name, thing))
            else:
                parts.append(f"### {name}\n\nThe same as `{first.__name__}.{name}`.\n")
    parts.append("## Results\n\nThe calls above return these. Programs do not import them.\n")
    for place, names in RETURNED.items():
        parts += [entry(name, getattr(import_module(f"tilekit.{place}"), name)) for name in names]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page())
