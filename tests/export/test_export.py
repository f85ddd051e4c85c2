"""What is exported predicts as the trained model does, in stock transformers, in peft and in flip."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import flip
from flip.data.task import Split
from flip.engine.recipe import Recipe
from flip.models.assembly import assemble
from flip.models.checkpoint import Checkpoint
from flip.objectives import Classes, Score
from tests.models import CPU, small_model

TEXTS = ["the film was good .", "bad", "it was a very dull story , and the acting was bad ."]
LABELS = ("no", "maybe", "yes")


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    """Checkpoints with no head, as on the hub."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    found = {"bert": checkpoint}
    for family in ("roberta", "distilbert"):
        found[family] = tmp_path_factory.mktemp(family)
        model = small_model(family).base_model
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.save_pretrained(found[family])
        tokenizer.save_pretrained(found[family])
    return found


def export(source, folder, labels=LABELS, **recipe):
    """Exports a model with moved weights and a centre, and returns its logits."""
    checkpoint = Checkpoint(str(source), 32)
    assembly = assemble(
        checkpoint, Classes(labels) if labels else Score(), Recipe(**recipe), seed=0, device=CPU, token_budget=None
    )
    examples = checkpoint.tokenize(Split((TEXTS,), np.zeros(len(TEXTS), np.int64)))
    assembly.centre_on(examples)
    values = assembly.learner.parameters.values
    values.add_(0.1 * torch.randn_like(values))
    assembly.export(assembly.learner.parameters.snapshot(), folder, pairs=False)
    return torch.tensor(assembly.learner.predict(examples))


def each_text(tokenizer_folder, function):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    with torch.no_grad():
        return torch.cat([function(tokenizer(text, return_tensors="pt")["input_ids"]) for text in TEXTS])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_lora_loads_merged_in_transformers_and_unmerged_in_peft(family, folders, tmp_path):
    expected = export(folders[family], tmp_path, train="lora", layers=1 if family == "bert" else None)
    merged, report = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    base = AutoModelForSequenceClassification.from_pretrained(folders[family], num_labels=3)
    for model in (merged, PeftModel.from_pretrained(base, tmp_path / "adapter")):
        assert_close(each_text(tmp_path, lambda ids, model=model: model(input_ids=ids).logits), expected)


@pytest.mark.parametrize("train", ["lora", "head"])
def test_a_mean_head_loads_as_an_encoder_and_a_matrix_and_never_as_a_classifier(train, checkpoint, tmp_path):
    expected = export(checkpoint, tmp_path, train=train, head="mean")
    with pytest.raises((OSError, ValueError)):
        AutoModelForSequenceClassification.from_pretrained(tmp_path)
    head, encoders = load_file(tmp_path / "head.safetensors"), [AutoModel.from_pretrained(tmp_path / "encoder")]
    if train == "lora":
        encoders.append(PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), tmp_path / "adapter"))
    for encoder in encoders:
        means = each_text(tmp_path / "encoder", lambda ids, encoder=encoder: encoder(input_ids=ids)[0].mean(1))
        assert_close(means @ head["weight"].T + head["bias"], expected)


@pytest.mark.parametrize(("train", "head"), [("bias", "classifier"), ("lora", "mean")])
def test_predict_gives_the_trained_models_answers(train, head, checkpoint, tmp_path):
    expected = export(checkpoint, tmp_path, train=train, head=head)
    predictions = flip.predict(tmp_path, TEXTS)
    assert [each.label for each in predictions] == [LABELS[number] for number in expected.argmax(1)]
    assert_close(
        torch.tensor([[each.probabilities[name] for name in LABELS] for each in predictions]), expected.softmax(1)
    )


def test_predict_gives_scores_for_a_regression(checkpoint, tmp_path):
    expected = export(checkpoint, tmp_path, labels=(), head="mean")
    assert_close(torch.tensor([each.label for each in flip.predict(tmp_path, TEXTS)]), expected[:, 0])


def test_a_mean_head_that_is_missing_is_not_replaced_by_a_new_one(checkpoint, tmp_path):
    export(checkpoint, tmp_path, head="mean")
    (tmp_path / "head.safetensors").unlink()
    with pytest.raises(flip.InputError, match=r"head\.safetensors is missing"):
        flip.predict(tmp_path, TEXTS)
