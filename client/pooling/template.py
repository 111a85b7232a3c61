"""Puts texts into the chat template, for a checkpoint that was trained to read them there."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from hotloop.client.pooling.params import Recipe
from hotloop.client.pooling.text import Frame
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.pooling import Chat

_PAIRS = (("a", "a"), ("a", "b"), ("b", "a"))


@dataclass(frozen=True)
class Template:
    tokenizer: Tokenizer
    chat: Chat

    def write(self, texts: Sequence[str | None], recipe: Recipe) -> str:
        """One text, or a pair. None stands for a prompt that is not text."""
        if len(checked := [text for text in texts if text]) < len(texts):
            problem = "needs some text for the checkpoint's chat template"
            raise InvalidRequestError("prompt", f"{problem}, unless add_special_tokens=False")
        if len(texts) == 2 and len({self._render(x, recipe) for x in _PAIRS}) < len(_PAIRS):
            problem = "the checkpoint's chat template skips the role 'query' or 'document'"
            raise InvalidRequestError("prompt", problem)
        return self._render(checked, recipe)

    def ending(self, texts: int, recipe: Recipe) -> Frame:
        """What follows the last text. A cut must keep it, since the model pools or scores there."""
        probes = [self._render([letter] * texts, recipe) for letter in "ab"]
        one, other = (ids[::-1] for ids in self.tokenizer.encode(probes, add_special_tokens=False))
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
        return Frame([(None, 0), *((token, 0) for token, _ in reversed(shared))])

    def _render(self, texts: Sequence[str], recipe: Recipe) -> str:
        """Under the roles that sentence-transformers gives them."""
        turns = [("system", recipe.prompt)] if recipe.prompt else []
        turns += zip(("query", "document") if len(texts) == 2 else ("user",), texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": x}] if self.chat.as_parts else x}
            for role, x in turns
        ]
        side = {"task": recipe.side} if recipe.side else {}
        try:
            return self.tokenizer.pretrained.apply_chat_template(
                messages, tokenize=False, **side | self.chat.arguments
            )
        except Exception as error:  # a template is a program, and can raise anything
            problem = f"the checkpoint's chat template failed: {type(error).__name__}: {error}"
            raise InvalidRequestError("prompt", problem) from error
