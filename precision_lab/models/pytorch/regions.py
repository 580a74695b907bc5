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
    """Detaches what is computed without gradients. Autocast on the CPU is decomposed to casts."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            if node.target is torch.ops.higher_order.wrap_with_autocast and node.args[0] != "cpu" and node.args[2]:
                raise RuntimeError(f"Disabling autocast for {node.args[0]}")  # in the words of that warning
            if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                _detach_results(part.get_submodule(node.args[1].target))


def open_regions(program: torch.export.ExportedProgram) -> None:
    """Puts each region's nodes in its place. Decomposed as one call, they would lose their modules and lines."""
    regions = (torch.ops.higher_order.wrap_with_autocast, torch.ops.higher_order.wrap_with_set_grad_enabled)
    while region := next((node for node in program.graph.nodes if node.target in regions), None):
        _open_up(program, region)


def _open_up(program: torch.export.ExportedProgram, region: torch.fx.Node) -> None:
    outer, graph = program.graph_module, program.graph
    is_autocast = region.target is torch.ops.higher_order.wrap_with_autocast
    count = 4 if is_autocast else 1  # of its settings, which its body and then its operands follow
    settings, (attribute, *operands) = region.args[:count], region.args[count:]
    inner = outer.get_submodule(attribute.target)
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(region):
        mode = graph.call_function(torch.amp.autocast_mode._enter_autocast, settings) if is_autocast else None
        results = graph.graph_copy(inner.graph, copies)
        if mode:
            graph.call_function(torch.amp.autocast_mode._exit_autocast, (mode,))
    for node in inner.graph.find_nodes(op="get_attr"):  # regions within it
        copies[node].target = f"{attribute.target}_{node.target}"
        outer.add_module(copies[node].target, inner.get_submodule(node.target))
    for item in list(region.users):
        item.replace_all_uses_with(result := results[item.args[1]])
        program.graph_signature.replace_all_uses(item.name, result.name)
        graph.erase_node(item)
    graph.erase_node(region)
    graph.erase_node(attribute)
    outer.recompile()


def _detach_results(region: torch.fx.GraphModule) -> None:
    output = region.graph.output_node()
    for result in output.all_input_nodes:
        if isinstance(result.meta.get("val"), torch.Tensor) and result.meta["val"].is_floating_point():
            with region.graph.inserting_before(output):
                detached = region.graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            output.replace_input_with(result, detached)
    region.recompile()
