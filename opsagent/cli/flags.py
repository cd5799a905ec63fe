"""The flags that say where to read and with what, as one parameter of a command."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import TYPE_CHECKING, Any

from opsagent.cli import options

if TYPE_CHECKING:
    from opsagent.app.runtime import RunOptions
    from opsagent.timeparse.parse import TimeFlags


@dataclass(kw_only=True)
class SourceFlags:
    prometheus: options.PrometheusFlag = None
    loki: options.LokiFlag = None
    context: options.ContextFlag = None
    paths: options.FromFlag = None
    demo: options.DemoFlag = False
    scenario: options.ScenarioFlag = None
    namespaces: options.NamespaceFlag = None
    labels: options.LabelFlag = None
    runbooks: options.RunbooksFlag = None
    plugins: options.PluginFlag = None
    model: options.ModelFlag = None
    no_model: options.NoModelFlag = False
    timeout: options.TimeoutFlag = None
    tz: options.TzFlag = None
    now: options.NowFlag = None

    def choices(self, **more: Any) -> "RunOptions":
        from opsagent.app.runtime import RunOptions

        chosen = RunOptions(
            prometheus=self.prometheus,
            loki=self.loki,
            context=self.context,
            paths=self.paths or (),
            demo=self.demo or self.scenario is not None,
            scenario=self.scenario,
            namespaces=self.namespaces or (),
            labels=self.labels or (),
            runbooks=self.runbooks or (),
            plugins=self.plugins or (),
            model="" if self.no_model else self.model,
            timeout=self.timeout,
            tz=self.tz,
            now=self.now,
        )
        return replace(chosen, **more)


@dataclass(kw_only=True)
class WindowFlags(SourceFlags):
    at: options.AtFlag = None
    since: options.SinceFlag = None
    start: options.StartFlag = None
    end: options.EndFlag = None

    def times(self) -> "TimeFlags":
        from opsagent.timeparse.parse import TimeFlags

        return TimeFlags(self.at, self.since, self.start, self.end)


def taking_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of the dataclass in place of the command's last parameter."""
    *own, last = inspect.signature(command).parameters.values()
    parameters = [*own, *inspect.signature(last.annotation).parameters.values()]

    @wraps(command)
    def run(**given: Any) -> None:
        mine = {parameter.name: given.pop(parameter.name) for parameter in own}
        command(**mine, **{last.name: last.annotation(**given)})

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
