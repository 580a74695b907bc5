"""Transformers' lists of modules to keep in FP32.

`_keep_in_fp32_modules` holds when a model is loaded in FP16, and `_keep_in_fp32_modules_strict` in BF16 too. Each entry
is a regular expression that is searched for in a weight's name. They set the dtype of weights and cast nothing, so the
code adds hooks that do. An operation with no weights is in FP32 only where PyTorch promotes it, after a wide module.
"""

import re

from precision_lab.models.pretrained import Pretrained
from precision_lab.models.staged import HEAD
from precision_lab.numerics.formats import FP16, FP32
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.sites import fold_layers
from precision_lab.studies.find_policy.stacks.fix import Fix, Inexpressible, Translation, lines_of

_OPEN = """\
import {modules}
config = transformers.AutoConfig.from_pretrained({source})
architecture = transformers.MODEL_FOR_{kind}_LM_MAPPING[type(config)]"""
_KEEP = "architecture._keep_in_fp32_modules{strict} = [{patterns}]"
_LOAD = "model = architecture.from_pretrained({source}, dtype=torch.{dtype})"
_CAST_INPUTS = """\
def cast_input(module, args):  # the list widens weights, and casts nothing
    weight = next(module.parameters(recurse=False), None)
    if weight is not None and args and args[0].is_floating_point():
        return args[0].to(weight.dtype), *args[1:]
for name, module in model.named_modules():
    module.register_forward_pre_hook(cast_input)"""
_CAST_OUTPUTS = """\
    if {condition}:
        module.register_forward_hook(lambda module, args, output: output.to(torch.{dtype}))"""

_WRITES_TO_STREAM = r".*\.(attention\.out|cross_attention\.out|mlp\.down|mlp\.experts\.down|post_norm)"
_READS_STREAM = r"(.*\.)?norm"
_LEFT_WIDE = rf"{HEAD}|{_READS_STREAM}|.*\.mlp\.(gate|up|router)"  # the next module casts its own input


def translate(fix: Fix) -> Translation | Inexpressible:
    assert fix.dtype
    if not fix.is_plain_checkpoint:
        return Inexpressible("Search on the original checkpoint, which it loads as floats.")
    asked = {site.scope for site in fix.sites if not site.guard and fix.regime.decide(site)[0] != fix.dtype}
    # T5 lists its `wo` itself, and their output widens the stream.
    own_list = _matching(r".*\.mlp\.down", fix) if _has_encoder(fix) and fix.dtype == FP16 else set()
    has_wide_stream = bool(own_list or asked & _matching(r".*\.residual", fix))
    wide = _wide_modules(fix, asked, own_list, has_wide_stream)
    narrowed = {scope for scope in wide if not _stays_wide(fix, scope, has_wide_stream)}

    promoted = _matching(r".*\.residual", fix) if has_wide_stream else set()
    promoted |= {_beside(scope, "activation") for scope in wide if re.fullmatch(r".*\.(gate|up)", scope)}
    rules = fix.rules((wide | promoted) & {site.scope for site in fix.sites}, format=FP32)
    regime = get_regime(f"{fix.dtype}_fused").model_copy(update={"name": "Transformers", "rules": rules})
    lacking = fold_layers(
        site.scope
        for site in fix.sites
        if fix.regime.decide(site) != fix.base.decide(site) and regime.narrows(site)
        if not {"scores", "softmax"} & set(site.roles) and not site.scope.endswith("embed")
    )
    remarks = ["Its default attention is fused, and keeps the scores in FP32."]
    remarks += ["It always keeps T5's wo in FP32, and so the residual stream."] * bool(own_list)
    if lacking:
        remarks.append(f"It lists only modules with weights, and cannot widen {', '.join(lacking)}.")
    return Translation(_code(fix, wide, narrowed), "python", regime, " ".join(remarks))


def _wide_modules(fix: Fix, asked: set[str], own_list: set[str], has_wide_stream: bool) -> set[str]:
    """The linear layers that the fix widens, and the modules that hand FP32 values to whatever it widens."""
    wide = {scope for scope, site in fix.linears.items() if fix.regime.decide(site)[0] != fix.dtype} | own_list
    wide |= {_beside(s, "up") for s in wide if s.endswith(".down") and _beside(s, "activation") in asked}
    if has_wide_stream:
        wide |= _matching(rf".*layers\.0\.attention\.out|.*\.post_norm|{_READS_STREAM}", fix)
    for scope in list(wide):
        wide.add(_beside(scope, "post_norm" if re.fullmatch(_WRITES_TO_STREAM, scope) else "norm"))
    if HEAD in wide:
        tied = {scope for scope, weight in fix.weights.items() if weight.path == fix.weights[HEAD].path}
        wide |= {fix.checkpoint.stages[-1].scope, *tied}
    return fix.sharing_modules(wide & fix.weights.keys())


def _stays_wide(fix: Fix, scope: str, has_wide_stream: bool) -> bool:
    """Whether a wide module's output is left in FP32. Attention needs its three inputs in one dtype."""
    if re.fullmatch(_WRITES_TO_STREAM, re.sub(r"\.experts\..*", ".experts.down", scope)):
        return has_wide_stream or _beside(scope, "post_norm") in fix.weights.keys() - {scope}
    return bool(re.fullmatch(_LEFT_WIDE, scope))


def _code(fix: Fix, wide: set[str], narrowed: set[str]) -> str:
    assert fix.dtype
    source, embeddings = fix.checkpoint.source, {s for s in narrowed if fix.weights[s].role == "embedding"}
    others = "|".join(fix.module_patterns(narrowed - embeddings))
    conditions = ["isinstance(module, torch.nn.Embedding)"] * bool(embeddings)
    conditions += [f're.fullmatch(r"{others}", name)'] * bool(others)
    template = [_OPEN, _KEEP, _LOAD, _CAST_INPUTS, *[_CAST_OUTPUTS] * bool(conditions)] if wide else [_OPEN, _LOAD]
    revision = f", revision={source.revision!r}" if source.repo and "@" in source.name else ""
    return "\n".join(template).format(
        modules="re, " * bool(others) + "torch, transformers",
        source=repr(str(source.folder or source.repo)) + revision,
        kind="SEQ_TO_SEQ_CAUSAL" if _has_encoder(fix) else "CAUSAL",
        strict="_strict" * (fix.dtype != FP16),
        patterns=lines_of(rf'r"^{pattern}\."' for pattern in fix.module_patterns(wide)),
        dtype=fix.dtype.dtype.name,
        condition=" or ".join(conditions),
    )


def _has_encoder(fix: Fix) -> bool:
    return isinstance(fix.checkpoint, Pretrained) and fix.checkpoint.stages[0].is_encoder


def _matching(pattern: str, fix: Fix) -> set[str]:
    return {site.scope for site in fix.sites if re.fullmatch(pattern, site.scope)}


def _beside(scope: str, name: str) -> str:
    return f"{scope.rpartition('.')[0]}.{name}"
