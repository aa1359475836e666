"""The tuner on text, with real tokenizers."""

import json

import pytest
from transformers import AutoTokenizer

from omniloader.cli import main

TEXTS = [f"Text {i} goes on" + " and on" * (i % 13) for i in range(40)]


@pytest.mark.parametrize(
    ("name", "key", "options", "end"),
    [
        ("openai-community/gpt2", "text", "", [50256]),
        ("openai-community/gpt2", "body", "--field body --window 16 --max-tokens 99", [50256]),
        ("openai-community/gpt2", "messages", "", []),
        ("sentence-transformers/all-MiniLM-L6-v2", "text", "", []),  # it names no end token
    ],
)
def test_the_printed_loader_tokenizes_the_file(tmp_path, capsys, name, key, options, end):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    values = [[{"role": "user", "content": t}] if key == "messages" else t for t in TEXTS]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"id": 0, key: v}) for v in values))
    args = ["tune", str(tmp_path / "a.jsonl"), "--tokenizer", str(tmp_path / "tokenizer")]
    assert main([*args, "--batch-size", "8", "--json", *options.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    exec(result["code"], names := {})
    served = [
        ids[mask > 0].tolist()
        for step in names["loader"].steps("samples")
        for batch, _ in step
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    assert sorted(served) == sorted(ids + end for ids in tokenizer(TEXTS)["input_ids"])
    assert result["trials"][0]["largest_batch"] == 8 * max(map(len, served))
