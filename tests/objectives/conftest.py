import json

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer

from tests.models import small_decoder


@pytest.fixture(scope="session")
def language_models(tmp_path_factory):
    """A very small GPT-2 and Llama that read a byte at a time."""
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    folders = {family: tmp_path_factory.mktemp(family) for family in ("gpt2", "llama")}
    for family, folder in folders.items():
        model = small_decoder(family, next_token=True)
        model.resize_token_embeddings(len(vocabulary), mean_resizing=False)
        model.config.eos_token_id = model.generation_config.eos_token_id = len(vocabulary) - 1
        model.save_pretrained(folder)
        GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return folders


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The same 400 texts for each objective, and the first 60 apart from them. Each person has two."""
    from flip.data.demo import load_demo

    folder, texts = tmp_path_factory.mktemp("files"), list(dict.fromkeys(load_demo().train.columns[0]))[:460]
    rows = {
        "multi-label": [
            {"label": [word for word in ("film", "meal", "was", "the") if word in text.split()]} for text in texts
        ],
        "score": [{"label": 1000 + 10 * min(20, len(text.split()))} for text in texts],
        "next-token": [{} for _ in texts],
    }
    for name, labels in rows.items():
        lines = [
            json.dumps({"text": text, "who": at // 2} | own)
            for at, (text, own) in enumerate(zip(texts, labels, strict=True))
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(lines[60:]))
        (folder / f"{name}-public.jsonl").write_text("\n".join(lines[:60]))
    return folder
