# Always the likeliest token.
defaults:
  - llama_cpp
  - _self_

chain: [temperature]
temperature: 0.0
