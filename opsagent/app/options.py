"""The options of a run, each with the flag that sets it. `--help` imports this, so it is light.

To give a new flag to every command that reads sources, add a field to `RunOptions`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints


@dataclass(frozen=True, slots=True)
class Flag:
    """How an option is written on the command line."""

    name: str
    metavar: str | None
    help: str
    # Commands take the flags of a whole group. A flag in no group is taken by name.
    group: Literal["sources", "window"] | None = "sources"
    setting: str | None = None  # the key in the settings file that it overrides


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    """Where to read and what to look at, as flags or keyword arguments give it."""

    prometheus: Annotated[
        str | None, Flag("--prometheus", "URL", "Read metrics here.", setting="prometheus.url")
    ] = None
    loki: Annotated[str | None, Flag("--loki", "URL", "Read logs here.", setting="loki.url")] = None
    alertmanager: Annotated[
        str | None, Flag("--alertmanager", "URL", "Read alerts here.", None, "alertmanager.url")
    ] = None
    kubernetes: Annotated[
        bool, Flag("--kubernetes", None, "Read the cluster of the current kubeconfig context.")
    ] = False
    kube_context: Annotated[
        str | None,
        Flag(
            "--kube-context",
            "NAME",
            "Read the cluster of this kubeconfig context.",
            setting="kubernetes.context",
        ),
    ] = None
    context: Annotated[
        str | None, Flag("--context", "NAME", "Use this context of the settings file.")
    ] = None
    paths: Annotated[
        Sequence[Path],
        Flag("--from", "PATH", "Read files, a folder or a recording; - is stdin. Repeatable."),
    ] = ()
    demo: Annotated[bool, Flag("--demo", None, "Read a simulated shop.")] = False
    scenario: Annotated[
        str | None,
        Flag("--scenario", "NAME", "Read the demo with another fault, such as retry-storm."),
    ] = None
    namespaces: Annotated[
        Sequence[str], Flag("--namespace", "NAME", "Read only this namespace. Repeatable.")
    ] = ()
    labels: Annotated[
        Sequence[str],
        Flag("--label", "MATCHER", "Read only what matches, as in env=prod. Repeatable."),
    ] = ()
    runbooks: Annotated[
        Sequence[Path],
        Flag("--runbooks", "DIR", "Cite the Markdown or text files in this folder. Repeatable."),
    ] = ()
    plugins: Annotated[
        Sequence[Path], Flag("--plugin", "FILE", "Run the agents in this Python file. Repeatable.")
    ] = ()
    model: Annotated[
        str | None, Flag("--model", "NAME", "Use this language model.", setting="model")
    ] = None
    no_model: Annotated[bool, Flag("--no-model", None, "Use no model, even if one is set.")] = False
    timeout: Annotated[
        float | None,
        Flag("--timeout", "SECONDS", "Each task's time limit.  [default: 60]", setting="timeout"),
    ] = None
    tz: Annotated[
        str | None,
        Flag("--tz", "ZONE", "Read and show times in this time zone.", setting="timezone"),
    ] = None
    now: Annotated[str | None, Flag("--now", "TIME", "Take this time as the present.")] = None

    at: Annotated[
        str | None, Flag("--at", "TIME", "Look from 15 minutes before to 30 after.", "window")
    ] = None
    since: Annotated[
        str | None,
        Flag(
            "--since",
            "DURATION",
            "Look back this far (10m, 2h, 1d), or to the latest release (deploy).",
            "window",
        ),
    ] = None
    start: Annotated[str | None, Flag("--start", "TIME", "Start the window here.", "window")] = None
    end: Annotated[str | None, Flag("--end", "TIME", "End the window here.", "window")] = None

    services: Annotated[
        Sequence[str],
        Flag("--service", "NAME", "Only harm to this service is an incident. Repeatable.", None),
    ] = ()
    save: bool = False  # save reports to the history
    save_simulated: bool = False  # save the demo's reports, which have a store of their own

    def __post_init__(self) -> None:
        if self.scenario is not None:
            object.__setattr__(self, "demo", True)

    @property
    def narrowed(self) -> bool:
        """Whether only some of the servers' data is read."""
        return bool(self.namespaces or self.labels)

    def as_settings(self) -> dict[str, Any]:
        """Return the options that override a setting, in the shape of the settings file."""
        settings: dict[str, Any] = {}
        for field, (_, flag) in FLAGS.items():
            if flag.setting and (value := getattr(self, field)) is not None:
                table, _, key = flag.setting.rpartition(".")
                (settings.setdefault(table, {}) if table else settings)[key] = value
        if self.kubernetes or self.kube_context:
            settings.setdefault("kubernetes", {})["enabled"] = True
        return settings | ({"model": ""} if self.no_model else {})


# The type and the flag of each field that has a flag.
FLAGS: dict[str, tuple[Any, Flag]] = {
    field: (hint.__origin__, hint.__metadata__[0])
    for field, hint in get_type_hints(RunOptions, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
