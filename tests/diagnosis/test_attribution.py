"""Faults whose origin must be inferred, from files through the whole command."""

import pytest

SLOW = {"latency_p99_seconds": 1.5}
FAILING = {"error_ratio": 0.2}


def logging(telemetry, service, line, per_minute=60):
    telemetry.log(service, "INFO ok {n}", 5).log(service, f"ERROR {line}", per_minute, since=0)


def first(run):
    return run.report["suspects"][0]


def names(run):
    return [suspect["service"] for suspect in run.report["suspects"]]


def inference(run, words):
    """Return the services whose evidence the inference with these words cites."""
    owners = {fact["id"]: fact["service"] for fact in run.report["evidence"]}
    steps = [step for step in run.report["inferences"] if words in step["text"]]
    return {owners[id_] for step in steps for id_ in step["evidence"]}


def advice(run):
    return " ".join(action["text"] for action in run.report["actions"])


class TestPath:
    @pytest.fixture(autouse=True)
    def scene(self, telemetry):
        for name in ("gateway", "order", "stock", "db"):
            telemetry.service(name, **SLOW)
        telemetry.call("gateway", "order", "stock", "db")
        telemetry.service("search").call("gateway", "search", "db")

    def test_runs_from_the_front_end_through_those_who_suffered(self, ask):
        assert first(ask())["path"] == ["gateway", "order", "stock", "db"]

    def test_starts_at_the_service_asked_about(self, ask):
        assert first(ask("--service", "order"))["path"] == ["order", "stock", "db"]

    @pytest.mark.parametrize("view", ["terminal", "markdown"])
    def test_is_shown(self, ask, view):
        assert "gateway → order → stock → db" in ask("--format", view).out


class TestNoCallGraph:
    def test_error_lines_lead_to_the_origin(self, ask, telemetry):
        telemetry.service("gateway", error_ratio=0.3, latency_p99_seconds=4)
        telemetry.service("order", **FAILING, latency_p99_seconds=3).service("stock", **SLOW)
        logging(telemetry, "gateway", "503 from order", 200)
        logging(telemetry, "order", "timeout calling http://stock:8080/items/{n}")

        run = ask("--service", "gateway")

        assert run.cause == ("stock", "latency")
        assert first(run)["path"] == ["gateway", "order", "stock"]
        assert inference(run, "name stock") == {"order", "stock"}
        assert "No call graph" in run.gaps

    @pytest.mark.parametrize(
        ("origin", "words"),
        [
            ({"cpu_usage_cores": 0.9, "latency_p99_seconds": 0.5}, "alone shows a cause"),
            ({"since": -180, **SLOW}, "began first"),
        ],
    )
    def test_the_noisy_front_end_is_passed_over(self, ask, telemetry, origin, words):
        telemetry.service("web", latency_p99_seconds=3, **FAILING).service("stock", **origin)

        run = ask()

        assert (names(run), first(run)["confidence"]) == (["stock", "web"], "medium")
        assert inference(run, words) == {"stock", "web"}
        assert first(run)["path"] == []

    def test_with_nothing_to_go_by_the_worst_comes_first(self, ask, telemetry):
        telemetry.metric("web", "latency_p99_seconds", 1, 9)
        telemetry.metric("cache", "latency_p99_seconds", 0.002, 0.03)

        assert ask().cause[0] == "web"


class TestNoTelemetry:
    @pytest.mark.parametrize(
        ("line", "kind"),
        [
            ("connection refused to ledger:5432", "crash"),
            ("timeout calling ledger", "latency"),
            ("503 from ledger", "errors"),
        ],
    )
    def test_one_callers_word(self, ask, telemetry, line, kind):
        telemetry.service("web", **FAILING).service("api", **FAILING).call("web", "api")
        logging(telemetry, "api", line)

        run = ask("--service", "web")

        assert (run.report["verdict"], run.cause) == ("incident", ("ledger", kind))
        assert (first(run)["confidence"], first(run)["measured"]) == ("medium", False)
        assert first(run)["path"] == ["web", "api", "ledger"]
        assert inference(run, "Nothing of ledger itself was measured") == {"api"}
        assert "nothing of it was measured" in run.report["summary"]
        assert "Check that ledger is up" in advice(run)

    def test_several_callers_make_it_sure(self, ask, telemetry):
        for name in ("api", "mail"):
            logging(telemetry.service(name, **FAILING), name, "redis://sessions:6379 refused")

        run = ask()

        assert (run.cause, first(run)["confidence"]) == (("sessions", "crash"), "high")

    def test_a_rare_complaint_does_not_explain_a_flood(self, ask, telemetry):
        logging(telemetry.service("api", **FAILING), "api", "null price in cart {n}", 200)
        telemetry.log("api", "ERROR timeout calling collector:4317", 6, since=0)

        assert names(ask()) == ["api"]

    def test_a_starved_caller_keeps_the_blame(self, ask, telemetry):
        logging(
            telemetry.service("api", cpu_usage_cores=3, **SLOW), "api", "timeout calling ledger"
        )

        assert ask().cause == ("api", "cpu")

    def test_a_callee_that_is_seen_to_be_well_is_not_blamed(self, ask, telemetry):
        logging(telemetry.service("api", **FAILING).service("ledger"), "api", "503 from ledger")

        assert names(ask()) == ["api"]

    def test_one_that_is_well_but_out_of_reach_of_several_leads_narrowly(self, ask, telemetry):
        telemetry.service("ledger")
        for name in ("api", "mail"):
            logging(telemetry.service(name, **FAILING), name, "connection refused to ledger")

        run = ask()

        assert (run.cause, first(run)["confidence"]) == (("ledger", "network"), "medium")

    @pytest.mark.parametrize(
        ("line", "callers", "blamed", "kind"),
        [
            ("lookup vault: no such host", ["api"], "api", "dns"),
            ("lookup vault: no such host", ["api", "mail"], "api", "dns"),
            ("https://vault/a: x509: certificate has expired", ["api"], "api", "certificate"),
            (
                "https://vault/a: x509: certificate has expired",
                ["api", "b"],
                "vault",
                "certificate",
            ),
        ],
    )
    def test_dns_and_certificates(self, ask, telemetry, line, callers, blamed, kind):
        for name, rate in zip(callers, (0.4, 0.1), strict=False):
            logging(telemetry.service(name, error_ratio=rate), name, line)

        assert ask().cause == (blamed, kind)

    def test_the_only_callee_that_cannot_be_seen_is_a_guess(self, ask, telemetry):
        telemetry.service("api", **FAILING).service("mail").call("api", "mail").call("api", "db")

        run = ask()

        assert names(run) == ["api", "db"]
        assert run.report["suspects"][1]["confidence"] == "low"
        assert inference(run, "db is a guess") == {"api"}


class TestCommonCause:
    @pytest.fixture(autouse=True)
    def scene(self, telemetry):
        for name in ("cart", "mail", "search"):
            telemetry.service(name, **SLOW)

    def share(self, telemetry, *callers):
        for name in ("cart", "mail", "search", *callers):
            telemetry.call(name, "db")

    def test_a_shared_callee_with_no_telemetry(self, ask, telemetry):
        self.share(telemetry)

        run = ask()

        assert (run.cause, first(run)["confidence"]) == (("db", "latency"), "medium")
        assert inference(run, "common cause") == {"cart", "mail", "search"}
        assert "Or else" not in ask("--format", "terminal").out

    def test_a_shared_callee_with_only_its_resources_measured(self, ask, telemetry):
        self.share(telemetry)
        telemetry.metric("db", "cpu_usage_cores", 1, 2.2)

        assert ask().cause == ("db", "cpu")

    def test_not_one_whose_other_callers_are_fine(self, ask, telemetry):
        self.share(telemetry.service("a").service("b").service("c"), "a", "b", "c")

        assert ask().cause[0] != "db"

    def test_pools_that_fill_with_that_of_the_one_caller_that_names_it(self, ask, telemetry):
        for name in ("cart", "mail", "search"):
            telemetry.metric(name, "pool_usage_ratio", 0.3, 1.0)
        logging(telemetry, "mail", "query timed out on jdbc:postgresql://db:5432/shop")

        run = ask()

        assert (run.cause[0], first(run)["affects"]) == ("db", ["cart", "mail", "search"])
        assert inference(run, "likely use it too") == {"cart", "mail", "search"}

    def test_a_node(self, ask, telemetry):
        telemetry.metric("worker-3", "cpu_usage_ratio", 0.4, 0.97)

        run = ask("--service", "mail")

        assert (run.cause, first(run)["confidence"]) == (("worker-3", "cpu"), "medium")
        assert first(run)["affects"] == ["cart", "mail", "search"]
        assert inference(run, "likely a node") == {"worker-3", "cart", "mail", "search"}
        assert "cordon" in advice(run)

    def test_not_a_node_that_filled_up_later(self, ask, telemetry):
        telemetry.metric("worker-3", "cpu_usage_ratio", 0.4, 0.97, since=600)

        assert not inference(ask(), "likely a node")

    def test_nothing_names_it(self, ask):
        run = ask()

        assert first(run)["confidence"] == "low"
        assert set(names(run)) == {"cart", "mail", "search"}


class TestLoad:
    def test_a_surge_comes_from_the_entry_point(self, ask, telemetry):
        telemetry.service("web", requests_per_second=200, **SLOW).call("web", "api")
        telemetry.service("api", requests_per_second=200, cpu_usage_cores=1.2, **SLOW)

        run = ask()

        assert run.cause == ("api", "traffic")
        assert inference(run, "a surge, not retries") == {"web", "api"}
        assert "retry storm" not in run.out
        assert "extra requests to web" in advice(run)
        assert "retries" not in advice(run)

    @pytest.mark.parametrize(
        ("metric", "usual", "now", "verdict"),
        [
            ("cpu_usage_cores", 0.3, 1.2, "healthy"),
            ("pool_usage_ratio", 0.2, 0.8, "healthy"),
            ("cpu_usage_cores", 0.3, 9, "incident"),
            ("pool_usage_ratio", 0.25, 1, "incident"),
            ("cpu_throttled_ratio", 0.15, 0.6, "inconclusive"),
        ],
    )
    def test_load_that_is_served_well_is_no_incident(
        self, ask, telemetry, metric, usual, now, verdict
    ):
        telemetry.metric("api", "requests_per_second", 50, 200).metric("api", metric, usual, now)
        telemetry.metric("api", "latency_p99_seconds", 0.1)

        assert ask().report["verdict"] == verdict

    def test_a_pool_that_stays_half_empty_is_no_incident(self, ask, telemetry):
        telemetry.service("api").metric("api", "pool_usage_ratio", 0.05, 0.35)

        assert ask().report["verdict"] == "healthy"

    @pytest.mark.parametrize(("latency", "kind"), [(0.1, "errors"), (0.2, "traffic")])
    def test_a_mild_rise_explains_errors_only_with_strain(self, ask, telemetry, latency, kind):
        telemetry.service("api", requests_per_second=85, latency_p99_seconds=latency, **FAILING)

        assert ask().cause == ("api", kind)

    def test_a_storm_multiplies_only_the_callees_traffic(self, ask, telemetry):
        telemetry.service("web", error_ratio=0.1).call("web", "api")
        telemetry.service("api", requests_per_second=200, cpu_usage_cores=1.2, error_ratio=0.5)

        run = ask()

        assert run.cause == ("api", "errors")
        assert "retry storm from web" in run.report["summary"]
        assert inference(run, "retry storm") == {"web", "api"}
        assert "retries from web to api: use exponential back-off" in advice(run)

    def test_the_failure_that_set_it_off_is_the_suspect(self, ask, telemetry):
        telemetry.service("web", **FAILING).service("db", **FAILING).call("web", "api", "db")
        telemetry.metric("api", "error_ratio", 0.001, 0.2)
        telemetry.metric("api", "requests_per_second", 50, 250, since=120)
        telemetry.metric("api", "cpu_usage_cores", 0.3, 9, since=120)

        run = ask()

        assert run.cause == ("db", "errors")
        assert "retry storm from web" in run.report["summary"]

    @pytest.mark.parametrize(("lag", "kind"), [(180, "errors"), (-180, "traffic")])
    def test_with_no_graph_the_order_tells(self, ask, telemetry, lag, kind):
        telemetry.metric("api", "error_ratio", 0.001, 0.3)
        telemetry.metric("api", "requests_per_second", 50, 200, since=lag)

        run = ask()

        assert (run.cause, "retry storm" in run.out) == (("api", kind), kind == "errors")


def test_quiet_lines_that_name_a_database_outlast_louder_ones(ask, telemetry):
    for name in ("cart", "mail", "search", "ads"):
        logging(telemetry.service(name, **FAILING), name, "dial tcp maindb:5432: refused")
        for line in ("ERROR request {n} failed", "ERROR no page to render", "WARN giving up"):
            telemetry.log(name, line, 110, since=0)

    assert ask().cause == ("maindb", "crash")
