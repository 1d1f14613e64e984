# @package _global_
# Tail-free sampling in its old place in llama.cpp's chain. With these settings, it could leave no
# candidate and crash the server. Here it keeps at least one.
defaults:
  - override /job: generate
  - override /model: gemma2_9b_q8_0
  - override /sampler: llama_cpp

sampler:
  chain: [penalties, dry, top_n_sigma, top_k, tfs_z, typ_p, top_p, min_p, xtc, temperature]
  tfs_z: 0.95
  min_keep: 0
