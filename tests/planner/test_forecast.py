import pytest
from transformers import AutoConfig, AutoModel, BertConfig, BertForSequenceClassification

from flip.config import RunConfig
from flip.data.demo import load_demo
from flip.engine.adaptation import adapt
from flip.federation.resolve import resolve
from flip.planner.forecast import Work, forecast, forecast_work, read_shape

MODEL = BertConfig(hidden_size=128, num_hidden_layers=3, num_attention_heads=2, intermediate_size=512)


@pytest.fixture
def folder(tmp_path):
    MODEL.save_pretrained(tmp_path)
    return tmp_path


def test_traffic_is_the_model_twice_for_each_chosen_client_and_time_follows_the_work(folder):
    def cost(**settings):
        planned = resolve(RunConfig(model=folder, no_privacy=True, **settings), load_demo())
        return forecast(planned.config, planned.task, planned.summary)

    model_bytes = 4 * BertForSequenceClassification(MODEL).num_parameters()
    assert cost(fraction=0.5).bytes_a_round == pytest.approx(2 * 2 * model_bytes, rel=1e-3)
    assert cost(rounds=5000).seconds == pytest.approx(10 * cost(rounds=500).seconds, rel=0.1)


@pytest.mark.parametrize(
    "settings", [{"train": "lora"}, {"train": "bias"}, {"train": "head"}, {"layers": 1}, {"head": "mean"}]
)
def test_only_trained_weights_count(folder, settings):
    recipe, model = RunConfig(**settings).recipe(), BertForSequenceClassification(MODEL)
    adapt(model, recipe)
    trained = model.num_parameters(only_trainable=True)
    assert read_shape(str(folder)).trained_weights(recipe) == pytest.approx(trained, rel=0.04)


@pytest.mark.parametrize(("family", "more"), [("gpt2", {}), ("llama", {"intermediate_size": 100})])
def test_a_decoders_size_is_read_too(tmp_path, family, more):
    sizes = {"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = AutoConfig.for_model(family, **sizes, **more)
    config.save_pretrained(tmp_path)
    assert read_shape(str(tmp_path)).weights == pytest.approx(AutoModel.from_config(config).num_parameters(), rel=0.05)


def test_compute_is_six_times_weights_times_tokens_and_a_frozen_encoder_runs_once(folder):
    def flops(train, steps):
        work = Work(examples=1000, steps=steps, batch_size=100, length=20)
        return forecast_work(RunConfig(train=train), read_shape(str(folder)), work).flops

    encoder = sum(each.numel() for each in BertForSequenceClassification(MODEL).bert.encoder.parameters())
    assert flops("full", 50) == pytest.approx(6 * encoder * 100 * 20 * 50, rel=0.02)
    assert flops("head", 50) == pytest.approx(2 * encoder * 1000 * 20, rel=0.02)
    assert flops("head", 100) == pytest.approx(flops("head", 50), rel=0.01)
