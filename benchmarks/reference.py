"""Greedy answers from transformers in float32: the reference for every model."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image


@dataclass(frozen=True)
class Expected:
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: np.ndarray  # [answer tokens, vocabulary]


class Reference:
    def __init__(self, path: str) -> None:
        self.has_vision = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
        if self.has_vision:
            kind = transformers.AutoModelForImageTextToText
            self.processor = transformers.AutoProcessor.from_pretrained(path, backend="pil")
        else:
            kind = transformers.AutoModelForCausalLM
            self.processor = transformers.AutoTokenizer.from_pretrained(path)
        self.model = kind.from_pretrained(path, dtype=torch.float32)

    def answer(
        self, text: str, images: list[Image.Image], tokens: int, longest_edge: int | None = None
    ) -> Expected:
        """Exactly `tokens` tokens, going on past an end token."""
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        chat = [{"role": "user", "content": parts if self.has_vision else text}]
        prompt = self.processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        if self.has_vision:
            size = {"size": {"longest_edge": longest_edge}} if longest_edge else {}
            inputs = self.processor(
                text=prompt, images=images or None, images_kwargs=size, return_tensors="pt"
            )
        else:
            inputs = self.processor(prompt, add_special_tokens=False, return_tensors="pt")

        prompt_ids, token_ids, logprobs = inputs["input_ids"][0].tolist(), [], []
        with torch.inference_mode():
            for _ in range(tokens):
                output = self.model(**inputs, use_cache=True, logits_to_keep=1)
                logprobs.append(output.logits[0, -1].double().log_softmax(-1).numpy())
                token_ids.append(int(logprobs[-1].argmax()))
                inputs = {
                    "input_ids": torch.tensor([token_ids[-1:]]),
                    "cache": output.cache,
                }
        return Expected(prompt_ids, token_ids, np.stack(logprobs))
