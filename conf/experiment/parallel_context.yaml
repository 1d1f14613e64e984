# @package _global_
# Each of 17 rows may use 50,000 tokens. With these settings, llama.cpp gave each 2951.
defaults:
  - override /job: generate
  - override /model: mistral_large_gguf

engine:
  n_ctx: 50000
  n_parallel: 17
  n_batch: 256
