"""The studies, for a JAX function or a PyTorch module of the caller's own."""

from precision_lab.api.studies import (
    apply_to_torch,
    audit,
    compare,
    explain,
    find_policy,
    from_torch,
    gradient_underflow,
    underflow_table,
)

__all__ = [
    "apply_to_torch",
    "audit",
    "compare",
    "explain",
    "find_policy",
    "from_torch",
    "gradient_underflow",
    "underflow_table",
]
