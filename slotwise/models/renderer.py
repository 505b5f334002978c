"""Text to token ids and back, the same way for training and inference."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, normalizers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from slotwise.errors import InputError
from slotwise.models.families import Family

Tokens = tuple[int, ...]
Message = Mapping[str, str]

SEPARATOR = "\n"  # follows each finished thought
# A Unicode noncharacter. Put inside a special token's spelling, it keeps the tokenizer from seeing that
# token, and the normaliser then removes it.
_BREAK = "\uffff"


class Prompt(tuple[int, ...]):
    """Token ids that know where each thought starts, the one to come included, which `steps` attention needs.

    A thought starts with the token before its text: the header's last, or the separator's. Dream reads a
    thought's first token from there, so that token must see the thought.
    """

    starts: tuple[int, ...]

    @classmethod
    def of(cls, tokens: Sequence[int], starts: Sequence[int] = ()) -> "Prompt":
        """Plain token ids count as a prompt with no thoughts."""
        if isinstance(tokens, cls):
            return tokens
        prompt = cls(tokens)
        prompt.starts = tuple(starts) or (len(tokens) - 1,)
        return prompt


def load_tokenizer(folder: Path) -> PreTrainedTokenizerFast | None:
    try:
        if (folder / "tokenizer.json").exists():
            return PreTrainedTokenizerFast.from_pretrained(folder)
        if (folder / "vocab.json").exists():
            # Dream's config names a remote class, which gives the same ids as this one.
            return Qwen2Tokenizer.from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise InputError(f"cannot read the tokenizer in {folder}: {error}") from error
    return None


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, family: Family) -> None:
        self.tokenizer = tokenizer
        self._encoder = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._encoder.no_truncation()
        self._encoder.no_padding()
        own = [self._encoder.normalizer] if self._encoder.normalizer else []
        self._encoder.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

        self.end_of_turn: int | None = self._encoder.token_to_id(family.end_of_turn or "")
        # LLaDA-Base ships Instruct's template without the tokens that it spells.
        template = tokenizer.chat_template
        lacks_tokens = self.end_of_turn is None and family.end_of_turn and family.end_of_turn in str(template)
        self._chats = bool(template) and not lacks_tokens
        # With thinking off, Qwen3's template adds an empty block: ReFusion never saw one, while a Qwen3
        # evaluator needs it to answer at once.
        self._thinking = family.diffusion

        # The records of one problem repeat its prompt and its thoughts.
        self._ids = lru_cache(maxsize=2**14)(self._tokenize)
        self._chat = lru_cache(maxsize=2**14)(self._apply_template)

    def encode(self, text: str) -> Tokens:
        """Plain text: the spelling of a special token stays text."""
        return self._ids(self._escape(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoder.decode(list(tokens), skip_special_tokens=True)

    def decode_runs(self, runs: Iterable[list[int]]) -> list[str]:
        """Consecutive runs of tokens as text. A character that two of them share goes to the later one."""
        stream = decoders.DecodeStream(skip_special_tokens=True)
        return [stream.step(self._encoder, run) or "" for run in runs]

    def prompt(self, messages: str | Sequence[Message], thoughts: Sequence[str] = ()) -> Prompt:
        """The conversation up to the assistant's header, then the thoughts so far, in the assistant's turn.

        A target is encoded apart: templates close a finished turn in ways the models were not trained on.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        tokens = self._chat(
            tuple((message["role"], self._escape(message["content"])) for message in messages)
        )
        starts = [len(tokens) - 1]
        for thought in thoughts:
            tokens += self.encode(thought) + self.encode(SEPARATOR)
            starts.append(len(tokens) - 1)
        return Prompt.of(tokens, starts)

    def _apply_template(self, turns: tuple[tuple[str, str], ...]) -> Tokens:
        if not self._chats:
            return self._tokenize(
                (self.tokenizer.bos_token or "") + "".join(f"{text}\n" for _, text in turns)
            )
        messages = [{"role": role, "content": text} for role, text in turns]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=self._thinking
        )
        return self._tokenize(text)

    def _escape(self, text: str) -> str:
        return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

    def _tokenize(self, text: str) -> Tokens:
        return tuple(self._encoder.encode(text, add_special_tokens=False).ids)
