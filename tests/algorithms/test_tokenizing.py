import json

from algorithms.config.algo import SupervisedConfig
from algorithms.config.dataset import DatasetConfig
from algorithms.config.job import Recipe
from algorithms.config.model import ModelConfig
from algorithms.data.prepare import prepare
from algorithms.models.loading import load_tokenizer


def test_the_text_template_and_the_tokenizers_options_shape_the_gold(tmp_path, tiny_model):
    (tmp_path / "rows.json").write_text(json.dumps([{"document": "ab", "summary": "cd"}]))
    config = DatasetConfig("algorithms.data.summaries.Summaries", str(tmp_path / "rows.json"), eval_size=0)
    config.prompt_template, config.text_template = "{text}.", "{text} k {summary}"
    tokenizer = load_tokenizer(str(tiny_model), ModelConfig(tokenizer_kwargs={"eos_token": "<unk>"}))
    tokenizer.chat_template = None
    [example] = prepare(Recipe(dataset=config, algo=SupervisedConfig()), tokenizer).splits.train
    assert [tokenizer.decode(ids) for ids in example.demonstration] == ["ab k", " cd<unk>"]
