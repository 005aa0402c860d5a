"""Code generation for an integer network: a C library, its optimized kernels, and their cost."""

import jinja2
import numpy as np

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("mpc2c.codegen"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters["c_float"] = lambda value: f"{np.float32(value)!s}f"


def render_template(template_name: str, /, **context: object) -> str:
    """Render `templates/{template_name}.j2`.

    Pass plain values and not the network's objects, because templates are not type-checked.
    """
    return _ENVIRONMENT.get_template(f"{template_name}.j2").render(context)
