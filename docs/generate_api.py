"""Write docs/api.md from the docstrings: `python docs/generate_api.py`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import zsdugp

OUTPUT_PATH = Path(__file__).with_name("api.md")
SIMULATION_NAMES = (
    "patterns.Pattern",
    "scanner.simulate_scan",
    "scanner.simulate_low_field_scan",
    "interference.add_sense_channels",
    "qalas.simulate_qalas_plane",
    "qalas.paper_masks",
)
# Other members are internal, and may change between releases.
PUBLIC_MEMBER_NAMES = {"close", "embedded_lines", "fell_back", "from_yaml", "load", "replace", "save"}
HIDDEN_NAMES = {"self", "models"}  # of parameters


def render_reference() -> str:
    # Functions first, then classes, then exceptions.
    names = sorted(zsdugp.__all__, key=lambda name: (name.endswith("Error"), name[0].isupper(), name != "reconstruct"))
    paths = [f"zsdugp.{name}" for name in [*names, *(f"simulation.{name}" for name in SIMULATION_NAMES)]]
    paths[4:4] = ["gadget.read_kspace", "gadget.reconstruct_file", "gadget.KSpaceFrame"]
    blocks = ["# API reference", "Generated from the docstrings by `python docs/generate_api.py`."]
    for path in paths:
        blocks += [f"## {path}", *render_object(path.rpartition(".")[2], resolve_name(path))]
    return "\n\n".join(blocks) + "\n"


def render_object(name: str, value: Any) -> Iterator[str]:
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{inspect.getdoc(value)} Derives from {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
        return
    yield f"```python\n{name}{format_parameters(value)}\n```"
    yield format_docstring(inspect.getdoc(value) or "")
    if inspect.isclass(value) and (members := list(render_members(value))):
        yield "\n".join(members)


def render_members(owner: type) -> Iterator[str]:
    for name, member in vars(owner).items():
        if name in PUBLIC_MEMBER_NAMES:
            parameters = "" if isinstance(member, property) else format_parameters(getattr(owner, name))
            yield f"- `.{name}{parameters}`: {member.__doc__.splitlines()[0]}"


def format_parameters(function: Any) -> str:
    """Return the signature without annotations, which differ between Python releases."""
    if hasattr(function, "model_fields"):
        return "(**settings)"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in HIDDEN_NAMES]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def format_docstring(text: str) -> str:
    """Convert Google-style sections to Markdown lists, and doctests to code blocks."""
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^(Args|Attributes|Returns|Raises):$", r"**\1**\n", text)
    text = re.sub(r"(?m)^ {4}([*\w, ]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^>>> .*(\n.+)*", lambda match: f"```python\n{match[0]}\n```", text.replace("\n    ", "\n"))


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference())
