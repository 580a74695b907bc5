import jax.numpy as jnp
import numpy as np
from flax import nnx

import precision_lab as pl
from precision_lab.transforms.modules import scoped


class Network(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))])
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.blocks[0](x))


X = jnp.arange(8.0).reshape(2, 4)


def test_submodules_are_scoped_by_path_and_norms_stay_fp32():
    table = pl.explain(lambda model, x: model(x), scoped(Network(nnx.Rngs(0))), X, regime="bf16")
    formats = table.groupby("scope").format.agg(set).to_dict()
    assert formats == {"blocks.0.layers.0": {"bf16"}, "blocks.0.layers.1": {"fp32"}, "head": {"bf16"}}


def test_a_layer_is_not_taken_for_a_norm_because_its_class_ends_like_one():
    class AttentionWithQKNorm(nnx.Module):
        def __call__(self, x):
            return x @ x.T

    assert set(pl.explain(nnx.Sequential(AttentionWithQKNorm()), X, regime="fp16").format) == {"fp16"}


def test_the_original_keeps_its_classes_and_shares_its_state():
    model = Network(nnx.Rngs(0))
    np.testing.assert_array_equal(scoped(model)(X), Network(nnx.Rngs(0))(X))
    assert type(model.head) is nnx.Linear
    assert model.blocks[0].layers[1].mean[...].any()
