"""The agents for a terminal. Every string goes in as plain `Text`."""

from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.text import Text

from opsagent.domain.checks import AgentState, ListedAgent

_STYLES = {AgentState.ON: "green", AgentState.OFF: "yellow", AgentState.BROKEN: "bold red"}


def agents_text(agents: Iterable[ListedAgent], stream: TextIO) -> str:
    paragraphs = []
    for agent in agents:
        state, style = agent.state.value, _STYLES[agent.state]
        lines = [
            Text.assemble((agent.id, "bold"), "  ", (state, style), (f"  {agent.origin}", "dim"))
        ]
        details = [
            (agent.description, ""),
            (agent.reason, style),
            (f"Tools: {', '.join(agent.tools)}" * bool(agent.tools), "dim"),
            (f"Settings: [{'], ['.join(agent.settings)}]" * bool(agent.settings), "dim"),
        ]
        lines += [Text(f"  {text}", look) for text, look in details if text]
        paragraphs.append(Text("\n").join(lines))
    console = Console(file=stream)
    with console.capture() as captured:
        console.print(Text("\n\n").join(paragraphs), soft_wrap=True)
    return captured.get()
