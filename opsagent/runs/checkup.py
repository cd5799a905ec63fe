"""`opsagent doctor`, once the settings have been read."""

from zoneinfo import ZoneInfo

from opsagent.doctor.checks import examine, unusable_settings
from opsagent.doctor.probe import scope_for
from opsagent.domain.checks import Checkup
from opsagent.errors import UsageError
from opsagent.runs.desk import Runtime
from opsagent.timeparse.parse import TimeFlags, read_now


def check_up(desk: Runtime, times: TimeFlags, zone: ZoneInfo) -> Checkup:
    chosen = desk.choices
    scope = scope_for(times, read_now(chosen.now, zone), zone)
    try:
        opened = desk.open()
    except UsageError as error:  # a catalogue or a certificate is read only now
        return unusable_settings(error, desk.mask)
    assert opened.live
    agents = desk.roster, desk.registry(opened)
    return examine(
        desk.settings, desk.mask, opened.live, agents, scope, chosen.namespaces, chosen.narrowed
    )
