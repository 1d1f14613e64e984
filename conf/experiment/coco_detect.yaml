# @package _global_
# For a COCO JSON file as input.path. Every image is asked for every category.
defaults:
  - override /job: detect

job:
  truth: objects
  truth_format: xywh
