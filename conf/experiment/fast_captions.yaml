# @package _global_
# Short captions from a single view of each image, in place of up to 17 tiles.
image:
  longest_edge: 512
generation:
  max_tokens: 64
