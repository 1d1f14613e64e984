# @package _global_
# RefCOCO, RefCOCO+ and RefCOCOg as lmms-lab publishes them. `answer` is a list of phrases.
defaults:
  - override /job: ground

job:
  phrase: answer
  truth: bbox
  truth_format: xywh
input:
  id: question_id
