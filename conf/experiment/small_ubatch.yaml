# @package _global_
# Qwen3-VL with an image that is split over forward passes. With these settings, llama.cpp scrambled
# the image's positions, and so its boxes. The chain leaves the penalty out, which gets a warning.
defaults:
  - override /job: generate
  - override /model: qwen3_vl_8b_q8_0
  - override /sampler: llama_cpp

image:
  min_tokens: 1024
engine:
  n_ctx: 8192
  n_batch: 2048
  n_ubatch: 512
sampler:
  chain: top_k;temperature
  temperature: 0.0
  top_k: 1
  presence_penalty: 1.5
