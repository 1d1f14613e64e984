# The values that Gemma 3's makers give. They mean them as in transformers: temperature first.
defaults:
  - llama_cpp
  - _self_

chain: [temperature, top_k, top_p]
temperature: 1.0
top_k: 64
top_p: 0.95
