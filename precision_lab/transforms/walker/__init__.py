"""Traces a function in FP32 and evaluates its jaxpr again, handing each operation to a handler.

No handler knows what a jaxpr looks like. The walker sees through calls, loops, branches and custom derivatives, so
that a handler meets nothing but first-order operations.
"""

from jax.extend import core

from precision_lab.transforms.walker.flows import flow as flow
from precision_lab.transforms.walker.frames import is_in_apply_updates as is_in_apply_updates
from precision_lab.transforms.walker.frames import is_in_stock_norm as is_in_stock_norm
from precision_lab.transforms.walker.kernels import is_in_statistic as is_in_statistic
from precision_lab.transforms.walker.pieces import Piecewise as Piecewise
from precision_lab.transforms.walker.values import FLOAT32 as FLOAT32
from precision_lab.transforms.walker.values import Handler as Handler
from precision_lab.transforms.walker.values import Interceptor as Interceptor
from precision_lab.transforms.walker.values import Loop as Loop
from precision_lab.transforms.walker.values import Operation as Operation
from precision_lab.transforms.walker.values import Value as Value
from precision_lab.transforms.walker.values import Watcher as Watcher
from precision_lab.transforms.walker.values import are_constant as are_constant
from precision_lab.transforms.walker.values import split_arrays as split_arrays
from precision_lab.transforms.walker.walk import Walker as Walker

current_trace = core.get_opaque_trace_state  # equal at two points exactly when one trace records both
