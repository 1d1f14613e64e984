# Mirostat 2, which takes the place of the chain.
defaults:
  - llama_cpp
  - _self_

mirostat: 2
