"""`opsagent agents`. The work is imported only once the flags have been read."""

import sys
from functools import partial

from opsagent.cli import options
from opsagent.cli.exits import exiting_cleanly
from opsagent.cli.options import PlainFormat
from opsagent.cli.printing import print_out

AGENTS_EXAMPLES = """\b
Examples:
  opsagent agents
  opsagent agents --demo --plugin my_agent.py

\b
Exit codes: 0 listed, 2 wrong usage or settings, 4 output not written,
70 internal fault, 130 interrupted.
"""


def agents(
    prometheus: options.PrometheusFlag = None,
    loki: options.LokiFlag = None,
    context: options.ContextFlag = None,
    paths: options.FromFlag = None,
    demo: options.DemoFlag = False,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
    timeout: options.TimeoutFlag = None,
    plugins: options.PluginFlag = None,
) -> None:
    with exiting_cleanly() as stderr:
        from opsagent.app.runtime import RunOptions
        from opsagent.cli.desk import load_runtime
        from opsagent.doctor.checks import listed_agents
        from opsagent.doctor.probe import scope_for
        from opsagent.render.progress import showing_reading
        from opsagent.render.tables import agents_json, agents_text
        from opsagent.timeparse.parse import TimeFlags

        choices = RunOptions(
            prometheus=prometheus,
            loki=loki,
            context=context,
            paths=paths or (),
            demo=demo,
            model="",
            timeout=timeout,
            plugins=plugins or (),
        )
        with load_runtime(choices, stderr) as desk:
            opened = desk.open(partial(showing_reading, sys.stderr))
            scope = scope_for(TimeFlags(), opened.now, opened.zone)
            found = list(listed_agents(desk.roster, desk.registry(opened), scope, desk.mask))
        as_json = output_format is PlainFormat.JSON
        print_out(agents_json(found) if as_json else agents_text(found, sys.stdout))
