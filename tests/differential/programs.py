"""From a seed to a program, and to the one way in which it is run."""

import random
from dataclasses import dataclass, replace

from tests.differential import steps
from tests.differential.faults import FAULTS
from tests.differential.steps import EVERY_STEP, HAZARDS, Draw, Step

FRAMEWORKS = ("jax", "linen", "torch")
_MISLEADING = ["loss", "norm", "AttentionWithQKNorm", "softmax", "positions", "head", "RMSNorm", "router"]
_LIBRARY_PATHS = ["jax/net.py", "jax/_src/nn/functions.py", "flax/linen/normalization.py", "torch/nn/functional.py"]


@dataclass(frozen=True)
class Naming:
    """What a program's parts are called and where its file lies. Neither changes what it computes."""

    names: tuple[str, ...] = ("first", "second", "third")
    path: str = "project/net.py"
    has_scopes: bool = True  # modules have them in any case


@dataclass(frozen=True)
class Program:
    seed: int
    framework: str
    steps: tuple[Step, ...]
    format: str
    backward: bool
    autocast: bool = False
    naming: Naming = Naming()

    @property
    def regime(self):
        if self.framework != "torch":
            return self.format
        return f"{self.format}_amp" if self.autocast else f"{self.format}_fused"


def random_program(seed, framework):
    """Two or three steps, of which one may be harsh."""
    choices = random.Random(f"{framework} program {seed}")
    is_torch = framework == "torch"
    draw = Draw(choices, choices.choice(["bf16", "fp16"]), is_torch)
    chain = [steps.linear(draw), *(choices.choice(EVERY_STEP)(draw) for _ in range(choices.choice([1, 2])))]
    if choices.random() < 0.85:
        chain[-1] = choices.choice(HAZARDS[draw.format])(replace(draw, harsh=True))
    backward, autocast = choices.random() < 0.35, is_torch and choices.random() < 0.4
    if not backward:  # a gradient passes only through what follows its parameter
        choices.shuffle(chain)
    naming = Naming(has_scopes=choices.random() < 0.5)
    return Program(seed, framework, tuple(chain), draw.format, backward, autocast, naming)


def disguised(program):
    """The same program under misleading names, or in a file that looks like a library's, or both."""
    choices = random.Random(f"{program.framework} disguise {program.seed}")
    renamed = Naming(names=tuple(choices.sample(_MISLEADING, 3)))
    path = choices.choice(_LIBRARY_PATHS)
    both = replace(renamed, path=path)
    return replace(program, naming=choices.choice([renamed, renamed, both, both, replace(program.naming, path=path)]))


def planted_program(seed, framework):
    """A program with one fault, the same with that fault cured, and the fault. Consecutive seeds take each in turn."""
    choices = random.Random(f"{framework} fault {seed}")
    plant, formats = FAULTS[seed % len(FAULTS)]
    draw = Draw(choices, choices.choice(formats), framework == "torch")
    fault = plant(draw)
    before = choices.choice([steps.linear, steps.stock_norm, steps.attention, steps.handwritten_norm])(draw)
    if fault.needs_gradient:
        before = steps.linear(draw)
    after = choices.choice([steps.linear, steps.rotary, steps.large_product])(draw)
    naming = Naming(has_scopes=choices.random() < 0.5)
    program = Program(seed, framework, (before, fault.step, after), draw.format, fault.needs_gradient, naming=naming)
    if choices.random() < 0.5:
        program = disguised(program)
    return program, replace(program, steps=(before, fault.cure, after)), fault
