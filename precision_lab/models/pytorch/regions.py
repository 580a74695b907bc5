"""A module's `with torch.no_grad()` and `with torch.autocast(…)`, which decomposing its graph would flatten."""

import contextlib
import warnings
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def refusing_absent_devices() -> Iterator[None]:
    """Where there is no GPU, PyTorch drops a region for one with a warning. Its other warnings are about itself."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*Disabling autocast")
        yield


def keep_regions(program: torch.export.ExportedProgram) -> None:
    """Detaches what is computed without gradients. Autocast on the CPU needs nothing, as it is decomposed to casts."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            if node.target is torch.ops.higher_order.wrap_with_autocast and node.args[0] != "cpu" and node.args[2]:
                raise RuntimeError(f"Disabling autocast for {node.args[0]}")  # in the words of that warning
            if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                _detach_results(part.get_submodule(node.args[1].target))


def _detach_results(region: torch.fx.GraphModule) -> None:
    output = region.graph.output_node()
    for result in output.all_input_nodes:
        if isinstance(result.meta.get("val"), torch.Tensor) and result.meta["val"].is_floating_point():
            with region.graph.inserting_before(output):
                detached = region.graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            output.replace_input_with(result, detached)
    region.recompile()
