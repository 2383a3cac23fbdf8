"""Refuse an option that is given twice with different values, of which the parser would silently keep the last."""

from typing import Any

from typer.core import TyperCommand

from omtseg.errors import InputError


class CommandWithoutRepeats(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Arguments as the manual writes them, without the parser's braces."""
        return [piece.removesuffix("...").strip("{}") for piece in super().collect_usage_pieces(ctx)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, Any] = {
            name: option for option in self.params for name in (*option.opts, *option.secondary_opts)
        }
        given: dict[str, str] = {}
        words = iter(args)
        for word in words:
            if word == "--":
                break
            name, equals, value = word.partition("=")
            if not name.startswith("--") or (option := options.get(name)) is None:
                continue
            if not (option.is_flag or equals):
                value = next(words, "")
            said = f"{name} {value}".strip()
            if not option.multiple and (first := given.setdefault(option.name, said)) != said:
                raise InputError(
                    f"{option.opts[0]} takes one value, and was given twice: `{first}` and `{said}`. "
                    "Keep one, or run the command once for each, with an output folder of its own."
                )
        return super().parse_args(ctx, args)
