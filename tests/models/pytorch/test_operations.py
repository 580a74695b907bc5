"""ATen operations, one by one, against PyTorch: their values, and their gradients."""

import jax
import numpy as np
import pytest

from precision_lab.models.pytorch.graph import fill, run

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("quick_compilation")]

# Source text, so that this file loads without PyTorch. x and y are [2, 4, 6, 6], and i holds indices below 4.
CASES = {
    "unary": """
        x.abs(), x.atan(), x.asinh(), x.cos(), x.sin(), x.cosh(), x.sinh(), (x / 4).tan(), x.exp(), x.exp2(), x.expm1(),
        x.erf(), x.erfc(), -x, x.square(), x.floor(), x.ceil(), x.round(), x.trunc(), x.sign(), x.detach() * x""",
    "domains": """
        (p := x.abs() + 0.5).log(), p.log2(), p.log10(), p.log1p(), p.sqrt(), p.rsqrt(), p.reciprocal(),
        (p + 1).acosh(), (u := x.tanh() * 0.9).asin(), u.acos(), u.atanh(), u.erfinv(), p**y, 2**x, x**3.0, p**-0.5""",
    "binary": """
        x.add(y, alpha=2), x.sub(y, alpha=0.5), 1 - x, x * y, x / (y.abs() + 1), x.atan2(y), x.maximum(y), x.minimum(y),
        x % 0.7, x.fmod(0.7), x.div(0.3, rounding_mode="floor"), x.div(0.3, rounding_mode="trunc"), x.lerp(y, 0.3),
        x.clamp(-0.5, 0.5), x.clamp(min=y), x.round().clamp(min=0) * x, x.addcmul(x, y), x.nan_to_num()""",
    "integers": """
        (j := i - 2) // 3, j % 3, j.div(3, rounding_mode="trunc"), j / 3, j * 0.5, j**2, j.abs().log1p(), i & 1,
        i << 2, (x > y) | (x <= 0), ~(x == y), (x > 0) + (y > 0), (x > 0).sum(), (x > 0).cumsum(1), (3 * x).long(),
        j.bool(), (x > 1).any(1), (x > -1).all(), torch.where(x > 0, x, 0.5), x.masked_fill(y > 0, -1.0),
        F.one_hot(i, 4)""",
    "activations": """
        F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), x.sigmoid(), x.tanh(), F.glu(x, 1),
        F.hardswish(3 * x), F.hardsigmoid(3 * x), F.logsigmoid(x), F.leaky_relu(x, 0.2), F.relu6(6 * x), F.elu(x, 0.7),
        F.selu(x), F.celu(x, 2.0), F.softplus(x, 2.0, 1.5), F.softsign(x), F.prelu(x, y[0, :, 0, 0]), x.softmax(1),
        x.log_softmax(-1)""",
    "shapes": """
        x.permute(0, 3, 1, -2).flatten(1), x[:, -3:, ::2, 1], x[..., 7:], x.flip(1, 2), x.roll(2, -1), x.tril(-1),
        x.triu(1), x[:, :1].expand(3, 2, 4, 6, 6), x.repeat(2, 1, 1, 2, 1), *x.chunk(3, -1), *x.split([1, 3], 1),
        torch.stack([x, y], -1), torch.cat([torch.empty(0), x, y], 2), x.diagonal(1, 2, 3), x.repeat_interleave(2, 1),
        F.pixel_shuffle(x, 2), x.unfold(2, 3, 2), F.unfold(x, 2)""",
    "padding": """
        F.pad(x, (1, 2, 0, -1), value=0.5), F.pad(x, (1, 2, 2, 1), "reflect"), F.pad(x, (1, 2, 2, 1), "replicate"),
        F.pad(x, (1, 1, 2, 0), "circular")""",
    "making": """
        torch.arange(2, 20, 3) + x, torch.arange(0, 3, 0.5) * x, torch.linspace(0, 1, 6) + x, torch.eye(6) * x,
        torch.full_like(x, 2) * x, x.new_ones(6) + x, torch.tensor([[1.5]]) * x, torch.zeros(3, dtype=torch.bool)""",
    "reading": """
        x[:, i], x[:, i, :, i], x.index_select(-1, i[0]), x.gather(2, i[None, None]), F.embedding(i, x[0, 0], 2),
        x.take_along_dim(y.argsort(1), 1)""",
    "writing": """
        x.index_add(1, i[0], y[:, :3]), x.scatter(2, y.argsort(2)[:, :2, :3], y[:, :2, :3]),
        x.scatter_add(2, i[None, None], y[:1, :1, :2, :3]),
        x.scatter(1, y.argmax(1, keepdim=True), 2.0), x.index_put((y > 0,), torch.tensor(3.0)),
        (z := x.clone(), z[:, 1:3, ::2].mul_(2), z[0].copy_(y[1, 0]), z[1, 2].fill_(4))[0]""",
    "reductions": """
        x.sum(), x.sum((1, -1), keepdim=True), x.mean(2), x.prod(1), x.amax((1, 2)), x.amin(-1), x.max(), *x.max(1),
        *x.min(-1, keepdim=True), x.argmax(), x.argmin(2), x.var(1), x.std((1, 2), correction=0), *torch.var_mean(x, 1),
        x.logsumexp(-1), x.cumsum(2), x.cumprod(1), x.norm(dim=1), x.norm(1, (2, 3)), F.normalize(x * (y > 1), dim=1),
        *x.sort(1, descending=True), *x.topk(2), *x.topk(2, 1, largest=False)""",
    "products": """
        x @ y, x @ y[0, 0], x[:1] @ y[:, :1], x @ y[0, 0, 0], F.linear(x, y[0, 0], y[1, 0, 0]), x[0].bmm(y[0]),
        y[1, 0].addmm(x[0, 0], y[0, 0], beta=0.5, alpha=2), y[1].baddbmm(x[0], y[0], beta=0),
        torch.einsum("bhqd,bhkd->bqk", x, y), x[0, 0, 0].outer(y[0, 0, 0])""",
    "convolutions": """
        F.conv2d(x, y[..., :3, :2], y[:, 0, 0, 0], (2, 1), 1, (1, 2)),
        F.conv2d(x, y[:, :2, :2, :2], None, 1, "same", 1, 2),
        F.conv1d(x[0], y[0, :, :, :3], stride=2), F.conv3d(x[None], y[None, :, :2, :2, :2], padding=1),
        F.conv_transpose2d(x, y.transpose(0, 1)[..., :3, :2], y[0, :, 0, 0], 2, 1, (1, 0), 2, (1, 2))""",
    "attention": """
        (A := F.scaled_dot_product_attention)(x, y, y * x), A(x[:, :, :4], y, x, is_causal=True), A(x, y, y, y[0, 0]),
        A(x, y[:, :2], y[:, 2:], scale=0.2, enable_gqa=True), A(x, y, y, torch.ones(6, 6).tril(-1) > 0),
        A(x, y, y, torch.full((6, 6), -torch.inf).triu())""",
    "norms": """
        F.layer_norm(x, (6, 6), y[0, 0], y[0, 1], 0.1), F.rms_norm(x, (6,)), F.rms_norm(x, (6,), y[0, 0, 0], 0.1),
        F.group_norm(x, 2, (w := y[0, :, 0, 0]), w * 2, 0.1), F.instance_norm(x, weight=w),
        F.batch_norm(x, w.detach(), w.detach().abs(), w, w), F.batch_norm(x, None, None, w, training=True),
        F.batch_norm(x, torch.zeros(4), torch.ones(4), training=True)""",
    "pooling": """
        F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, (2, 3), 2, 0, 1, True), F.max_pool1d(x[0], 4),
        F.max_pool3d(x, 2), F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool1d(x[0], 4), F.avg_pool2d(x, 2, divisor_override=3), F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool2d(x, 4)""",
    "resampling": """
        F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 4), mode="bilinear"),
        F.interpolate(x, (9, 4), mode="bicubic", align_corners=True), F.interpolate(x[0], 8, mode="linear")""",
    "losses": """
        F.cross_entropy(x[:, :, 0, :3], i, ignore_index=1),
        F.cross_entropy(x[:, :, 0, 0], i[:, 0], label_smoothing=0.1),
        F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        F.kl_div(x, y.softmax(1), reduction="batchmean"), F.cosine_similarity(x, y)""",
}


@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_values_and_gradients_are_pytorchs(torch, source):
    from precision_lab.models.pytorch.exporting import export

    compute = eval(f"lambda module, x, y, i: ({source})", {"torch": torch, "F": torch.nn.functional})
    x, y = (torch.randn(2, 4, 6, 6, requires_grad=True) for _ in range(2))
    i = torch.tensor([[0, 3, 3], [1, 2, 0]])
    graph, expected = export(torch.nn.Module(), (x, y, i), call=compute), compute(None, x, y, i)
    # Each result has a cotangent of its own, so that no wrong gradient is hidden by another.
    cotangents = {n: torch.randn(z.shape) for n, z in enumerate(expected) if z.requires_grad}
    gradients = torch.autograd.grad(
        sum((expected[n] * c).sum() for n, c in cotangents.items()), (x, y), allow_unused=True
    )

    def weighted(*arrays):
        values = dict(zip(graph.inputs, arrays, strict=True))
        results = fill(
            graph.outputs, run(graph.nodes, values | {k: jax.numpy.asarray(v) for k, v in graph.buffers.items()})
        )
        return sum((results[n] * c.numpy()).sum() for n, c in cotangents.items()), results

    found_gradients, found = jax.jit(jax.grad(weighted, (0, 1), has_aux=True))(*(z.detach().numpy() for z in (x, y, i)))
    for n, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.dtype.kind == theirs.detach().numpy().dtype.kind
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-5, atol=1e-5, err_msg=f"result {n}")
    for ours, theirs in zip(found_gradients, gradients, strict=True):
        np.testing.assert_allclose(ours, 0 if theirs is None else theirs, rtol=1e-4, atol=1e-4)
