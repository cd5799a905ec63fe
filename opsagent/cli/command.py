"""A command that does not repeat stray arguments, as one may be an address with a password."""

from typing import Any

from typer.core import TyperCommand

_ADDRESS_FLAGS = ("--prometheus", "--loki", "--alertmanager")


class NoEchoCommand(TyperCommand):
    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if (stray := super().parse_args(ctx, args)) and not ctx.resilient_parsing:
            if any("://" in word for word in stray):
                offered = {name for parameter in self.params for name in parameter.opts}
                if flags := [flag for flag in _ADDRESS_FLAGS if flag in offered]:
                    ctx.fail(f"An address needs {' or '.join(flags)} before it.")
            quotes = (
                "Put the question in quotes, and give"
                if self.name in ("investigate", "ask")
                else "Give"
            )
            ctx.fail(f"There are too many arguments. {quotes} each value a flag of its own.")
        return stray
