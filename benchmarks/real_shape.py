"""Times a GGUF model with Qwen3-VL-2B's real shape and random weights, and reads its peak memory.

Run: python -m benchmarks.real_shape FOLDER PHOTOS. The files, up to 3 GB, are kept in the folder.
"""

import argparse
import zlib
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.blocks import random_blocks
from benchmarks.measure import measure

VOCABULARY, WIDTH, MLP, LAYERS, HEADS, KV_HEADS, HEAD = 151936, 2048, 6144, 28, 16, 8, 128
TOWER, TOWER_MLP, BLOCKS, DEEP_BLOCKS = 1024, 4096, 24, (5, 11, 17)
CONTROL = [
    f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end", "image_pad")
]


def write(path: Path, architecture: str, values: dict, tensors: dict[str, tuple]) -> None:
    """tensors: each one's type and then its shape."""
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    for key, value in values.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, *shape) in tensors.items():
        seed = zlib.crc32(name.encode())
        if kind in (Type.F32, Type.F16):
            data = np.random.default_rng(seed).standard_normal(shape, np.float32) / 32
            data += len(shape) == 1 and name.endswith("weight")
            writer.add_tensor(name, data.astype(np.float32 if kind == Type.F32 else np.float16))
        else:
            writer.add_tensor(name, random_blocks(kind, *shape, seed), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path: Path, size: str) -> None:
    """Q4_K_M has Q6_K for the embeddings, and for half of two kinds of layer."""
    usual, finer = (Type.Q4_K, Type.Q6_K) if size == "Q4_K_M" else (Type[size], Type[size])
    tensors = {"token_embd": (finer, VOCABULARY, WIDTH), "output_norm": (Type.F32, WIDTH)}
    for i in range(LAYERS):
        some = finer if i % 2 else usual
        layer = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), (Type.F32, WIDTH)),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (Type.F32, HEAD)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), (usual, MLP, WIDTH)),
            "attn_q": (usual, HEADS * HEAD, WIDTH),
            "attn_k": (usual, KV_HEADS * HEAD, WIDTH),
            "attn_v": (some, KV_HEADS * HEAD, WIDTH),
            "attn_output": (usual, WIDTH, HEADS * HEAD),
            "ffn_down": (some, WIDTH, MLP),
        }
        tensors |= {f"blk.{i}.{name}": each for name, each in layer.items()}
    letters = sorted(ByteLevel.alphabet())
    pairs = [(a, b) for a in letters for b in letters]
    pairs += [(a + b, c) for a, b in pairs[:400] for c in letters]
    pairs = pairs[: VOCABULARY - len(letters) - len(CONTROL)]
    settings = {
        "block_count": LAYERS,
        "context_length": 262144,
        "embedding_length": WIDTH,
        "feed_forward_length": MLP,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 5e6,
        "rope.dimension_sections": [24, 20, 20, 0],
    }
    values = {f"qwen3vl.{key}": value for key, value in settings.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [*letters, *map("".join, pairs), *CONTROL],
        "tokenizer.ggml.token_type": [1] * (VOCABULARY - len(CONTROL)) + [3] * len(CONTROL),
        "tokenizer.ggml.merges": list(map(" ".join, pairs)),
    }
    write(path, "qwen3vl", values, {f"{name}.weight": each for name, each in tensors.items()})


def write_mmproj(path: Path) -> None:
    joined, layers = 4 * TOWER, {"v.post_ln": (TOWER,), "v.patch_embd": (TOWER, 3, 16, 16)}
    layers |= {"mm.0": (joined, joined), "mm.2": (WIDTH, joined)}
    for i in range(BLOCKS):
        block = {"ln1": (TOWER,), "ln2": (TOWER,), "attn_qkv": (3 * TOWER, TOWER)}
        block |= {"attn_out": (TOWER, TOWER), "ffn_up": (TOWER_MLP, TOWER)}
        block["ffn_down"] = TOWER, TOWER_MLP
        layers |= {f"v.blk.{i}.{name}": shape for name, shape in block.items()}
    for i in DEEP_BLOCKS:
        merger = {"norm": (joined,), "fc1": (joined, joined), "fc2": (WIDTH, joined)}
        layers |= {f"v.deepstack.{i}.{name}": shape for name, shape in merger.items()}
    tensors = {"v.position_embd.weight": (Type.F32, 48 * 48, TOWER)}
    for name, shape in layers.items():
        tensors[f"{name}.weight"] = Type.F16 if len(shape) > 1 else Type.F32, *shape
        tensors[f"{name}.bias"] = Type.F32, shape[0]
    tensors["v.patch_embd.weight.1"] = tensors["v.patch_embd.weight"]
    settings = {"image_size": 768, "patch_size": 16, "embedding_length": TOWER}
    settings |= {"block_count": BLOCKS, "attention.head_count": 16}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    values = {f"clip.vision.{key}": value for key, value in settings.items()}
    write(path, "clip", values | {"clip.projector_type": "qwen3vl_merger"}, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photos", type=Path, help="a folder of images")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    if not (mmproj := arguments.folder / "mmproj-F16.gguf").exists():
        write_mmproj(mmproj)

    print("| Model | Files, GiB | Cache | Peak | Limit | Load, s | Seconds a row |")
    print("|---|---|---|---|---|---|---|")
    for size in "Q4_K_M", "Q8_0":
        if not (model := arguments.folder / f"model-{size}.gguf").exists():
            write_model(model, size)
        found = measure(
            *(f"model.path={model}", f"model.mmproj={mmproj}", f"input.path={arguments.photos}"),
            *("input.limit=2", "image.min_tokens=1024", "generation.max_tokens=48"),
            *("generation.ignore_eos=true", *arguments.overrides),
        )
        files, cache = model.stat().st_size + mmproj.stat().st_size, found["kv_peak_bytes"]
        sizes = files, cache, found["peak_bytes"], 1.3 * files + cache + 2**30
        times = f"{found['load_seconds']:.1f}", f"{1 / found['rows_per_s']:.1f}"
        print(
            "|", " | ".join([size, *(f"{n / 2**30:.2f}" for n in sizes), *times]), "|", flush=True
        )


if __name__ == "__main__":
    main()
