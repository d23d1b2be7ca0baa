"""A conversation as the text that a model is trained on, with the places of the assistant's words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amdllm.models.chat import Chat, TemplateFailure

Messages = Sequence[Mapping[str, Any]]
# For a base model. It needs no token that the model has not been trained on.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}: "
    "{{ message.content | trim }}{{ eos_token if message.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
PROBE = ({"role": "user", "content": "What is this"}, {"role": "assistant", "content": "An answer"})


@dataclass
class Lesson:
    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)  # Of characters. The loss is on these alone.


@dataclass(frozen=True)
class Turns:
    chat: Chat
    stop: str  # The token with which the model ends its turn.

    @classmethod
    def of(cls, chat: Chat) -> "Turns":
        _, found, closing = chat.render(PROBE, is_prompt=False).rpartition(PROBE[-1]["content"])
        if not found:
            raise TemplateFailure("it leaves out the assistant's answer")
        closers = sorted((closing.find(token), token) for token in chat.special_tokens if token in closing)
        if not (stop := closers[0][1] if closers else chat.variables.get("eos_token")):
            raise TemplateFailure("neither it nor the tokenizer has a token that ends an answer")
        return cls(chat, stop)

    def lessons(self, messages: Messages, taught: Iterable[int], **variables: Any) -> list[Lesson]:
        """Each answer follows just the prompt that the model would get for it.

        That is one text for most templates. Some rewrite earlier turns, as Qwen3's drops their reasoning.
        """
        lessons = [Lesson()]
        for index in taught:
            prompt = self.chat.render(messages[:index], **variables)
            whole = self.chat.render(messages[: index + 1], is_prompt=False, **variables)
            if not prompt.startswith(lessons[-1].text):
                lessons.append(Lesson())
            lessons[-1].text = prompt + self._reply(messages[index], prompt, whole)
            lessons[-1].spans.append((len(prompt), len(lessons[-1].text)))
        return lessons

    def _reply(self, message: Mapping[str, Any], prompt: str, whole: str) -> str:
        if whole.startswith(prompt):
            reply = whole.removeprefix(prompt)
        elif isinstance(message.get("content"), str) and not message.get("tool_calls"):
            reply = message["content"]  # The template opens a turn that is to come otherwise than one that is past.
        else:
            raise TemplateFailure("with the answer, it does not begin as it does without")
        if message.get("tool_calls") and reply.replace(message.get("content", ""), "", 1).strip() in ("", self.stop):
            raise TemplateFailure("it leaves out tool calls")
        body, stop, _ = reply.rpartition(self.stop)
        if stop:
            return body + stop
        reply = reply.rstrip()
        is_closed = message.get("tool_calls") and reply.endswith(tuple(self.chat.special_tokens))
        return reply if is_closed else reply + self.stop
