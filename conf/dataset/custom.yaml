# @package _global_
defaults:
  - override /reward: custom
dataset:
  _target_: algorithms.data.task.Task
