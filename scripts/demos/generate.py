"""Generate text with GPT-2, tensor-parallel: each rank holds some heads and some hidden units.

The weights are those of distilbert/distilgpt2 (Apache-2.0), which is downloaded from Hugging Face.
"""

import argparse
import sys
import time
from typing import Any

import numpy as np
from _options import open_device, parser

import parallel_device as pdev
from parallel_device import collectives

MODEL, HEADS = "distilbert/distilgpt2", 12


def shard_weights(dev: pdev.ParallelDevice, weights: dict[str, np.ndarray], heads: int) -> Any:
    """Each rank's part of every weight, from their names and shapes in GPT-2."""
    width = weights["wte.weight"].shape[1]
    # For each weight that is split: the shape that brings out the axis to split, and that axis.
    splits = {
        "attn.c_attn.weight": ((width, 3, heads, width // heads), 2),
        "attn.c_attn.bias": ((3, heads, width // heads), 1),
        "attn.c_proj.weight": ((heads, width // heads, width), 0),
        "mlp.c_fc.weight": ((width, -1), 1),
        "mlp.c_fc.bias": ((-1,), 0),
        "mlp.c_proj.weight": ((-1, width), 0),
        "wte.weight": ((-1, width), 0),
    }
    local = {}
    for name, value in weights.items():
        within_layer = name.split(".", 2)[2] if name.startswith("h.") else name
        shape, axis = splits.get(within_layer, (value.shape, None))
        local[name] = pdev.shard(value.reshape(shape), dev, axis).local
    return local


def next_token_logits(weights: dict[str, np.ndarray], tokens: np.ndarray) -> np.ndarray:
    """Runs on every rank, with two all-reduces per layer."""

    def normalise(x: np.ndarray, name: str) -> np.ndarray:
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(x: np.ndarray, name: str) -> np.ndarray:
        qkv = np.tensordot(x, weights[f"{name}.c_attn.weight"], 1) + weights[f"{name}.c_attn.bias"]
        q, k, v = qkv.transpose(1, 2, 0, 3)
        scores = np.where(np.tri(len(x), dtype=bool), q @ k.mT * q.shape[-1] ** -0.5, -np.inf)
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        partial = np.tensordot(mixed.transpose(1, 0, 2), weights[f"{name}.c_proj.weight"], 2)
        return collectives.all_reduce(partial) + weights[f"{name}.c_proj.bias"]

    def feed_forward(x: np.ndarray, name: str) -> np.ndarray:
        h = x @ weights[f"{name}.c_fc.weight"] + weights[f"{name}.c_fc.bias"]
        h = 0.5 * h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
        partial = h @ weights[f"{name}.c_proj.weight"]
        return collectives.all_reduce(partial) + weights[f"{name}.c_proj.bias"]

    vocabulary = weights["wte.weight"]  # This rank's rows of it.
    rows = tokens - collectives.all_gather(len(vocabulary))[: pdev.rank()].sum()
    is_mine = (rows >= 0) & (rows < len(vocabulary))
    x = collectives.all_reduce(vocabulary[rows * is_mine] * is_mine[:, None])
    x += weights["wpe.weight"][: len(tokens)]
    for layer in range(sum(name.endswith("ln_1.bias") for name in weights)):
        x += attend(normalise(x, f"h.{layer}.ln_1"), f"h.{layer}.attn")
        x += feed_forward(normalise(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp")
    return collectives.all_gather(vocabulary @ normalise(x[-1], "ln_f"))


def generate(weights: dict[str, np.ndarray], tokens: np.ndarray, count: int) -> np.ndarray:
    for _ in range(count):
        tokens = np.append(tokens, next_token_logits(weights, tokens).argmax())
    return tokens


def download() -> tuple[dict[str, np.ndarray], Any]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): value for name, value in stored.items()}
    weights = {name: value for name, value in weights.items() if not name.endswith(".attn.bias")}
    return weights, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--prompt", default="The best way to use many computers at once is")
    options.add_argument("--tokens", type=int, default=20, help="how many to generate")
    args = options.parse_args()
    weights, tokenizer = download()
    prompt = np.array(tokenizer.encode(args.prompt).ids)
    if not 0 < len(prompt) <= len(weights["wpe.weight"]) - args.tokens:
        sys.exit("The prompt must not be empty, and must leave room for the new tokens in 1,024.")
    texts = set()
    for devices in sorted({min(count, args.devices) for count in (1, 2, args.devices)}):
        with open_device(argparse.Namespace(**{**vars(args), "devices": devices})) as dev:
            local, start = shard_weights(dev, weights, HEADS), time.monotonic()
            text = tokenizer.decode(dev.run(generate, local, prompt, args.tokens).tolist())
            print(f"  {text!r} in {time.monotonic() - start:.1f} s")
            texts.add(text)
    if len(texts) > 1:
        sys.exit("The texts differ between device counts.")


if __name__ == "__main__":
    main()
