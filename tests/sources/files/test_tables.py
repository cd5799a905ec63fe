"""Tables in the shapes that people export, each with the values that it must give."""

# ruff: noqa: E501 - one table on each line

from unittest.mock import MagicMock
from zoneinfo import ZoneInfo

import pytest

from opsagent.domain.signals import Signal
from opsagent.util.units import Span, Unit

NOON = 1770724800
MINUTES, ONSET = 40, 30


def table(header, calm, bad=None):
    """Repeat the rows `calm` each minute, and `bad` from the onset. A space separates rows."""
    mark = next(mark for mark in ";\t," if mark in header)
    rows = [
        f"{NOON + 60 * minute}{mark}{row.replace('~', ' ')}"
        for minute in range(MINUTES)
        for row in (bad if bad and minute >= ONSET else calm).split(" ")
    ]
    return "\n".join([header, *rows]) + "\n"


def ends(result, service, signal):
    """Return the first and last value of the service's only series of this signal."""
    [series] = [s for s in result.series.values() if (s.service, s.signal) == (service, signal)]
    return pytest.approx((series.values[0], series.values[-1]))


def outliers(result):
    span = Span(NOON, NOON + 60 * MINUTES)
    window = Span(NOON + 60 * 20, span.end)
    return result.sources.metrics.outliers(span, window, [], MagicMock())


# fmt: off
LATENCIES = [
    ("m", "time;service;metric;value", "cart;latency_seconds;0,120", "cart;latency_seconds;1,850"),
    ("m", "time\tservice\tmetric\tvalue", "cart\tlatency_seconds\t0,120", "cart\tlatency_seconds\t1,850"),
    ("m", "time,service,metric,value", 'cart,latency_seconds,"0,120"', 'cart,latency_seconds,"1,850"'),
    ("m", "time,service,metric,value", "cart,latency_ms,120", 'cart,latency_ms,"1,850"'),
    ("m", "time,service,metric,value", "cart,latency_seconds,0.120", "cart,latency_seconds,1.850"),
    ("m", "time;service;metric;value", "cart;latency_ms;120", "cart;latency_ms;1.850"),
    ("m", "time,service,metric,value", 'cart,latency_ms,"120,0"', "cart,latency_ms,1.850"),
    ("m", "time,service,metric,value", "cart,latency_ms,120", "cart,latency_ms,1.85~s"),
    ("m", "time,service,metric,value,unit", "cart,latency,120,ms", "cart,latency,1.85,s"),
    ("m", "Timestamp,ServiceName,MetricName,Value,Unit", "cart,Latency,120,Milliseconds", "cart,Latency,1850,Milliseconds"),
    ("m", "ts,app,name,val,units", "cart,latency_ms,0.12,seconds", "cart,latency_ms,1.85,seconds"),
    ("m", "_time,job,_field,_value", "cart,latency_s,0.12", "cart,latency_s,1.85"),
    ("m", "time,service,metric,value (ms)", "cart,latency,120", "cart,latency,1850"),
    ("m", "time,host,metric,value", "cart,latency~[ms],120", "cart,latency~[ms],1850"),
    ("m", "time,metric,labels,value", "latency_ms,app=cart;env=prod,120", "latency_ms,app=cart;env=prod,1850"),
    ("m", "time,pod,latency_ms", "cart-7d9f8b6c4-x2x9q,120", "cart-7d9f8b6c4-x2x9q,1850"),
    ("m", "time,service,rps,Latency (ms)", "cart,9,120 web,9,5", "cart,9,1850 web,9,5"),
    ("m", "time,name,p99 (ms)", "cart,120 web,5", "cart,1850 web,5"),
    ("m", "time,cart_latency_ms,web_latency_ms", "120,5", "1850,5"),
    ("m", "time,cart latency (ms),cart rps,web rps", "120,1,1", "1850,1,1"),
    ("m", "time,cart p99 (ms),web p99 (ms)", "120,5", "1850,5"),
    ("cart", "time,metric,value", "latency_ms,120", "latency_ms,1850"),
    ("cart", "time,team,latency_ms", "shop,120", "shop,1850"),
    ("m", "time,system,kpi,amount", "cart,latency_ms,120 web,rps,1", "cart,latency_ms,1850 web,rps,1"),
    ("cart", "time,endpoint,latency_ms", "/a,120 /b,5", "/a,1850 /b,5"),
    ("cart", "time,DB pool active,Request latency (ms)", "3,120", "3,1850"),
    ("latency_ms", "time,service,value", "cart,120 web,5", "cart,1850 web,5"),
    ("Latency", "Time,Metric,Value", "cart,120~ms web,5~ms", "cart,1.85~s web,5~ms"),
    ("Latency", "Time,cart,cart", "5~ms,120~ms", "5~ms,1.85~s"),
    ("Latency", "Time,app,cart (ms),server", "1,120,2", "1,1850,2"),
    ("Latency", "Time,cart GET /a,cart POST /b", "5~ms,120~ms", "5~ms,1.85~s"),
    ("Latency", "Time,web,Time,cart", f"5~ms,{NOON},120~ms", f"5~ms,{NOON + 60},1.85~s"),
]
ERROR_RATES = [
    ("m", "time,service,metric,status,value", "cart,rps,200,10 cart,rps,500,0", "cart,rps,200,6 cart,rps,500,4"),
    ("m", "time,service,metric,Status Code,value", "cart,rps,200.0,10", "cart,rps,200.0,6 cart,rps,503.0,4"),
    ("m", "time,service,metric,value,status_class", "cart,rps,10,2xx", "cart,rps,6,2XX cart,rps,4,5XX"),
    ("m", "time,service,metric,result,value", "cart,rps,success,10", "cart,rps,success,6 cart,rps,timeout,4"),
    ("m", "time,service,metric,success,value", "cart,rps,true,10", "cart,rps,true,6 cart,rps,false,4"),
    ("m", "time,service,metric,error,value", "cart,rps,0,10 cart,rps,1,0", "cart,rps,0,6 cart,rps,1,4"),
    ("m", "time,service,metric,grpc_code,value", "cart,rps,OK,10", "cart,rps,OK,6 cart,rps,Unavailable,4"),
    ("m", "time,service,metric,value", "cart,http_2xx,600 cart,http_5xx,0", "cart,http_2xx,360 cart,http_5xx,240"),
    ("m", "time,service,status,count", "cart,200,600", "cart,200,360 cart,502,240"),
    ("m", "time,service,outcome,n", "cart,ok,600", "cart,ok,360 cart,failed,240"),
    ("m", "time,service,code,requests", "cart,200,600 cart,total,600", "cart,200,360 cart,502,240 cart,total,600"),
    ("m", "time,service,2xx,4xx,5xx", "cart,590,10,0", "cart,350,10,240"),
    ("m", "time,service,200,500", "cart,600,0", "cart,360,240"),
    ("m", "time,service,succeeded,failed", "cart,600,0", "cart,360,240"),
    ("m", "time,service,requests,successful_requests", "cart,600,600", "cart,600,360"),
    ("cart", "time,2xx,5xx", "600,0", "360,240"),
    ("Requests", "Time,cart 200,cart 503,web 200", "10~req/s,,1~req/s", "6~req/s,4~req/s,1~req/s"),
    ("Responses", "Time,200 - cart,503 - cart", "10~req/s,0", "6~req/s,4~req/s"),
    ("Status codes", "Time,cart (2xx),cart (5xx)", "600,0", "360,240"),
    ("export", "Time,cart:200,cart:503", "600,0", "360,240"),
    ("Requests", "Time,cart_2xx,cart_5xx", "600,0", "360,240"),
    ("Requests", "Time,cart HTTP 200 OK,cart HTTP 503 Service Unavailable", "600,0", "360,240"),
    ("Requests", "Time,cart OK,cart Unavailable,cart Internal", "600,0,0", "360,200,40"),
    ("Requests", "Time,cart total,cart 5xx", "600,0", "600,240"),
    ("Requests", "Time,cart success,cart error", "600,0", "360,240"),
    ("Requests", "Time,app=cart code=200,app=cart code=500", "600,0", "360,240"),
    ("Requests", "Time,Metric,Value", "cart~200,600", "cart~200,360 cart~500,240"),
]
SHARES = [
    *((title, "Time,cart", "100%", "60%") for title in (
        "Success Rate (non-5xx responses)", "Non-5xx responses", "Availability (1 - error rate)",
        "1 - error rate", "Error-free requests", "Requests without errors", "Successful requests",
        "Uptime", "2xx rate", "SLA",
    )),
    *((title, "Time,cart", "0%", "40%") for title in (
        "Error rate (1 - success)", "Non-2xx responses", "Unsuccessful requests", "Unavailability",
        "Failure rate (excluding 4xx)", "5XX",
    )),
    ("Success rate", "Time,cart", "100", "60"),
    ("Error rate", "Time,cart success rate", "100%", "60%"),
    ("Share by status", "Time,cart 200,cart 500,cart 503", "100%,0%,0%", "60%,30%,10%"),
    ("Requests", "Time,cart 2xx", "100%", "60%"),
    ("m", "time,service,metric,value,unit", "cart,availability,100,%", "cart,availability,60,%"),
    ("m", "time,service,Uptime %", "cart,100", "cart,60"),
    ("m", "time,service,pod,success_rate", "cart,a,1 cart,b,1", "cart,a,1 cart,b,0.6"),
    ("m", "time,service,requests,success", "cart,900,100", "cart,900,60"),
]
# fmt: on


@pytest.mark.parametrize(("title", "header", "calm", "bad"), LATENCIES)
def test_a_latency_reads_the_same_in_any_shape(opened, title, header, calm, bad):
    result = opened({f"{title}.csv": table(header, calm, bad)})

    assert ends(result, "cart", Signal.LATENCY) == (0.12, 1.85)
    assert not result.notes


@pytest.mark.parametrize(("title", "header", "calm", "bad"), ERROR_RATES)
def test_counts_by_status_give_an_error_rate_with_its_requests(opened, title, header, calm, bad):
    result = opened({f"{title}.csv": table(header, calm, bad)})

    assert ends(result, "cart", Signal.ERRORS) == (0, 0.4)
    assert result.series["cart", "error rate"].requests == pytest.approx([10] * MINUTES)


@pytest.mark.parametrize(("title", "header", "calm", "bad"), SHARES)
def test_a_share_is_never_read_upside_down(opened, title, header, calm, bad):
    result = opened({f"{title}.csv": table(header, calm, bad)})

    assert ends(result, "cart", Signal.ERRORS) == (0, 0.4)


@pytest.mark.parametrize(
    ("title", "header", "calm", "bad"),
    [
        ("m", "time,service,metric,value", "cart,up,1", "cart,up,0"),
        ("m", "time,service,healthy", "cart,true", "cart,false"),
        ("Service up", "Time,cart", "1", "0"),
    ],
)
def test_up_is_downtime(opened, title, header, calm, bad):
    assert ends(opened({f"{title}.csv": table(header, calm, bad)}), "cart", Signal.CRASH) == (0, 1)


@pytest.mark.parametrize("cells", ["cart,success,900", "cart,success,40", "cart,success,99~req/s"])
def test_a_count_of_successes_is_no_error_rate(opened, cells):
    assert not opened({"m.csv": table("time,service,metric,value", cells)}).series


def test_failures_without_the_successes_give_no_share(opened):
    result = opened({"Requests.csv": table("Time,cart 404,cart 503", "1~req/s,3~req/s")})

    assert [(s.measure, s.unit) for s in result.series.values()] == [
        ("failed requests", Unit.PER_SECOND)
    ]


def test_a_counter_in_a_table_becomes_a_rate(opened):
    rows = (f"{NOON + 60 * n},cart,requests_total,{120 * n}\n" for n in range(9))

    result = opened({"m.csv": "time,service,metric,value\n" + "".join(rows)})

    assert ends(result, "cart", Signal.TRAFFIC) == (2, 2)


@pytest.mark.parametrize(
    ("column", "name", "labels"),
    [
        ("Pod", "p", {"pod": "p7"}),
        ("host", "h", {"instance": "h7"}),
        ("route", "/", {"endpoint": "/7"}),
        ("rack", "", {"rack": "7"}),
    ],
)
def test_one_slow_part_shows_beside_one_that_is_always_slower(opened, column, name, labels):
    def rows(slow):
        levels = {0: 2000, 7: slow}
        return " ".join(f"cart,{name}{n},latency_ms,{levels.get(n, 100)}" for n in range(20))

    text = table(f"time,service,{column},metric,value", rows(100), rows(900))

    [part] = outliers(opened({"m.csv": text}))
    assert (part.labels, part.values[-1]) == (labels, 0.9)


@pytest.mark.parametrize("is_new", [False, True])
def test_one_failing_pod_shows_among_many(opened, is_new):
    fleet = " ".join(f"cart,p{n},200,600" for n in range(100))
    calm = fleet if is_new else f"{fleet} cart,x,200,600"
    text = table("time,service,pod,status,count", calm, f"{fleet} cart,x,200,540 cart,x,500,60")

    [part] = outliers(opened({"m.csv": text}))

    assert (part.measure, part.values[-1], part.requests[-1]) == ("error rate of x", 0.1, 10)


def test_no_pod_is_named_when_all_are_slow(opened):
    calm, bad = (" ".join(f"cart,p{n},{ms}" for n in range(6)) for ms in (100, 900))

    assert not outliers(opened({"m.csv": table("time,service,pod,latency_ms", calm, bad)}))


def test_a_replaced_pod_is_not_counted_twice(opened):
    result = opened({"m.csv": table("time,service,pod,rps", "cart,old,10", "cart,new,10")})

    assert set(result.series["cart", "traffic"].values) == {10}


def test_each_quantile_is_a_measure(opened):
    rows = "cart,latency_ms,0.5,10 cart,latency_ms,0.99,90"

    result = opened({"m.csv": table("time,service,metric,quantile,value", rows)})

    assert {s.quantile: s.values[0] for s in result.series.values()} == {0.5: 0.01, 0.99: 0.09}


@pytest.mark.parametrize(
    ("header", "cells"),
    [("Date,Time", "2026-02-10,13:00:00"), ("Time (UTC)", "2026-02-10 12:00:00")],
)
def test_the_header_says_how_to_read_the_time(opened, header, cells):
    result = opened({"cart.csv": f"{header},rps\n{cells},1\n"}, zone=ZoneInfo("Europe/Berlin"))

    assert list(result.series["cart", "traffic"].times) == [NOON]


@pytest.mark.parametrize(
    ("header", "rows", "text", "blind"),
    [
        ("time,service,metric,value,weight", "cart,rps,1,0.5", "columns of m.csv: weight.", False),
        ("time,service,metric,value,errors", "cart,rps,1,3", "columns of m.csv: errors.", True),
        ("time,service,rps,latency", "cart,1,12~ticks", "columns of m.csv: latency.", True),
        ("time,service,metric,value,unit", "cart,latency,1,ticks", "units in m.csv: ticks.", False),
        ("time,service,metric,value", "cart,latency,1 cart,latency,9", "values of latency", True),
    ],
)
def test_what_is_not_read_is_named(opened, header, rows, text, blind):
    [note] = opened({"m.csv": table(header, rows)}).sources.notes

    assert (text in note.text, note.blind) == (True, blind)


def test_remarks_and_row_numbers_do_not_split_a_series(opened):
    rows = (f"{n},{NOON + 60 * n},cart,rps,1,check {n}\n" for n in range(9))

    result = opened({"m.csv": "no,time,service,metric,value,remark\n" + "".join(rows)})

    assert result.notes == "Did not read these columns of m.csv: no and remark."
    assert list(result.series["cart", "traffic"].values) == [1] * 9


def test_a_row_of_units_applies_to_its_columns(opened):
    result = opened({"cart.csv": f"time,latency,errors\n,[ms],%\n{NOON},120,2\n"})

    assert ([s.values[0] for s in result.series.values()], result.notes) == ([0.02, 0.12], "")


def test_the_error_rates_of_pods_are_weighed_by_their_traffic(opened):
    text = table(
        "time,service,pod,rps,error_percent", "cart,a,90,0 cart,b,10,0", "cart,a,90,0 cart,b,10,50"
    )

    result = opened({"m.csv": text})

    assert ends(result, "cart", Signal.ERRORS) == (0, 0.05)
    assert [(part.values[-1], part.requests[-1]) for part in outliers(result)] == [(0.5, 10)]


@pytest.mark.parametrize(("cells", "rate"), [(",1", 0.01), (",100", 1)])
def test_missing_successes_are_an_outage_only_if_failures_rise(opened, cells, rate):
    result = opened({"Requests.csv": table("Time,cart 200,cart 500", "99,1", cells)})

    assert ends(result, "cart", Signal.ERRORS) == (0.01, rate)


@pytest.mark.parametrize(
    ("title", "legends", "services"),
    [
        ("CPU", "node 101,node 102", {"node 101", "node 102"}),
        (
            "Latency",
            "Order Service,error-service,queue",
            {"Order Service", "error-service", "queue"},
        ),
        ("Requests", "api internal,web-1", {"api internal", "web-1"}),
        ("cart", "DB latency,error rate,widgets", {"cart"}),
    ],
)
def test_a_name_is_not_mistaken_for_a_status_or_a_metric(opened, title, legends, services):
    result = opened({f"{title}.csv": table(f"Time,{legends}", "1" + ",1" * legends.count(","))})

    assert result.sources.metrics.services(Span(0, 1e10), MagicMock()) == services


@pytest.mark.parametrize(("good", "bad"), [("200", "503"), ("healthy", "down"), ("OK", "CRITICAL")])
def test_a_status_beside_a_measurement_gives_an_error_rate(opened, good, bad):
    text = table("time,service,latency_ms,status", f"cart,100,{good}", f"cart,100,{bad}")
    assert ends(opened({"m.csv": text}), "cart", Signal.ERRORS) == (0, 1)


def test_a_latency_for_each_status_gives_no_error_rate(opened):
    text = table("time,service,status,latency_ms", "cart,200,100 cart,500,5")
    assert {series.signal for series in opened({"m.csv": text}).series.values()} == {Signal.LATENCY}


def test_an_error_rate_with_no_unit_is_weighted_by_traffic(opened):
    text = table(
        "time,service,pod,rps,error_rate", "cart,a,9,0 cart,b,1,0", "cart,a,9,0 cart,b,1,0.5"
    )
    assert ends(opened({"m.csv": text}), "cart", Signal.ERRORS) == (0, 0.05)


@pytest.mark.parametrize("bad", ["+Inf,ms", "∞,ms", "2,jiffies"])
def test_values_that_cannot_be_compared_are_left_out_and_rule_out_health(opened, bad):
    text = table("time,service,metric,value,unit", "cart,latency,120,ms", f"cart,latency,{bad}")
    result = opened({"m.csv": text})
    assert ends(result, "cart", Signal.LATENCY) == (0.12, 0.12)
    assert any(note.blind for note in result.sources.notes)


def test_minutes_and_seconds_are_one_duration(opened):
    text = table("time,service,latency", "cart,120ms", "cart,1m30.5s")
    assert ends(opened({"m.csv": text}), "cart", Signal.LATENCY) == (0.12, 90.5)
