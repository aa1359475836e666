"""Chats through real tokenizers, with templates that behave as well-known ones do."""

import pickle
from copy import copy

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from omniloader import Loader, Packs, Shards

SMOL = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
END = "<|im_end|>"


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


CHAT = turns("Yes", "Yes", "Ça va? 🙂", "Très bien 🙂")


def templated(content="{{ m.content }}", head="", prompt="", last=""):
    tokenizer = copy(SMOL)
    tokenizer.chat_template = (
        f"{head}{{% for m in messages %}}<|im_start|>{{{{ m.role + '\\n' }}}}{content}{END}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}"
        f"{prompt}{{% else %}}{last}{{% endif %}}"
    )
    return tokenizer


def read(rows, tokenizer=SMOL, **options):
    return list(pickle.loads(pickle.dumps(Shards([rows], iter, tokenize=tokenizer, **options))))


def ids_of(messages, tokenizer=SMOL, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def targets(messages, tokenizer):
    (sample,) = read([{"messages": messages, "text": ""}], tokenizer, assistant_only=True)
    assert sample["input_ids"].tolist() == ids_of(messages, tokenizer)
    return tokenizer.decode(sample["input_ids"][sample["assistant_masks"] > 0])


THOUGHT = "{% if loop.last and m.role == 'assistant' %}<think></think> {% endif %}{{ m.content }}"
MARKED = (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}"
)


@pytest.mark.parametrize(
    ("options", "before_last"),
    [
        (None, ""),
        ({"content": MARKED}, ""),
        ({"last": "{{ eos_token }}"}, ""),  # as Phi-3's
        ({"prompt": "<think>"}, ""),  # as DeepSeek-R1's
        ({"content": THOUGHT}, "<think></think> "),  # as Qwen3's
    ],
)
def test_the_answers_and_their_end_tokens_are_the_targets(options, before_last):
    tokenizer = templated(**options) if options else SMOL
    after = f"\n{END}" if options and "last" in options else ""
    assert targets(CHAT, tokenizer) == f"Yes{END}{before_last}Très bien 🙂{END}{after}"
    assert targets(turns("a or d?", "d", "So?"), tokenizer) == f"d{END}"
    assert targets(CHAT[:1], tokenizer) == ""


def test_the_header_is_no_target_if_the_template_writes_no_prompt():
    tokenizer = templated()
    tokenizer.chat_template = tokenizer.chat_template.partition("{% if add_generation")[0]
    assert targets(CHAT, tokenizer) == f"Yes{END}Très bien 🙂{END}"


def test_a_chat_may_begin_with_an_answer():
    assert targets(CHAT[1:3], SMOL) == f"Yes{END}"


def test_a_tool_call_is_a_target_and_its_result_is_not():
    tokenizer = templated("{{ m.content or m.tool_calls | tojson }}")
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    chat = [CHAT[0], call, {"role": "tool", "content": "7"}, CHAT[1]]
    assert targets(chat, tokenizer) == f'[{{"name": "f"}}]{END}Yes{END}'


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
        "{% if loop.revindex < 3 and m.role == 'user' %}Be brief. {% endif %}{{ m.content }}",
    ],
)
def test_a_template_that_rewrites_earlier_turns_is_refused(content):
    with pytest.raises(RuntimeError, match=r"sample 0: .*rewrites earlier turns.*message 1"):
        targets(turns("Hi", "<think>Hm</think>Yes", "And?", "No"), templated(content))


def test_packs_are_trained_on_the_answers_alone():
    source = Shards([[{"messages": CHAT}] * 3], iter, tokenize=SMOL, assistant_only=True)
    (batch,) = Loader(source, Packs(512), causal=True)
    assert SMOL.decode(batch["labels"][batch["labels"] >= 0]) == f"Yes{END}Très bien 🙂{END}" * 3
    with pytest.raises(RuntimeError, match="needs chat messages"):
        read([{"text": "Hi"}], assistant_only=True)


def test_tools_reach_the_template_from_json_and_from_parquet(tmp_path):
    tokenizer = templated(head="{{ tools | tojson }}{{ mode }}")
    tools = [[{"name": "f", "parameters": {name: {"type": "string"}}}] for name in "ab"]
    rows = [{"messages": CHAT, "tools": t, "chat_template_kwargs": {"mode": "x"}} for t in tools]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = [ids_of(CHAT, tokenizer, tools=each, mode="x") for each in tools]
    as_text = [row | {"tools": str(row["tools"]).replace("'", '"')} for row in rows]
    for found in (
        read(rows, tokenizer),
        read(as_text, tokenizer),
        Shards(tmp_path, tokenize=tokenizer),
    ):
        assert [sample["input_ids"].tolist() for sample in found] == expected


def test_content_may_be_a_list_of_parts():
    parts = turns(
        [{"type": "text", "text": "Y"}, {"type": "text", "text": "es"}],
        [{"type": "text", "text": "Yes"}],
    )
    of_parts = templated("{% for part in m.content %}{{ part.text }}{% endfor %}")
    for tokenizer, plain in [(SMOL, SMOL), (templated(), templated()), (of_parts, templated())]:
        (sample,) = read([{"messages": parts}], tokenizer, assistant_only=True)
        assert sample["input_ids"].tolist() == ids_of(CHAT[:2], plain)
        assert SMOL.decode(sample["input_ids"][sample["assistant_masks"] > 0]) == f"Yes{END}"
    with pytest.raises(RuntimeError, match="takes only text"):
        read([{"messages": turns([{"type": "image"}])}])


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "A\n\nB"}, {"from": "gpt", "value": "C"}]},
        {"instruction": "A", "input": "B", "output": "C"},
        {"chosen": turns("A\n\nB", "C"), "rejected": turns("A\n\nB", "D")},
        {"prompt": "A\n\nB", "chosen": turns("A\n\nB", "C"), "rejected": turns("A\n\nB", "D")},
        {"prompt": turns("A\n\nB"), "chosen": turns("", "C")[1:], "rejected": turns("", "D")[1:]},
        {"prompt": turns("A\n\nB"), "completion": turns("", "C")[1:]},
    ],
)
def test_the_error_for_another_layout_shows_a_function_that_works(row):
    with pytest.raises(RuntimeError, match="pass text=lambda") as error:
        read([row])
    text = eval(str(error.value).partition("pass text=")[2])
    (sample,) = Shards([[row]], iter, tokenize=SMOL, text=text)
    assert sample["input_ids"].tolist() == ids_of(turns("A\n\nB", "C"))
