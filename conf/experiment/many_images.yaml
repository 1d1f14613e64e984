# @package _global_
# Gemma 3 with any number of images in a row. With these settings, llama.cpp ran out of
# sliding-window slots at the 11th.
defaults:
  - override /job: generate
  - override /model: gemma3_4b_q8_0

engine:
  n_ctx: 0
  swa: window
