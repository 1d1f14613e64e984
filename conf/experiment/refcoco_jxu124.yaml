# @package _global_
# RefCOCO as jxu124 publishes it, with no image bytes. Set input.image_folder to the folder in which
# the paths of `image_path` start.
defaults:
  - override /job: ground

job:
  phrase: sentences
  truth: bbox
  truth_format: xyxy
input:
  image: image_path
