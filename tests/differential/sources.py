"""A program as a source file that stands alone.

Each file defines `model`, its scalar `objective` and their `arguments`. One for JAX also defines `gradient`.
"""

import contextlib
import importlib.util
import sys
import tempfile
from pathlib import Path
from string import Template
from textwrap import indent

from tests.differential.steps import SIZE

_INPUTS = "x, places, tokens"
_JAX = {"xp": "jnp", "nn": "jax.nn", "to": "astype", "rsqrt": "jax.lax.rsqrt"}
_WORDS = {
    "jax": _JAX | {"linear": '(x @ p["Dense_0"]["kernel"] + p["Dense_0"]["bias"])', "norm": "jax.nn.standardize(x)"},
    "linen": _JAX | {"linear": f"nn.Dense({SIZE})(x)", "norm": "nn.LayerNorm()(x)"},
    "torch": {
        "xp": "torch",
        "nn": "F",
        "to": "to",
        "rsqrt": "torch.rsqrt",
        "linear": "self.linear(x)",
        "norm": "self.norm(x)",
    },
}
_IMPORTS = {
    "jax": "import jax\nimport jax.numpy as jnp\nimport numpy as np",
    "linen": "import flax.linen as nn\nimport jax\nimport jax.numpy as jnp\nimport numpy as np",
    "torch": "import numpy as np\nimport torch\nimport torch.nn.functional as F",
}
_DATA = f"""\
def normal(*shape):
    return rng.normal(size=shape).astype("float32")


rng = np.random.default_rng($seed)
inputs = normal({SIZE}, {SIZE}), np.arange({SIZE}, dtype="int32"), np.arange({SIZE}) >= 3
direction = normal({SIZE}, {SIZE})"""
_FLAX_LAYERS = {
    "linear": f'"Dense_0": {{"kernel": normal({SIZE}, {SIZE}) / 6, "bias": normal({SIZE}) / 6}}',
    "norm": f'"LayerNorm_0": {{"scale": 1 + normal({SIZE}) / 6, "bias": normal({SIZE}) / 6}}',
}
_TORCH_LAYERS = {
    "linear": [
        f"self.linear = torch.nn.Linear({SIZE}, {SIZE})",
        f"self.linear.weight.data = torch.tensor(normal({SIZE}, {SIZE}) / 6)",
        f"self.linear.bias.data = torch.tensor(normal({SIZE}) / 6)",
    ],
    "norm": [f"self.norm = torch.nn.LayerNorm({SIZE})"],
}
_JAX_ENDING = f"""\
def objective(params, {_INPUTS}):
    return (model(params, {_INPUTS}).astype("float32") * direction).sum() / {SIZE}


def gradient(*arguments):
    return [each for each in jax.tree.leaves(jax.grad(objective, (0, 1))(*arguments)) if each.ndim == 2]


arguments = jax.tree.map(jnp.asarray, (params, *inputs))"""
_TORCH_ENDING = f"""\
class Objective(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("direction", torch.tensor(direction))

    def forward(self, {_INPUTS}):
        return (self.model({_INPUTS}).float() * self.direction.float()).sum() / {SIZE}


model = Net()
objective = Objective(model)
arguments = tuple(map(torch.tensor, inputs))"""


def source(program):
    parts = list(zip(program.naming.names, program.steps, strict=False))
    definitions = {"jax": _functions, "linen": _linen_modules, "torch": _torch_modules}[program.framework]
    data = Template(_DATA).substitute(seed=program.seed)
    return "\n\n\n".join([_IMPORTS[program.framework], data, *definitions(parts, program.naming)]) + "\n"


@contextlib.contextmanager
def imported(program):
    """The program as a Python module, whose file lasts as long as the context."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder).resolve() / program.naming.path
        path.parent.mkdir(parents=True)
        path.write_text(source(program))
        spec = importlib.util.spec_from_file_location(f"net_{Path(folder).name}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            yield module
        finally:
            del sys.modules[spec.name]


def _block(header, *lines):
    return header + "\n" + indent("\n".join(lines), "    ")


def _spelled(text, framework, **tables):
    return Template(text).substitute(_WORDS[framework], **tables)


def _body(name, step, framework):
    prefix = "self." if framework == "torch" else f"{name}_"
    tables = {table: prefix + table for table in step.tables}
    return [*(_spelled(line, framework, **tables) for line in step.lines), "return x"]


def _constants(parts):
    for name, step in parts:
        for table, expression in step.tables.items():
            yield f'{name}_{table} = ({_spelled(expression, "jax")}).astype("float32")'


def _parameters(parts, layers):
    entries = [
        f'"{name}": {{{", ".join(layers[each] for each in step.layers if each in layers)}}},' for name, step in parts
    ]
    return _block("params = {", *entries) + "\n}"


def _functions(parts, naming):
    yield from _constants(parts)
    calls = []
    for name, step in parts:
        yield _block(f"def {name}(p, {_INPUTS}):", *_body(name, step, "jax"))
        call = f'x = {name}(params["{name}"], {_INPUTS})'
        calls.append(_block(f'with jax.named_scope("{name}"):', call) if naming.has_scopes else call)
    yield _block(f"def model(params, {_INPUTS}):", *calls, "return x")
    yield _parameters(parts, {"linear": _FLAX_LAYERS["linear"]})
    yield _JAX_ENDING


def _linen_modules(parts, naming):
    def module(name, *lines):
        return _block(f"class {name}(nn.Module):", "@nn.compact", _block(f"def __call__(self, {_INPUTS}):", *lines))

    yield from _constants(parts)
    for name, step in parts:
        yield module(name, *_body(name, step, "linen"))
    yield module("Net", *(f'x = {name}(name="{name}")({_INPUTS})' for name, _ in parts), "return x")
    yield _parameters(parts, _FLAX_LAYERS)
    yield 'model, params = Net().apply, {"params": params}'
    yield _JAX_ENDING


def _torch_modules(parts, naming):
    def module(name, members, lines):
        constructor = _block("def __init__(self):", "super().__init__()", *members)
        forward = _block(f"def forward(self, {_INPUTS}):", *lines)
        return _block(f"class {name}(torch.nn.Module):", constructor, "", forward)

    for name, step in parts:
        layers = [line for layer in step.layers for line in _TORCH_LAYERS[layer]]
        buffers = [
            f'self.register_buffer("{table}", torch.as_tensor({_spelled(expression, "torch")}).float())'
            for table, expression in step.tables.items()
        ]
        yield module(name, [*layers, *buffers], _body(name, step, "torch"))
    members = [f"self.{name} = {name}()" for name, _ in parts]
    yield module("Net", members, [*(f"x = self.{name}({_INPUTS})" for name, _ in parts), "return x"])
    yield _TORCH_ENDING
