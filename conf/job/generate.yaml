# @package _global_
job:
  name: generate
  prompt: "{{ prompt }}"
generation:
  max_tokens: 512
