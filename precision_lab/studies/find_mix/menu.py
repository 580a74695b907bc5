"""What there is to choose from: groups of tensors that go together, and what each costs in each file."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from precision_lab.models.checkpoint import Checkpoint
from precision_lab.models.mixed import mixed
from precision_lab.models.staged import StagedModel, Weight, count_parameters, counterparts
from precision_lab.models.stored.tensors import Tensor
from precision_lab.studies.candidates import Opened
from precision_lab.studies.find_policy.stacks import vllm

Choice = np.ndarray  # for each group, the number of the file that it is taken from


@dataclass(frozen=True)
class Menu:
    original: Checkpoint
    files: Sequence[Opened]
    groups: Sequence[Sequence[Weight]]  # of the original's weights
    its_weights: Sequence[Mapping[Weight, Weight]]  # for each file, its own for each of the original's

    @classmethod
    def of(cls, original: Checkpoint, files: Sequence[Opened]) -> "Menu":
        its_weights = [dict(counterparts(original, file.pretrained)) for file in files]
        return cls(original, files, _groups(original, files, its_weights), its_weights)

    def tensors(self, group: int, file: int) -> dict[Weight, Tensor]:
        """By the original's weight. One that the file ties to an earlier one is left out."""
        first_of: dict[str, Weight] = {}
        for weight in self.groups[group]:
            first_of.setdefault(self.its_weights[file][weight].path, weight)
        return {weight: self.files[file].pretrained.tensors[path] for path, weight in first_of.items()}

    def sizes(self) -> np.ndarray:
        """In bytes, as [groups, files]."""
        groups, files = range(len(self.groups)), range(len(self.files))
        return np.array([[sum(t.stored_bytes for t in self.tensors(g, f).values()) for f in files] for g in groups])

    def errors(self, scores: Sequence[Mapping[Weight, float]]) -> np.ndarray:
        """As [groups, files], from each file's scores. One that is not finite counts as infinite."""
        sums = [[sum(of_file.get(weight, 0) for weight in group) for of_file in scores] for group in self.groups]
        return np.nan_to_num(sums, nan=np.inf, posinf=np.inf)

    def host(self, choice: Choice) -> int:
        """The file whose settings and KV cache a mix has: the one that gives it the most parameters."""
        return int(np.bincount(choice, weights=list(map(count_parameters, self.groups))).argmax())

    def model(self, choice: Choice) -> StagedModel:
        host = self.host(choice)
        sources = {
            self.its_weights[host][weight]: self.files[file].pretrained
            for group, file in zip(self.groups, choice, strict=True)
            for weight in group
        }
        return mixed(self.files[host].pretrained, sources, keeps_cache=True)


def _groups(
    original: Checkpoint, files: Sequence[Opened], its_weights: Sequence[Mapping[Weight, Weight]]
) -> list[list[Weight]]:
    """Weights go together if any file stores them as one tensor, or if a server would load them as one."""
    weights = list(its_weights[0])
    ties: list[tuple[Weight, Hashable]] = [
        (weight, (number, name))
        for number, file in enumerate(files)
        for weight in weights
        for name in file.pretrained.tensors[its_weights[number][weight].path].stored_names
    ]
    if not all(file.pretrained.source.ggufs for file in files):
        ties += _loaded_together(original, weights)
    nodes = {node: number for number, node in enumerate(dict.fromkeys([*weights, *(tie for _, tie in ties)]))}
    ends = np.array([[nodes[weight], nodes[tie]] for weight, tie in ties]).T
    _, labels = connected_components(coo_array((np.ones(len(ties)), ends), shape=(len(nodes),) * 2), directed=False)
    groups: dict[int, list[Weight]] = {}
    for weight, label in zip(weights, labels, strict=False):
        groups.setdefault(label, []).append(weight)
    return list(groups.values())


def _loaded_together(original: Checkpoint, weights: Sequence[Weight]) -> Iterator[tuple[Weight, Hashable]]:
    """A module is taken whole, and vLLM refuses a file whose queries, keys and values have different formats."""
    branches = itertools.chain.from_iterable(stage.branches for stage in original.stages)
    side_by_side = {scope: branch.inputs for branch in branches for scope in branch.inputs}
    modules = {weight: original.name_once_loaded(weight.scope) for weight in weights}
    known = set(filter(None, modules.values()))
    for weight, module in modules.items():
        if weight.scope in side_by_side:
            yield weight, side_by_side[weight.scope]
        if module:
            yield from ((weight, fused) for fused in vllm.fused_with([module], known))
