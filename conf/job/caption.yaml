# @package _global_
job:
  name: caption
  prompt: Describe this image in one sentence.
generation:
  max_tokens: 256
