# @package _global_
# For a COCO JSON file as input.path.
job:
  truth: captions
