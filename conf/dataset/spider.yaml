# @package _global_
defaults:
  - bird
dataset:
  _target_: algorithms.data.text_to_sql.Spider
  path: xlangai/spider
  prompt_template: "Question: {question}\nSchema:\n{schema}"
