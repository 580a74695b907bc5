"""Small modules as users write them. Only tests with the marker `torch` import this."""

import dataclasses

import torch
import transformers
from torch import nn
from torch.nn import functional as F


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None = None
    note: str = "no tensor"


class ScaleNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Wide(nn.Module):
    """Its hidden layer overflows FP16, and its result does not."""

    def __init__(self, gain):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.register_buffer("gain", torch.tensor(gain))

    def forward(self, x):
        return self.down(F.gelu(self.up(x)) * self.gain * self.gain) / self.gain / self.gain


class Tagger(nn.Module):
    def __init__(self, gain=1.0, dropout=0.0):
        super().__init__()
        self.embed, self.norm, self.mlp = nn.Embedding(12, 8), ScaleNorm(), Wide(gain)
        self.drop, self.statistics, self.head = nn.Dropout(dropout), nn.BatchNorm1d(8), nn.Linear(8, 12, bias=False)
        self.head.weight = self.embed.weight

    def encode(self, tokens):
        x = self.embed(tokens)
        x = self.drop(self.mlp(self.norm(x))).add_(x)
        return self.statistics(x.mT).mT

    def forward(self, tokens, *, labels=None, temperature=4.0, **ignored):
        logits = self.head(self.encode(tokens)) / temperature
        return Output(logits, None if labels is None else F.cross_entropy(logits.mT, labels))


class Step(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x)


class Around(nn.Module):
    """`step(layer, x)`, and then a second layer."""

    def __init__(self, step):
        super().__init__()
        self.step, self.first, self.second = step, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.step(self.first, x))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


def in_autocast(device):
    def step(layer, x):
        with torch.autocast(device, torch.bfloat16):
            return layer(x).float()

    return Around(step)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)


def after_a_layer(step):
    return nn.Sequential(nn.Linear(4, 4), Step(step)).eval()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.down = nn.Linear(8, 8), nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.norm, self.attention = nn.GroupNorm(2, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.up = nn.Conv2d(11, 3, 3, padding=1)

    def forward(self, sample, timestep):
        angles = timestep[:, None].float() * torch.exp(-torch.arange(4))
        time = self.time(torch.cat([angles.sin(), angles.cos()], -1).to(sample.dtype))
        x = F.silu(self.norm(self.down(sample) + time[..., None, None]))
        tokens = x.flatten(2).mT
        x = x + self.attention(tokens, tokens, tokens)[0].mT.reshape(x.shape)
        return (self.up(torch.cat([F.interpolate(x, scale_factor=2), sample], 1)),)


def randomised(model):
    """Transformers' initial weights are so small that a model is nearly linear, and its norms are all alike."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn(tensor.shape) / tensor[0].numel() ** 0.5
                is_gain = tensor.ndim == 1 and not name.endswith(("bias", "mean"))
                tensor.copy_(1 + noise / 8 if is_gain else noise / (4 if tensor.ndim == 1 else 1))
    return model.eval()


def from_config(kind, **settings):
    return randomised(getattr(transformers, kind)(getattr(transformers, kind).config_class(**settings)))


SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_encoder():
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    inputs = {"input_ids": torch.randint(40, (2, 12)), "attention_mask": mask.long()}
    return from_config("BertModel", vocab_size=40, **SIZES), inputs


def vision_transformer():
    model = from_config("Dinov2Model", image_size=16, patch_size=4, **SIZES)
    return model, {"pixel_values": torch.randn(2, 3, 16, 16)}


def resnet():
    model = from_config("ResNetModel", embedding_size=8, hidden_sizes=[16], depths=[1])
    return model, {"pixel_values": torch.randn(2, 3, 24, 24)}


def whisper():
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in each.items()}
    model = from_config(
        "WhisperModel", vocab_size=40, pad_token_id=0, d_model=16, num_mel_bins=8, max_source_positions=10, **sizes
    )
    return model, {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(40, (2, 6))}


def unet():
    return UNet().eval(), {"sample": torch.randn(2, 3, 8, 8), "timestep": torch.tensor([981, 17])}


def lstm():
    return nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True), {"input": torch.randn(4, 20, 8)}


def neox():
    """With eager attention, whose scores overflow FP16."""
    model = from_config("GPTNeoXForCausalLM", vocab_size=40, attn_implementation="eager", **SIZES)
    with torch.no_grad():
        projection = model.gpt_neox.layers[0].attention.query_key_value
        projection.weight.view(2, 3, 8, 16)[:, :2, -1], projection.bias.view(2, 3, 8)[:, :2, -1] = 0, 260
    return model, {"input_ids": torch.randint(40, (2, 12))}


class Waves(nn.Module):
    """Its angles are FP32 as far as its code says."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 0.7 ** torch.arange(4.0), persistent=False)
        self.layer = nn.Linear(4, 4)

    def forward(self, x, positions):
        angles = positions[:, None].float() @ self.rates[None].float()
        return self.layer(x) * angles.sin().to(x.dtype)


class Ramp(nn.Module):
    """It counts in the dtype of a layer's output."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        steps = torch.arange(len(x), dtype=x.dtype)
        return self.second(x * steps.float().cos().to(x.dtype)[:, None])


class ProjectionNorm(nn.Module):
    def forward(self, x):
        return x @ x.T
