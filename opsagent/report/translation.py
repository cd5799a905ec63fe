"""Has a model put the rules' sentences into Chinese, if the question is in Chinese.

The model sees placeholders for figures, times, names and quotations, so it cannot alter them.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from pydantic import BaseModel

from opsagent.agents.briefing import is_notable, lines_that_fit
from opsagent.agents.skills import build_prompt, load_prompt
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.events import Context, SentenceDropped
from opsagent.domain.evidence import Gap
from opsagent.domain.report import DiagnosedFindings, Summary, Translation
from opsagent.errors import ModelError
from opsagent.llm.chat import ChatRequest, user_message
from opsagent.llm.session import Session
from opsagent.report.timeline import impact_of, timeline_of
from opsagent.util.concurrency import start_thread
from opsagent.util.text import one_line

ROLE = "translator"
_MAX_TOKENS = 2500  # the answer is as long as the request, and a model writes slowly

_HAN, _KANA = re.compile("[\u4e00-\u9fff]"), re.compile("[\u3040-\u30ff]")
# An English question may quote a Chinese log line.
_ENGLISH = re.compile(r"\b(why|what|how|is|was|did|does|the)\b", re.I | re.ASCII)
_LITERALS = (
    r"(?P<quote>(?:(?<=^logged: )|(?<=^logged at \d\d:\d\d:\d\d: )).+"  # a whole log line
    r'|"[^"]*"|https?://\S+|--[a-z-]+)'
    r"|(?P<time>(?:\b[A-Z][a-z]{2} )?\b\d\d:\d\d(?::\d\d)?\b)"
    r"|(?P<figure>(?<![\w.-])\d+(?:[,.]\d+)*(?: ?(?:%|×|(?:ms|s|min|h|[KMGT]i?B|B)\b))?"
    r"(?:/s\b|/min\b)?(?![\w-]))"
)
_IDENTIFIER = r"(?=[\w./:=@-]*?(?:[\d_=@]|\w[./:]\w|[a-z][A-Z]))\w(?:[\w./:=@-]*\w)?"
_PLACEHOLDER = re.compile(r"\{[a-z]+\d+}")
_LATIN = re.compile(r"[a-z]+(?:[-./:|&$]+[a-z]+)*")
_NUMBER = re.compile(r"\d|[二两三四五六七八九十百千万]+(?:倍|秒|分钟|毫秒|次|条|小时|天)|百分之")
_NUMBER_WORD = re.compile(r"\b(two|three|twice|both|doubl|half|second|third)")
_ALL_IS_WELL = re.compile("正常|健康|未发现|[没无]有?(问题|异常|故障)")
_SAYS_WELL = re.compile(
    r"normal|health|\b(no|not|nothing|none|well|usual|works)\b|recover|stay|harm"
)


class _Line(BaseModel):
    n: int
    text: str


class _Answer(BaseModel):
    lines: list[_Line]


def is_chinese(question: str) -> bool:
    return len(_HAN.findall(question)) > 1 and not (
        _KANA.search(question) or _ENGLISH.search(question)
    )


def texts_of(case: DiagnosedFindings, summary: Summary) -> Iterator[str]:
    """Yield what code wrote for a report, the most important first."""
    yield summary.conclusion
    for statements in (summary.actions, summary.inferences, summary.ruled_out):
        yield from (statement.text for statement in statements if not statement.by)
    yield from (gap.text for gap in case.gaps)
    yield from (statement.text for statement in (*impact_of(case), *timeline_of(case)))
    yield from (f.statement for f in sorted(case.evidence, key=lambda f: not is_notable(f)))
    yield from (why for row in case.diagnosis.coverage for why in row.unchecked.values())
    yield from (fact.measure for fact in case.evidence if fact.curve)  # the titles of charts


class Translator:
    """Translates for one report. If the question is not in Chinese, it does nothing."""

    def __init__(
        self,
        session: Session,
        case: DiagnosedFindings,
        names: ServiceNames,
        new_context: Callable[[], Context],
    ) -> None:
        self._session, self._new_context = session, new_context
        self._is_needed = is_chinese(case.question)
        self._known: dict[str, str] = {}  # by template; "" if its translation failed the check
        self._gaps: tuple[Gap, ...] = ()
        words = {*names.known, *(task.agent for task in case.tasks)}
        words |= {word for f in case.evidence for word in (f.service, *f.labels.values())}
        words |= {placed.alert.name for placed in case.alerts}
        self._names = sorted(filter(None, words), key=len, reverse=True)

    @contextmanager
    def working_on(self, texts: Iterable[str]) -> Iterator[None]:
        """Translate `texts` while the block runs, and wait for that at its end."""
        context = self._new_context()
        future = start_thread(partial(self.learn, texts, context), ROLE)
        try:
            yield
            future.result()
        finally:
            context.deadline.cancel()

    def learn(self, texts: Iterable[str], context: Context | None = None) -> None:
        """Ask for the translations that are missing. Texts that differ only in values share one."""
        if not self._is_needed or self._gaps:
            return
        templates = dict.fromkeys(self._split(text)[0] for text in texts)
        if missing := [template for template in templates if template not in self._known]:
            try:
                self._session.fitting(partial(self._ask, missing, context or self._new_context()))
            except ModelError as error:
                self._gaps = (Gap.of_model(ROLE, error),)

    def say(self, text: str) -> str:
        """Return the translation of a text, with its own values, or else the text."""
        if not self._known:
            return text
        template, values = self._split(text)
        return _PLACEHOLDER.sub(lambda m: values[m[0]], self._known.get(template, "")) or text

    def added_to(self, case: DiagnosedFindings, summary: Summary) -> Summary:
        if not self._is_needed:
            return summary
        said = {text: self.say(text) for text in texts_of(case, summary)}
        translations = (Translation(source=a, text=b) for a, b in said.items() if a != b)
        gaps = (*summary.gaps, *self._gaps)
        return replace(summary, language="zh", translations=tuple(translations), gaps=gaps)

    def _split(self, text: str) -> tuple[str, dict[str, str]]:
        """Return a text with placeholders, and the value of each."""
        values: dict[str, str] = {}

        def hold(match: re.Match[str]) -> str:
            values[placeholder := f"{{{str(match.lastgroup)[0]}{len(values) + 1}}}"] = match[0]
            return placeholder

        named = [rf"{re.escape(name)}(?![\w-]|\.\w)" for name in self._names if name in text]
        pattern = rf"{_LITERALS}|(?P<name>(?<![\w-])(?:{'|'.join([*named, _IDENTIFIER])}))"
        return re.sub(pattern, hold, one_line(text)), values

    def _ask(self, templates: list[str], context: Context) -> None:
        numbered = (f"{number}. {template}" for number, template in enumerate(templates, 1))
        lines = lines_that_fit(numbered, min(_MAX_TOKENS, self._session.max_prompt_tokens // 3))
        prompt = build_prompt(ROLE, load_prompt(ROLE))
        request = ChatRequest(prompt, [user_message("\n".join(lines))])
        answer = self._session.answer(request, _Answer, context)
        by_number = {line.n: one_line(line.text) for line in answer.lines}
        for number, template in enumerate(templates[: len(lines)], 1):
            text = by_number.get(number, "")
            if fault := _fault_in(text, template):
                context.emit(SentenceDropped(ROLE, one_line(text or template, 600), fault))
            self._known[template] = "" if fault else text


def _fault_in(text: str, template: str) -> str:
    """Return why a translation cannot be trusted, or ""."""
    if not text or Counter(_PLACEHOLDER.findall(text)) != Counter(_PLACEHOLDER.findall(template)):
        return "it does not keep the figures and names of its line"
    said, source = (_PLACEHOLDER.sub(" ", line).lower() for line in (text, template))
    if any(word not in source for word in _LATIN.findall(said)):
        return "it adds a name"
    if any(n[0].isdigit() or not _NUMBER_WORD.search(source) for n in _NUMBER.findall(said)):
        return "it adds a figure"
    if _ALL_IS_WELL.search(said) and not _SAYS_WELL.search(source):
        return "it says that all is well, and its line does not"
    return "it is too long" if len(said) > 2 * len(source) + 10 else ""
