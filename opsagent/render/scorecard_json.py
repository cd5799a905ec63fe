"""The JSON of `eval`. Scripts rely on each key, so each is spelt out."""

import json

from opsagent.domain.scorecard import CaseResult, Figures, Scorecard, Share, Spread

_SCHEMA_VERSION = 1


def scorecard_json(card: Scorecard) -> str:
    document = {
        "schema_version": _SCHEMA_VERSION,
        "model": card.model,
        "when": card.when,
        "seconds": _rounded(card.seconds),
        "overall": _figures_json(card.overall),
        "folders": [{"folder": name, **_figures_json(own)} for name, own in card.folders.items()],
        "cases": [_case(case) for case in card.cases],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _figures_json(figures: Figures) -> dict[str, object]:
    return {
        "right": _share_json(figures.right),
        "first": _share_json(figures.first),
        "first_three": _share_json(figures.first_three),
        "detected": _share_json(figures.detected),
        "false_alarms": _share_json(figures.false_alarms),
        "called_healthy": _share_json(figures.called_healthy),
        "right_when_high": _share_json(figures.right_when_high),
        "says_high": _share_json(figures.says_high),
        "kind_right": _share_json(figures.kind_right),
        "no_report": _share_json(figures.no_report),
        "degraded": _share_json(figures.degraded),
        "onset_error_seconds": _spread(figures.onset_error),
        "seconds": _spread(figures.seconds),
        "model_calls": figures.model_calls,
        "prompt_tokens": figures.prompt_tokens,
        "completion_tokens": figures.completion_tokens,
    }


def _case(case: CaseResult) -> dict[str, object]:
    return {
        "case": case.name,
        "folder": case.folder,
        "path": case.path,
        "root_cause_service": case.truth,
        "fault": case.fault,
        "question": case.question,
        "verdict": case.verdict,
        "suspects": [
            {"service": said.service, "kind": said.kind, "confidence": said.confidence}
            for said in case.suspects
        ],
        "rank": case.rank,
        "miss": case.miss,
        "kind_right": case.kind_right,
        "onset_error_seconds": _rounded(case.onset_error),
        "degraded": case.degraded,
        "warnings": case.warnings,
        "error": case.error,
        "seconds": _rounded(case.seconds),
        "model_calls": case.usage.model_calls,
        "prompt_tokens": case.usage.prompt_tokens,
        "completion_tokens": case.usage.completion_tokens,
    }


def _share_json(share: Share) -> dict[str, int]:
    return {"count": share.hits, "of": share.of}


def _spread(spread: Spread | None) -> dict[str, object] | None:
    if not spread:
        return None
    return {"median": _rounded(spread.median), "max": _rounded(spread.most), "of": spread.of}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 2)
