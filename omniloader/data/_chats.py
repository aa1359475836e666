"""Chats as their tokenizer's template writes them, and where the assistant's answers are."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

OPTIONS = ("tools", "chat_template_kwargs")  # a sample's keys that go to the template

_LAYOUTS = {  # by a key that only this layout has
    "conversations": (
        "ShareGPT's layout",
        "lambda s: [{'role': {'human': 'user', 'gpt': 'assistant'}.get(m['from'], m['from']), "
        "'content': m['value']} for m in s['conversations']]",
    ),
    "instruction": (
        "Alpaca's layout",
        "lambda s: [{'role': 'user', 'content': (s['instruction'] + '\\n\\n' + (s.get('input') or "
        "'')).strip()}, {'role': 'assistant', 'content': s['output']}]",
    ),
    "chosen": (
        "the chosen side of preference pairs",
        "lambda s: s['prompt'] + s['chosen'] if type(s.get('prompt')) is type(s['chosen']) "
        "else s['chosen']",
    ),
    "completion": ("prompts and completions", "lambda s: s['prompt'] + s['completion']"),
}


class Chat(str):
    """Text that a template wrote, and the spans of its characters that are answers."""

    answers: list[tuple[int, int]]


def advice(sample: Any) -> str:
    """Return the `text=` that suits a sample's layout, as the end of an error's message."""
    keys = sample if isinstance(sample, Mapping) else ()
    known = (f"; for {name}, pass text={code}" for k, (name, code) in _LAYOUTS.items() if k in keys)
    return next(known, "; give the key or a function of the sample as text=")


class Template:
    """A transformers tokenizer's chat template.

    Args:
        tokenizer: The tokenizer.
        finds_answers: Whether a chat gets its `answers`.
        from_arrow: The samples were stored in Arrow, which gives a dict its neighbours' keys too.
    """

    def __init__(self, tokenizer: Any, finds_answers: bool, from_arrow: bool) -> None:
        self._tokenizer, self._finds_answers = tokenizer, finds_answers
        self._from_arrow = from_arrow
        self._writes_prompts = "add_generation_prompt" in str(
            getattr(tokenizer, "chat_template", 0)
        )

    def write(self, messages: Any, sample: Any) -> Chat:
        if not isinstance(messages, list) or not all(
            isinstance(each, Mapping) and "role" in each for each in messages
        ):
            raise ValueError(
                f"{reprlib.repr(messages)} is neither text nor a list of messages with a role and "
                f"content{advice(sample)}"
            )
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("these are chat messages, but the tokenizer has no chat template")
        given = [sample.get(key) if isinstance(sample, Mapping) else None for key in OPTIONS]
        if self._from_arrow:
            messages, given = _without_nulls([messages, given])
        tools, options = (json.loads(x or "null") if isinstance(x, str) else x for x in given)
        messages = list(map(self._fitted, messages))
        render: Any = partial(self._render, tools=tools, **(options or {}))
        chat = Chat(render(messages))
        chat.answers = list(self._answers(chat, messages, render)) if self._finds_answers else []
        return chat

    def _render(self, messages: list[Any], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _fitted(self, message: Any) -> Any:
        """Join a content's parts for a template that would fail on them, or print the list."""
        parts = message.get("content")
        if not isinstance(parts, list) or self._takes_parts:
            return message
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
            raise ValueError(f"the chat template takes only text, not {reprlib.repr(parts)}")
        return {**message, "content": "".join(part["text"] for part in parts)}

    @cached_property
    def _takes_parts(self) -> bool:
        try:
            text = self._render([{"role": "user", "content": [{"type": "text", "text": "<?>"}]}])
        except Exception:  # a template can raise anything
            return False
        return "<?>" in text and "'<?>'" not in text

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        added = self._tokenizer.added_tokens_decoder.values()
        return tuple(token.content for token in added if token.content.strip())

    def _unended(self, text: str) -> str:
        """Leave out the special tokens at the end, in which a short answer could be found too."""
        while (text := text.rstrip()).endswith(self._special_tokens):
            text = text.removesuffix(next(filter(text.endswith, self._special_tokens)))
        return text

    def _answers(
        self, chat: str, messages: list[Any], render: Callable[..., str]
    ) -> Iterator[tuple[int, int]]:
        """An answer is what its message adds to the prompt for it, up to its end token."""
        for at, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            upto = chat if at + 1 == len(messages) else render(messages[: at + 1])
            content = message.get("content")
            is_text = content and isinstance(content, str)
            start = found = self._unended(upto).rfind(content.strip()) if is_text else -1
            if at and (self._writes_prompts or found < 0 or message.get("tool_calls")):
                # A prompt may end in what the answer lacks, such as the start of a thought
                prompt = render(messages[:at], add_generation_prompt=True)
                start = len(prompt) if upto.startswith(prompt) else found
            # Some templates put an empty thought before the last answer, or an end token after it.
            forms = [upto[start:], upto[max(start, found) :]]
            forms += [form.removesuffix(self._tokenizer.eos_token or "") for form in forms]
            answer = next((form for form in forms if form and chat.startswith(form, start)), None)
            if answer is None or start < 0 or not chat.startswith(upto[:start]):
                raise ValueError(
                    f"the chat template rewrites earlier turns, so the answer in message {at} "
                    "cannot be found; use a template that keeps them, or one answer in each sample"
                )
            is_ended = answer.rstrip().endswith(self._special_tokens)
            yield start, start + len(answer.rstrip() if is_ended else answer)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "content"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
