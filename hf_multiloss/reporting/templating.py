"""What the report and the audit's page share: their templates."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined


def templates() -> Environment:
    """They escape all that they are given."""
    found = Environment(
        loader=PackageLoader("hf_multiloss.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    found.filters["figure"] = _figure
    return found


def _figure(value: float | None, form: str = ".3f") -> str:
    if value is None:
        return "\N{EN DASH}"
    return "NaN" if math.isnan(value) else format(value, form)
