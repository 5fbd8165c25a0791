"""From a message to a chat model's tokens, and from its tokens to the screen."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from rich.console import Console
from tokenizers import Tokenizer

from abstract_api.errors import FormatError
from pretrained import locate, read_json


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class Chat:
    """A model's tokenizer, chat template and end tokens."""

    def __init__(self, model: str) -> None:
        folder = locate(model, "*.json", "*.jinja")
        try:
            self.tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise FormatError(f"{folder} needs a readable tokenizer.json: {error}") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        template = file.read_text("utf-8-sig") if file.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self._template = template
        self._specials = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        configs = (read_json(folder / name) for name in ("generation_config.json", "config.json"))
        ends: Any = next(
            (c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), []
        )
        self.stops: list[int] = [ends] if isinstance(ends, int) else ends

    def prompt(self, message: str) -> list[int]:
        """The tokens that ask for a reply. With no chat template, the model continues the text."""
        # A shell may pass bytes that are not UTF-8, which the tokenizer would refuse.
        text = message.encode(errors="replace").decode()
        if self._template:
            # The template comes with the model, and the sandbox keeps it from running code.
            sandbox = ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
            )
            try:
                text = sandbox.from_string(self._template).render(
                    messages=[{"role": "user", "content": text}],
                    add_generation_prompt=True,
                    raise_exception=_refuse,
                    strftime_now=datetime.datetime.now().strftime,
                    **self._specials,
                )
            except TemplateError as error:
                raise FormatError(f"the model's chat template failed: {error}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=not self._template).ids)

    def stream(self, tokens: Iterable[int]) -> None:
        """Print the text of the tokens as they come, up to an end token."""
        tokens, seen, shown = iter(tokens), [], 0
        with Console(stderr=True).status("Compiling, and reading the prompt"):
            first = list(itertools.islice(tokens, 2))
        for token in itertools.takewhile(
            lambda t: t not in self.stops, itertools.chain(first, tokens)
        ):
            seen.append(token)
            # A character may take several tokens.
            text = self.tokenizer.decode(seen).rstrip("\N{REPLACEMENT CHARACTER}")
            print(text[shown:], end="", flush=True)
            shown = max(shown, len(text))
        print(self.tokenizer.decode(seen)[shown:])
