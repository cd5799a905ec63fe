"""In real Chromium. The `opened` fixture checks that no page asks for anything."""

import re
from zoneinfo import ZoneInfo

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.domain.report import DryRun
from opsagent.render.html import CONTENT_SECURITY_POLICY, as_html, index_html
from opsagent.store.incidents import HistoryEntry
from tests.render.html import reports
from tests.render.html.reports import OUTCOME, fact, report_of, reworded, with_everything
from tests.support.stand_ins import serving
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, ONSET

pytestmark = pytest.mark.slow


ZONE = ZoneInfo("Europe/Berlin")
HOSTILE = "\"'></title></style></svg><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"
CONTROL_CHARACTERS = "\x1b[2J\u202e\x00\ud800"
_SHAPE = "[...document.querySelectorAll('*')].map(e => e.tagName + ' ' + e.getAttributeNames())"
# Each label of a chart that leaves its frame, or lies on another.
_STRAY_LABELS = """[...document.querySelectorAll('figure')].flatMap(figure => {
    const frame = figure.getBoundingClientRect();
    const all = [...figure.querySelectorAll('text')].map(t => [t, t.getBoundingClientRect()]);
    const touch = (a, b) => a != b && a.left < b.right && b.left < a.right
        && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    return all.filter(([, a]) => a.left < frame.left || a.right > frame.right
        || all.some(([, b]) => touch(a, b))).map(([t]) => figure.id + ' ' + t.textContent);
})"""
# For each element with text of its own: its colour, and the colour behind it.
_COLOURS = """[...new Set([...document.querySelectorAll('body *')]
    .filter(e => [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim())).map(e => {
        let under = e;
        while (getComputedStyle(under).backgroundColor.startsWith('rgba')) {
            under = under.parentElement;
        }
        const ink = getComputedStyle(e)[e.tagName == 'text' ? 'fill' : 'color'];
        return ink + ';' + getComputedStyle(under).backgroundColor;
    }))].map(pair => pair.split(';'))"""


def pages_of(report, change=str):
    """The report, its plan and an index of it."""
    entry = HistoryEntry.of(report, "production", ONSET)._replace(resolved=ONSET)
    shared = DryRun.model_fields.keys() & type(report).model_fields.keys()
    plan = DryRun(**{name: getattr(report, name) for name in shared})
    return [
        as_html(reworded(report, change), reworded(OUTCOME, change)),
        as_html(reworded(plan, change)),
        index_html(
            [reworded(entry, change)._replace(id=report.id)] * 2, ZONE, 2, change("?before=1")
        ),
    ]


def assert_fits(page):
    for width in (320, 760, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(_STRAY_LABELS) == []


def test_the_command_writes_a_page_with_the_answer_on_a_phones_first_screen(investigate, opened):
    run = investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, "--format", "html")

    page = opened(run.out, viewport={"width": 390, "height": 844})

    assert page.title() == "Incident · order-service: connection pool"
    assert "ran out of connections at 22:03" in page.inner_text(".lead")
    assert "Roll back order-service to 2.13.4" in page.inner_text("#first")
    box = page.locator("#first").bounding_box()
    assert box["y"] + box["height"] < 844
    assert page.locator(".path h3").all_inner_texts() == ["gateway", "order-service suspect"]
    assert page.locator("script, iframe, img, form").count() == 0
    assert page.get_attribute("meta[http-equiv$=Policy]", "content") == CONTENT_SECURITY_POLICY


def test_every_part_of_a_report_is_on_its_page(demo, opened):
    report = with_everything(demo())

    page = opened(as_html(report, OUTCOME))

    statements = (*report.impact, *report.timeline, *report.inferences, *report.ruled_out)
    statements += (*report.actions, *report.notes, *report.gaps, *report.runbooks)
    texts = [statement.text for statement in (*statements, report.model.conclusion)]
    texts += [text for f in report.evidence for text in (f.statement, f.query, *f.trace_ids)]
    texts += [f.pattern.example for f in report.evidence if f.pattern]
    texts += [text for past in (*report.similar, OUTCOME) for text in (past.cause, past.fix)]
    texts += [text for alert in report.alerts for text in (alert.name, alert.summary, alert.query)]
    texts += [f"{task.seconds:.2f} s" for task in report.tasks]
    texts += [report.id, report.question, report.trace_id, report.tasks[0].error, *report.repairs]
    shown = page.text_content("body")
    assert [text for text in [*texts, "Simulated data", "degraded"] if text not in shown] == []
    for part in (".lead", "#second-opinion", "#findings", "#E4", "#chart-E4"):
        assert "model-written" in page.inner_text(part)
    abnormal = {f"chart-{f.id}" for f in report.evidence if f.abnormal and f.curve}
    assert set(page.locator("figure:has(svg)").evaluate_all("a => a.map(e => e.id)")) == abnormal


def test_a_citation_leads_to_its_evidence_and_no_link_leads_nowhere(demo, opened):
    page = opened(as_html(with_everything(demo())))

    page.click("#first .cite a")

    assert "release 2.14.0" in page.inner_text(":target")
    cited = page.inner_text("#first .cite a")
    assert page.get_attribute(":target .out", "href") == f"https://g.test/explore?x={cited}"
    ids = page.locator("[id]").evaluate_all("all => all.map(e => '#' + e.id)")
    assert len(ids) == len(set(ids))
    assert set(page.locator("a[href^='#']").evaluate_all("a => a.map(e => e.hash)")) <= set(ids)


def test_a_chart_puts_each_thing_where_its_axes_say(opened):
    page = opened(
        as_html(report_of(fact((1, 1, 1, 4, 4, 4, 1, 1), onset=ONSET - 1800, ended=ONSET)))
    )

    def box(selector):
        return page.locator(f"figure {selector}").evaluate(
            "e => e.getBoundingClientRect().toJSON()"
        )

    def middle(label):
        found = box(f"text:text-is('{label}')")
        return found["x"] + found["width"] / 2, found["y"] + found["height"] / 2

    assert page.locator(".mark").all_text_contents() == ["onset 17:00", "recovered 17:30"]
    assert box(".onset line")["x"] == pytest.approx(middle("17:00")[0], abs=1.5)
    assert box(".recovery line")["x"] == pytest.approx(middle("17:30")[0], abs=1.5)
    assert box("path")["top"] == pytest.approx(middle("4 s")[1], abs=2)
    assert box("line.level")["y"] == pytest.approx(middle("1 s")[1], abs=2)
    assert box("rect.baseline")["right"] == pytest.approx(box("rect.trouble")["left"], abs=1)
    assert "IST" in page.text_content("figure svg")


def test_a_line_leaves_its_level_at_the_onset_and_not_before(opened):
    # Of eight stretches of 500 s, the fourth has the onset late in it, and the seventh the end.
    rise = fact((1, 1, 1, 1.6, 4, 4, 3.4, 1), onset=ONSET - 1100, ended=ONSET + 400)

    page = opened(as_html(report_of(rise)))

    drawn = page.get_attribute("figure .line", "d").removeprefix("M").split()
    points = [tuple(map(float, point.split(","))) for point in drawn]
    onset, end = (
        float(page.get_attribute(f"figure .{kind} line", "x1").rstrip("%"))
        for kind in ("onset", "recovery")
    )
    assert {y for x, y in points if x <= onset} == {75}
    assert {(onset, 75), (end, 0)} <= set(points)
    assert points == sorted(points, key=lambda point: point[0])


def test_no_chart_says_recovered_while_the_suspect_has_not(demo, opened):
    report = demo()
    calm = tuple(f.model_copy(update={"ended": report.scope.end - 60}) for f in report.evidence)

    page = opened(as_html(report.model_copy(update={"evidence": calm})))

    assert "None seen" in page.inner_text("header")
    assert "until 22:29" in page.text_content("figure svg")
    assert "recovered" not in page.text_content("#signals")


def test_alerts_are_told_apart_in_the_timeline_and_whole_on_a_phone(demo, opened):
    report = demo()
    # As for one that fired before the window, whose moment is not its start.
    early = tuple(a.model_copy(update={"started": a.started - 9000}) for a in report.alerts)

    page = opened(
        as_html(report.model_copy(update={"alerts": early})), viewport={"width": 390, "height": 844}
    )

    fired = sum(bool(moment.alert) for moment in report.timeline)
    assert page.locator(".timeline .alert a[href='#alerts']").count() == fired > 0
    assert "alertname" not in page.inner_text("#alerts")
    heights = page.locator("#alerts tbody th").evaluate_all("a => a.map(e => e.offsetHeight)")
    assert max(heights) < 30


def test_each_tasks_bar_begins_when_it_did(demo, opened):
    report = demo()
    times = [(1, 2), (0, 4), (4, 1), (None, 0)]
    tasks = tuple(
        report.tasks[0].model_copy(update={"offset_seconds": start, "seconds": seconds})
        for start, seconds in times
    )

    page = opened(as_html(report.model_copy(update={"tasks": tasks})))

    bars = page.locator(".timing rect:not(.run)").evaluate_all(
        "a => a.map(e => [e.x, e.width].map(one => one.baseVal.valueInSpecifiedUnits))"
    )
    assert bars == [[20, 40], [0, 80], [80, 20], [0, 0]]


def test_hostile_text_stays_text_in_every_field(demo, opened):
    report = with_everything(demo())
    unlinked = tuple(f.model_copy(update={"link": None}) for f in report.evidence)
    report = report.model_copy(update={"evidence": unlinked})

    tame = pages_of(report, lambda text: f"x{text}")
    hostile = pages_of(report, lambda text: f"{HOSTILE}{CONTROL_CHARACTERS}{text}")

    for expected, html in zip(tame, hostile, strict=True):
        page = opened(html, bypass_csp=True)
        assert page.evaluate(_SHAPE) == opened(expected).evaluate(_SHAPE)
        assert HOSTILE in page.inner_text("main")
        assert not re.search("[\x1b\u202e\x00\ufffd]", page.content())


def test_the_policy_stops_what_escaping_might_miss(browser):
    paths = []

    def respond(request):
        paths.append(request.path)
        slipped = "<img src=/seen><script>document.title = 'ran'</script></main>"
        html = as_html(report_of()).replace("</main>", slipped)
        request.answer(200, html, **{"Content-Type": "text/html"})

    with serving(respond) as url, browser.new_page() as page:
        page.goto(url)
        assert (page.locator("img").count(), page.title()[:12], paths) == (1, "Inconclusive", ["/"])


@pytest.mark.parametrize(
    ("question", "scenario", "title", "shown"),
    [
        ("why was gateway slow last night at 22:00?", "slow-dependency", "fraud-service", "onset"),
        ("what broke last night at 22:10?", "recovered", "cart-service", "recovered 22:1"),
        ("what broke last night at 22:10?", "memory-leak", "cart-service", "← onset 11:05"),
        ("what broke last night at 22:10?", "unmonitored-dependency", "fraud", "not measured"),
        ("was anything wrong yesterday at 18:00?", "pool", "No incident found", "baseline level"),
        ("what broke on 2026-01-05 at 10:00?", "pool", "No data to judge from", "no data"),
        ("write a poem about the sea", "pool", "Not investigated", "out of scope"),
    ],
)
def test_each_kind_of_report_fits(demo, opened, question, scenario, title, shown):
    page = opened(as_html(demo(question, scenario)))

    assert page.inner_text("h1").startswith(title)
    assert shown in page.text_content("main")
    assert_fits(page)


@pytest.mark.parametrize("more", ["", "W" * 300, "订单服务的连接池已耗尽，" * 8], ids=len)
def test_long_and_chinese_text_fits(demo, opened, more):
    for html in pages_of(with_everything(demo()), lambda text: text + more):
        page = opened(html)

        assert more in page.inner_text("main")
        assert_fits(page)


def test_odd_curves_are_drawn_as_they_are(opened):
    page = opened(as_html(reports.odd_curves()))

    def strokes(id_, selector):
        return page.get_attribute(f"#chart-{id_} {selector}", "d").count("M")

    assert (strokes("E1", ".line"), strokes("E1", ".dots")) == (2, 1)
    assert (strokes("E2", ".line"), strokes("E2", ".dots")) == (0, 1)
    assert page.get_by_text("No samples to draw").count() == 2
    assert page.text_content("#chart-E9 .onset").startswith("← onset")
    assert_fits(page)


def test_hundreds_of_facts_are_all_there_and_the_first_charts_lead(opened):
    page = opened(as_html(reports.hundreds()))

    counts = [page.locator(css).count() for css in ("#signals figure", "figure", "tr[id]")]
    assert counts == [12, 149, 400]


def luminance(colour):
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    linear = [p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts]
    return sum(w * p for w, p in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(
    ("scheme", "media", "dark"),
    [("light", "screen", False), ("dark", "screen", True), ("dark", "print", False)],
)
def test_all_text_has_the_contrast_that_wcag_asks_for(demo, opened, scheme, media, dark):
    page = opened(as_html(with_everything(demo()), OUTCOME), color_scheme=scheme)
    page.emulate_media(media=media)

    paper = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")

    assert (luminance(paper) < 0.1) is dark
    pairs = [sorted(map(luminance, pair)) for pair in page.evaluate(_COLOURS)]
    assert len(pairs) > 6
    assert min((light + 0.05) / (deep + 0.05) for deep, light in pairs) >= 4.5


def test_it_prints_on_a_few_pages_with_nothing_cut_off(demo, opened):
    report = with_everything(demo())
    long = report.evidence[0].model_copy(update={"query": "rate(x[5m]) + " * 200})
    page = opened(as_html(report.model_copy(update={"evidence": (long, *report.evidence[1:])})))

    pdf = page.pdf(format="A4")

    assert 4 <= len(re.findall(rb"/Type /Page\b", pdf)) <= 9
    assert b"https://g.test/explore?x=E1" in pdf
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})
    assert page.evaluate("document.documentElement.scrollWidth") == 688
    assert page.locator("#query-E1 code").evaluate("e => e.scrollHeight == e.clientHeight")


def test_a_plan_and_a_stored_report(investigate, failing_api, opened):
    plan = investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, "--dry-run", "--format", "html")
    id_ = failing_api().report["id"]
    CliRunner().invoke(app, ["history", "resolve", id_, "--fix", "Dropped the lock."])

    stored = CliRunner().invoke(app, ["history", "show", id_, "--format", "html"]).stdout

    assert "metric-agent" in opened(plan.out).inner_text("#tasks")
    assert "Dropped the lock." in opened(stored).inner_text("#resolution")


def test_the_index_links_to_each_report_and_says_when_it_has_none(demo, opened):
    entry = HistoryEntry.of(demo(), "", ONSET)._replace(id="INC-20260311-01")

    page = opened(index_html([entry], ZONE, 1, "?before=7&n=2"))
    empty = opened(index_html([], ZONE, 0, None))

    assert page.locator("a").evaluate_all("all => all.map(a => a.getAttribute('href'))") == [
        "reports/INC-20260311-01.html",
        "reports/INC-20260311-01.json",
        "?before=7&n=2",
    ]
    assert "2026-03-10 22:03" in page.inner_text("tbody")
    assert "1 alert has no report yet" in page.inner_text("header")
    assert "No reports yet" in empty.inner_text("main")
    assert empty.locator("a, .notice").count() == 0
