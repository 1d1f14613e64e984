# The values that Qwen3-VL Instruct's makers give. They mean them as in transformers: temperature
# before the cuts. The presence penalty is llama.cpp's, over the last repeat_last_n tokens.
defaults:
  - llama_cpp
  - _self_

chain: [penalties, temperature, top_k, top_p]
presence_penalty: 1.5
temperature: 0.7
top_k: 20
top_p: 0.8
