"""A weight that is put together from several stored tensors."""

from dataclasses import dataclass

from precision_lab.models.stored.tensors import Tensor


@dataclass(frozen=True)
class Joined(Tensor):
    """A subclass's `read` says how. Its `name` and its `dtype` are those of the first of its `parts`."""

    parts: tuple[Tensor, ...]

    @property
    def is_decoded(self) -> bool:  # type: ignore[override]
        return any(part.is_decoded for part in self.parts)

    @property
    def stored_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for part in self.parts for name in part.stored_names))
