"""The bridge against PyTorch on real weights: `python benchmarks/pytorch_models.py [NAME …]`.

For each model it prints the distance from PyTorch in FP32, of outputs and of gradients, and the error of each fused
preset beside that of really running the module in that dtype. For each language model it finds a fix for FP16,
applies it in PyTorch, and prints the KL that was predicted beside the real one. One paragraph's KL depends on how a
few roundings fall, so it does that for more text too, which the search has not seen, and for many draws of those
roundings. `unet` needs diffusers.
"""

import copy
import importlib.resources
import sys

import jax
import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_image

import precision_lab as pl

BUNDLED = importlib.resources.files("precision_lab.data") / "bundled"
TEXT, LONG = ((BUNDLED / name).read_text() for name in ("paragraph.txt", "long.txt"))
DTYPES = {"bf16_fused": torch.bfloat16, "fp16_fused": torch.float16}


def load(name, kind=transformers.AutoModel, **options):
    return kind.from_pretrained(name, dtype=torch.float32, **options)


def photograph(size):
    pixels = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 255
    return (torch.nn.functional.interpolate(pixels, (size, size), mode="area") - 0.45) / 0.225


def text_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = transformers.AutoTokenizer.from_pretrained(name)([TEXT[:120], TEXT[120:170]], padding=True)
    return load(name), dict(batch.convert_to_tensors("pt"))


def whisper():
    """On two seconds of sound, and not the thirty that it pads to: a CPU's 16-bit products are slow."""
    name, time = "openai/whisper-tiny", np.arange(32000) / 16000
    chirp = np.sin(2 * np.pi * 300 * time * (1 + time)) * np.sin(5 * time)
    features = transformers.WhisperFeatureExtractor()(chirp, sampling_rate=16000, return_tensors="pt").input_features
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 440, 1848, 295, 257]])
    model = load(name, transformers.WhisperForConditionalGeneration)
    encoder, model.config.max_source_positions = model.model.encoder, 100
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:100])
    return model, {"input_features": features[..., :200], "decoder_input_ids": tokens, "use_cache": False}


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    inputs = {"sample": torch.randn(1, 4, 16, 16), "encoder_hidden_states": torch.randn(1, 7, 32)}
    return model, inputs | {"timestep": torch.tensor([981.0])}


def paragraph_and_windows(name):
    """The tokens of the paragraph, and those of six windows of another text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    windows = tokenizer([LONG[i * 350 :] for i in range(6)], truncation=True, max_length=64, return_tensors="pt")
    return tokenizer(TEXT, return_tensors="pt").input_ids, windows.input_ids


def pythia():
    name = "EleutherAI/pythia-160m"
    model = load(name, transformers.AutoModelForCausalLM, attn_implementation="eager")
    return model, [{"input_ids": tokens} for tokens in paragraph_and_windows(name)]


def flan_t5():
    name = "google/flan-t5-small"
    model = load(name, transformers.AutoModelForSeq2SeqLM)
    shifted = model.prepare_decoder_input_ids_from_labels
    return model, [{"input_ids": x, "decoder_input_ids": shifted(x)} for x in paragraph_and_windows(name)]


MODELS = {
    "minilm": text_encoder,
    "dinov2": lambda: (load("facebook/dinov2-small"), {"pixel_values": photograph(112)}),
    "resnet": lambda: (
        load("microsoft/resnet-50", transformers.ResNetForImageClassification),
        {"pixel_values": photograph(112)},
    ),
    "whisper": whisper,
    "unet": unet,
    "lstm": lambda: (
        torch.nn.LSTM(32, 64, 2, batch_first=True, bidirectional=True),
        {"input": torch.randn(4, 200, 32)},
    ),
}
LANGUAGE_MODELS = {"pythia": pythia, "flan-t5": flan_t5}


def first_output(model, **inputs):
    return model(**inputs)[0]


def relative_error(found, expected):
    pairs = [(np.asarray(x, np.float64), np.asarray(y, np.float64)) for x, y in zip(found, expected, strict=True)]
    return np.sqrt(sum(((x - y) ** 2).sum() for x, y in pairs) / sum((y**2).sum() for _, y in pairs))


def bridged(model, inputs):
    """The first output as a function of the parameters, and those."""
    fn, params = pl.from_torch(first_output, model, **inputs)
    return lambda params: fn(params, **inputs), params


def distances(model, inputs, fn, params):
    """From PyTorch in FP32: of the first output, and of the gradient of a random projection of it."""
    expected = first_output(model, **inputs)
    cotangent = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    theirs = torch.autograd.grad(expected, list(trained.values()), cotangent, materialize_grads=True)

    def forward_and_back(params):
        found, back = jax.vjp(fn, params)
        return found, *back(cotangent.numpy())

    found, ours = pl.jit(forward_and_back)(params)
    return relative_error([found], [expected.detach()]), relative_error([ours[name] for name in trained], theirs)


@torch.no_grad()
def errors(model, inputs, fn, params):
    """For each fused preset, its relative error and that of the module in that dtype."""
    table = pl.compare(fn, params, regimes=list(DTYPES), logits=False).set_index("regime")
    expected, pairs = first_output(model, **inputs), {}
    for regime, dtype in DTYPES.items():
        data = {
            name: x.to(dtype)
            for name, x in inputs.items()
            if torch.is_tensor(x) and x.ndim > 1 and x.is_floating_point()
        }
        found = first_output(copy.deepcopy(model).to(dtype), **inputs | data)
        pairs[regime] = float(table.relative_error[regime]), float(relative_error([found.float()], [expected]))
    return pairs


def mean_kl(reference, logits):
    p, q = (torch.tensor(np.asarray(x, np.float64)).log_softmax(-1) for x in (reference, logits))
    return float((p.exp() * (p - q)).sum(-1).mean())


@torch.no_grad()
def kl_of_fix(model, inputs, fix):
    """The module that `fix` gives, and the mean KL: without the fix, predicted with it, and really had."""
    table = pl.compare(first_output, model, **inputs, regimes=["fp16_fused", fix], logits=True)
    fixed = pl.apply_to_torch(model, fix, **inputs)
    return fixed, [*table.kl_mean[1:], mean_kl(model(**inputs).logits, fixed(**inputs).logits.float())]


@torch.no_grad()
def kl_by_draw(model, inputs, fix, draws=40):
    """The predicted KLs and the real ones, with the embeddings moved each time by less than FP16's spacing.

    That hardly changes the model, but every later rounding falls anew.
    """
    fn, params = bridged(model, inputs)
    predict, fixed = pl.jit(pl.autocast(fn, fix)), pl.apply_to_torch(model, fix, **inputs)
    model, generator, pairs = copy.deepcopy(model), torch.Generator().manual_seed(0), []
    table = model.get_input_embeddings().weight
    name, original = next(name for name, p in model.named_parameters() if p is table), table.clone()
    for _ in range(draws):
        table.copy_(original * (1 + 2**-12 * torch.randn(table.shape, generator=generator)))
        fixed.get_input_embeddings().weight.copy_(table)
        both = predict(params | {name: table.detach().numpy()}), fixed(**inputs).logits.float()
        reference = model(**inputs).logits
        pairs.append([mean_kl(reference, logits) for logits in both])
    return np.transpose(pairs)


def main(names):
    for name in names:
        torch.manual_seed(0)
        model, inputs = (MODELS | LANGUAGE_MODELS)[name]()
        if name in MODELS:
            both = model.eval(), inputs, *bridged(model, inputs)
            print(name, "output {:.1e}, gradients {:.1e}".format(*distances(*both)), flush=True)
            for regime, pair in errors(*both).items():
                print("  {}: {:.2e} predicted, {:.2e} in PyTorch".format(regime, *pair), flush=True)
            continue
        fix = pl.find_policy(first_output, model, **inputs[0], base="fp16_fused", logits=True)
        print(name, "; ".join(map(str, fix.rules)))
        for text, each in zip(["the paragraph", "other text"], inputs, strict=True):
            fixed, kl = kl_of_fix(model, each, fix)
            print("  KL on {}: {:.2e} without the fix; {:.2e} predicted, {:.2e} in PyTorch".format(text, *kl))
        for side, kl in zip(["predicted", "in PyTorch"], kl_by_draw(model, inputs[0], fix), strict=True):
            print(f"  {len(kl)} draws of the paragraph, {side}: mean {kl.mean():.2e}, {kl.min():.2e} to {kl.max():.2e}")
        narrow = sum(p.numel() for p in fixed.parameters() if p.itemsize == 2) / fixed.num_parameters()
        print(f"  {narrow:.1%} of the weights are in 16 bits", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*MODELS, *LANGUAGE_MODELS])
