"""Templates, in which every value is escaped and made plain."""

from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from precision_lab.errors import plain
from precision_lab.report.colours import colour_of
from precision_lab.report.numbers import scientific

TEMPLATES = Path(__file__).with_name("templates")


def fill(template: Path, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, TEMPLATES]),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, markupsafe.Markup) else plain(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"scientific": scientific, "swatch": _swatch}
    return environment.get_template(template.name).render(values)


def _swatch(regime: str) -> markupsafe.Markup:
    return markupsafe.Markup('<i class="swatch" style="background:{}"></i>').format(colour_of(regime))
