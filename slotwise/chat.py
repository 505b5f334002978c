"""A language model behind an OpenAI-compatible server, such as vLLM's."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, NamedTuple

from slotwise.errors import InputError, require_at_least
from slotwise.settings import required, setting

KEY_VARIABLE = "OPENAI_API_KEY"


class ServerError(OSError):
    """A request failed, retries included. The message never holds the key."""


class Reply(NamedTuple):
    text: str
    finished: bool  # false if it was cut off


@dataclass(kw_only=True)
class ServerSettings:
    server_url: str = required(f"such as http://localhost:8000/v1; a key is read from {KEY_VARIABLE}")
    concurrency: int = setting(16, "requests in flight")
    timeout: float = setting(600.0, "seconds for one request")
    max_retries: int = setting(5, "of a request that met a time-out, a rate limit or a server's error")

    def __post_init__(self) -> None:
        require_at_least(1, self, "concurrency")
        require_at_least(0.01, self, "timeout")
        require_at_least(0, self, "max_retries")
        if not self.server_url.startswith(("http://", "https://")) or "@" in self.server_url:
            raise InputError(
                f"server_url must start with http:// or https://, and a key belongs in {KEY_VARIABLE}"
            )


class ChatServer:
    def __init__(self, settings: ServerSettings, model: str) -> None:
        import openai

        self._settings, self._model = settings, model
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # the HTTP library would quote it
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has")
        self._client = openai.OpenAI(
            base_url=settings.server_url,
            api_key=self._key or "none",  # the client insists on one, and local servers ignore it
            timeout=settings.timeout,
            max_retries=settings.max_retries,
        )

    def reply(self, prompt: str, **sampling: Any) -> Reply:
        """`sampling` holds the request's other fields, such as `temperature` and `max_tokens`."""
        import openai

        try:
            choice = self._client.chat.completions.create(
                model=self._model, messages=[{"role": "user", "content": prompt}], **sampling
            ).choices[0]
            # A reasoning model's scratch work is no part of its answer.
            text = (choice.message.content or "").rpartition("</think>")[2]
        except openai.OpenAIError as error:
            raise self._failure(str(error)) from None
        except (AttributeError, LookupError, TypeError, ValueError):  # the client does not validate replies
            raise self._failure("its reply is not a chat completion") from None
        return Reply(text, choice.finish_reason != "length")

    def replies(self, prompts: Sequence[str], **sampling: Any) -> Iterator[tuple[int, Reply]]:
        """Each prompt's index and reply, as it comes. A failure is raised once those in flight are in."""
        pool, failure = ThreadPoolExecutor(self._settings.concurrency), None
        try:
            indices = {pool.submit(self.reply, text, **sampling): index for index, text in enumerate(prompts)}
            for future in as_completed(indices):
                if future.cancelled():
                    continue
                if error := future.exception():
                    failure = failure or error
                    for waiting in indices:
                        waiting.cancel()
                else:
                    yield indices[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _failure(self, reason: str) -> ServerError:
        reason = reason.replace(self._key, "[key]") if self._key else reason
        return ServerError(f"the server at {self._settings.server_url} failed: {reason[:500]!r}")
