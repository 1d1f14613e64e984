"""Times one step of the sampler on the CPU kernels: 64 rows of 262,144 logits.

Run: python -m benchmarks.sampler
"""

import timeit

import numpy as np
import tokenizers

from mlx_batch.jobs.compose import compose
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.run.device import choose_device
from mlx_batch.pipeline.sampler.chain import Draw, Sampler

ROWS, VOCABULARY = 64, 262_144
EVERY_STAGE = {
    "chain": "penalties;dry;top_n_sigma;top_k;tfs_z;typ_p;top_p;min_p;xtc;temperature",
    "logit_bias": {5: 1.0},
    "repeat_penalty": 1.1,
    "dry_multiplier": 0.8,
    "top_n_sigma": 2,
    "tfs_z": 0.95,
    "typical_p": 0.9,
    "xtc_probability": 0.5,
    "dynatemp_range": 0.3,
}
CHAINS = {
    "greedy": ["sampler=greedy"],
    "llama_cpp": [],
    "qwen3_vl": ["sampler=qwen3_vl"],
    "Every stage": [{"sampler": EVERY_STAGE}],
    "Mirostat 1": ["sampler.mirostat=1"],
    "Mirostat 2": ["sampler.mirostat=2"],
    "typ_p with no top_k": ["sampler.top_k=0", "sampler.typical_p=0.9"],
    "top_p with no top_k": ["sampler.top_k=0"],
}


def main() -> None:
    rng = np.random.default_rng(0)
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)})
    tokenizer = Tokenizer(tokenizers.Tokenizer(words), {}, adds_bos=False)
    draws = [Draw((row, 0), 0, rng.integers(20, size=200).tolist()) for row in range(ROWS)]
    # Zipf's law, with a longer tail than most steps of a real model have.
    ranks = rng.permuted(np.tile(np.arange(1, VOCABULARY + 1), (ROWS, 1)), axis=1)
    logits = (-1.5 * np.log(ranks)).astype(np.float32)
    print("| Chain | Milliseconds a step |\n|---|---|")
    for name, overrides in CHAINS.items():
        config = compose("sampler=llama_cpp", *overrides).config
        ops = choose_device(config).load_ops()
        sampler, kept = Sampler(ops, config.sampler, tokenizer), ops.array(logits)

        def step(ops=ops, sampler=sampler, kept=kept) -> None:
            ops.host(sampler(kept, draws)[0])

        print(f"| {name} | {1000 * min(timeit.repeat(step, number=1, repeat=5)):.0f} |")


if __name__ == "__main__":
    main()
