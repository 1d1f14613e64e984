"""Trains the tiny Qwen3-VL in transformers, in a few minutes. Needs the `reference` extra.

Run: python -m tests.trained.make
"""

import json
import random
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.reference import Reference
from tests.tiny.families import qwen3_vl
from tests.trained import COLOURS, WEIGHTS, scenes

# Written out here, so that a change to the product's prompts fails the test.
GROUND = 'Locate every object that matches the description "{}" in the image.'
DETECT = f"Locate every instance that belongs to the following categories: '{', '.join(COLOURS)}'."
STEPS, BATCH = 1500, 12


def examples():
    for image, boxes in scenes():
        found = [
            {
                "bbox_2d": [
                    round(1000 * n / side) for n, side in zip(box, image.size * 2, strict=True)
                ],
                "label": colour,
            }
            for colour, box in boxes.items()
        ]
        for question, answer in *((GROUND.format(f["label"]), [f]) for f in found), (DETECT, found):
            parts = [
                {"type": "image"},
                {"type": "text", "text": f"{question} Report bbox coordinates in JSON format."},
            ]
            yield image, [{"role": "user", "content": parts}], json.dumps(answer) + "<|im_end|>"


def main():
    with tempfile.TemporaryDirectory() as folder:
        reference = Reference(str(qwen3_vl().write(Path(folder))))
    torch.manual_seed(0)
    model, processor = type(reference.model)(reference.model.config), reference.processor
    processor.tokenizer.pad_token = "<|endoftext|>"
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, STEPS, cycle_momentum=False)
    listed, rng = list(examples()), random.Random(0)
    for step in range(STEPS):
        images, chats, answers = zip(*rng.sample(listed, BATCH), strict=True)
        prompts = processor.apply_chat_template(list(chats), add_generation_prompt=True)
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        inputs = processor(text=texts, images=list(images), padding=True, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, end in enumerate(inputs["attention_mask"].sum(1)):
            ids = processor.tokenizer.encode(answers[row])
            labels[row, end - len(ids) : end] = torch.tensor(ids)
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 100 == 99:
            print(step + 1, loss.item(), flush=True)
    tensors = {name: each.detach().bfloat16() for name, each in model.named_parameters()}
    save_file(tensors, WEIGHTS, {"format": "pt"})


if __name__ == "__main__":
    main()
