"""Times OpenVINO with 8-bit weights. `speed.py` runs this in an environment of its own."""

import json
import sys
import time
from pathlib import Path

import openvino
from optimum.intel import OVModelForVisualCausalLM, OVWeightQuantizationConfig
from PIL import Image
from transformers import AutoProcessor

from benchmarks.workloads import LONGEST_EDGE, MODEL, WORKLOADS, questions


class Peer:
    def __init__(self, export: Path) -> None:
        if not (export / "done").exists():
            eight_bits = OVWeightQuantizationConfig(bits=8)
            OVModelForVisualCausalLM.from_pretrained(
                MODEL, export=True, quantization_config=eight_bits
            ).save_pretrained(export)
            (export / "done").touch()
        self.model = OVModelForVisualCausalLM.from_pretrained(export)
        self.processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": LONGEST_EDGE})
        self.processor.tokenizer.padding_side = "left"

    def generate(self, rows: list[tuple[Path | None, str]], tokens: int) -> int:
        """Answer one batch, and return the number of tokens in its prompts."""
        prompts, images = [], []
        for photo, text in rows:
            content = [{"type": "text", "text": text}]
            if photo:
                content.insert(0, {"type": "image"})
                images.append([Image.open(photo).convert("RGB")])
            chat = [{"role": "user", "content": content}]
            prompts.append(self.processor.apply_chat_template(chat, add_generation_prompt=True))
        batch = self.processor(
            text=prompts, images=images or None, padding=True, return_tensors="pt"
        )
        self.model.generate(**batch, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return int(batch["attention_mask"].sum())


def main() -> None:
    export, photos, name, scale = sys.argv[1:]
    peer, workload = Peer(Path(export)), WORKLOADS[name]
    rows = questions(name, Path(photos), int(scale))
    peer.generate(rows[:1], 2)  # OpenVINO compiles its graphs on first use.
    timings = []
    for size in workload.peer_batches:
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        began = time.perf_counter()
        prompt_tokens = sum(peer.generate(batch, workload.tokens) for batch in batches)
        timings.append((len(rows) / (time.perf_counter() - began), size))
    rate, size = max(timings)
    facts = {"batch": size, "prompt_tokens": prompt_tokens, "version": openvino.__version__}
    print(json.dumps({"rows_per_s": rate, **facts}))


if __name__ == "__main__":
    main()
