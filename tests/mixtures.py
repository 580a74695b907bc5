"""The `mixtral` fixture in NumPy, a token and an expert at a time, and ways to make its router matter."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (safetensors needs it for BF16)
import numpy as np
from safetensors.numpy import load_file
from scipy.special import erf, softmax

FOLDER = Path(__file__).parent / "fixtures" / "mixtral"
CONFIG = json.loads((FOLDER / "config.json").read_text())


def stored():
    return {name: x.astype(np.float32) for name, x in load_file(FOLDER / "model.safetensors").items()}


def as_integers(weight, bits, block):
    """Symmetric, with a scale for each `block` values of a row."""

    def rounded(x):
        scale = abs(x).max(-1, keepdims=True) / np.float32(2 ** (bits - 1) - 0.5)
        return np.clip(np.rint(x / scale), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scale

    return np.concatenate([rounded(weight[..., i : i + block]) for i in range(0, weight.shape[-1], block)], -1)


def with_touchy_routers(tensors):
    """Every expert's logit gains the same large term. A softmax ignores that, but it takes up all BF16's digits."""
    shared = 4000 * np.random.default_rng(0).standard_normal(CONFIG["hidden_size"], np.float32)
    return {name: x + shared if name.endswith("mlp.gate.weight") else x for name, x in tensors.items()}


def forward(tensors, tokens, experts=None):
    """The logits, and for each layer the router's logits and the experts that were used: `experts`, if given."""
    x, routers, used = tensors["model.embed_tokens.weight"][tokens].astype(float), [], []
    for layer in range(CONFIG["num_hidden_layers"]):
        w = {name.removeprefix(f"model.layers.{layer}.").removesuffix(".weight"): t for name, t in tensors.items()}
        x = x + _attention(w, _norm(x, w["input_layernorm"]))
        h = _norm(x, w["post_attention_layernorm"])
        routers.append(h @ w["mlp.gate"].T)
        best = np.sort(np.argsort(-routers[-1])[:, : CONFIG["num_experts_per_tok"]])
        used.append(best if experts is None else experts[layer])
        for t, chosen in enumerate(used[-1]):
            for expert, share in zip(chosen, softmax(routers[-1][t, chosen]), strict=True):
                gate, up = np.split(w["mlp.experts.gate_up_proj"][expert] @ h[t], 2)
                x[t] += share * w["mlp.experts.down_proj"][expert] @ (gate * (1 + erf(gate / 2**0.5)) / 2 * up)
    logits = _norm(x, tensors["model.norm.weight"]) @ tensors["model.embed_tokens.weight"].T
    return logits, np.array(routers), np.array(used)


def _norm(x, gain):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * gain


def _attention(w, h):
    size, places = CONFIG["head_dim"], np.arange(len(h))
    q, k, v = ((h @ w[f"self_attn.{name}_proj"].T).reshape(len(h), -1, size).swapaxes(0, 1) for name in "qkv")
    turn = np.exp(1j * places[:, None] * 1e6 ** (-np.arange(0, size, 2) / size))
    q, k = ((x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn for x in (q, k))
    k, v = (x.repeat(len(q) // len(x), 0) for x in (k, v))
    scores, back = (q @ k.conj().swapaxes(1, 2)).real / size**0.5, places[:, None] - places
    mixed = softmax(np.where((back >= 0) & (back < CONFIG["sliding_window"]), scores, -np.inf), -1) @ v
    return mixed.swapaxes(0, 1).reshape(len(h), -1) @ w["self_attn.o_proj"].T
