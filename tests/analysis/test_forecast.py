import pytest
from transformers import BertConfig, BertForSequenceClassification

from flip.analysis.forecast import forecast
from flip.config import RunConfig
from flip.runtime.preview import preview
from flip.tasks.demo import load_demo


def test_traffic_is_the_model_twice_for_each_chosen_client_and_time_follows_the_work(tmp_path):
    config = BertConfig(hidden_size=128, num_hidden_layers=3, num_attention_heads=2, intermediate_size=512)
    config.save_pretrained(tmp_path)

    def cost(**settings):
        planned = preview(RunConfig(model=tmp_path, no_privacy=True, **settings), load_demo())
        return forecast(planned.config, planned.task, planned.planned)

    model_bytes = 4 * BertForSequenceClassification(config).num_parameters()
    assert cost(fraction=0.5).bytes_a_round == pytest.approx(2 * 2 * model_bytes, rel=1e-3)
    assert cost(rounds=5000).seconds == pytest.approx(10 * cost(rounds=500).seconds, rel=0.1)
