"""The settings of the stack's servers. Metric names and log formats are Debian's defaults."""

# The path that nginx sends to each application.
ROUTES = {"products": "catalog", "cart": "cart", "checkout": "orders"}
EXPORTERS = {
    "postgres": "prometheus-postgres-exporter",
    "redis_exporter": "prometheus-redis-exporter",
    "nginx": "prometheus-nginx-exporter",
    "node": "prometheus-node-exporter",
    "blackbox": "prometheus-blackbox-exporter",
}
# The others cost CPU, or ask the machine's own services.
NODE_COLLECTORS = (
    *("cpu", "diskstats", "filefd", "filesystem", "loadavg", "meminfo", "netdev", "netstat"),
    *("pressure", "sockstat", "stat", "time", "uname", "vmstat"),
)
BLACKBOX = {"modules": {"http_2xx": {"prober": "http", "http": {"preferred_ip_protocol": "ip4"}}}}

ROLES = (
    "CREATE DATABASE market",
    *(f"CREATE ROLE {name} LOGIN" for name in ("catalog", "orders", "reporting", "migrations")),
    "CREATE ROLE prometheus LOGIN IN ROLE pg_monitor",
    # Without it, the requests that wait for a lock would use up the connections too.
    "ALTER ROLE orders SET statement_timeout = '5s'",
)
TABLES = """
CREATE TABLE products (id integer PRIMARY KEY, name text, cents integer);
INSERT INTO products SELECT n, 'Product ' || n, 250 * n FROM generate_series(1, 20) n;
CREATE TABLE orders (id serial PRIMARY KEY, product integer, units integer);
ALTER TABLE orders OWNER TO migrations;
GRANT SELECT ON products TO catalog;
GRANT ALL ON orders, orders_id_seq TO orders;
"""


def postgres(port):
    return f"""
listen_addresses = '127.0.0.1'
port = {port}
unix_socket_directories = ''
max_connections = 60
shared_buffers = 16MB
log_line_prefix = '%m [%p] %q%u@%d '
log_lock_waits = on
# A disk that other tests keep busy must not slow the commits.
fsync = off
"""


def redis(port, folder):
    return f"""
bind 127.0.0.1
port {port}
dir "{folder}"
maxmemory 16mb
"""


def nginx(ports, logs, rate_limit=None):
    zone, limit = "", ""
    if rate_limit:
        zone = f"    limit_req_zone $binary_remote_addr zone=per_client:1m rate={rate_limit};\n"
        limit = "limit_req zone=per_client; "
    upstreams = "".join(
        f"    upstream {name} {{ server 127.0.0.1:{ports[name]}; }}\n" for name in ROUTES.values()
    )
    locations = "".join(
        f"        location /{route}/ {{ {limit}proxy_pass http://{name}; }}\n"
        for route, name in ROUTES.items()
    )
    # Debian's defaults for these are folders that only root may write.
    temporary = "".join(
        f"    {kind}_temp_path nginx-temporary;\n"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return f"""
daemon off;
pid nginx.pid;
error_log "{logs}/nginx.log";
events {{ worker_connections 768; }}
http {{
    access_log "{logs}/access/nginx.log";
{temporary}{zone}{upstreams}
    server {{
        listen 127.0.0.1:{ports["nginx"]};
        location = /stub_status {{ stub_status; access_log off; }}
{locations}    }}
}}
"""


def exporter_flags(ports):
    return {
        "postgres": [],
        "redis_exporter": [f"--redis.addr=redis://127.0.0.1:{ports['redis']}"],
        "nginx": [f"--nginx.scrape-uri=http://127.0.0.1:{ports['nginx']}/stub_status"],
        "node": ["--collector.disable-defaults", *(f"--collector.{c}" for c in NODE_COLLECTORS)],
        "blackbox": ["--config.file=blackbox.yml"],
    }


def prometheus(ports, exporter_ports, scrape_seconds):
    targets = {name: ports[name] for name in ROUTES.values()} | exporter_ports
    prober = f"127.0.0.1:{targets.pop('blackbox')}"
    jobs = [
        {"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        for job, port in targets.items()
    ]
    urls = [f"http://127.0.0.1:{ports['nginx']}/{route}/1" for route in ROUTES]
    probes = {
        "job_name": "blackbox",
        "metrics_path": "/probe",
        "params": {"module": ["http_2xx"]},
        "static_configs": [{"targets": urls}],
        "relabel_configs": [
            {"source_labels": ["__address__"], "target_label": "__param_target"},
            {"source_labels": ["__param_target"], "target_label": "instance"},
            {"target_label": "__address__", "replacement": prober},
        ],
    }
    return {"global": {"scrape_interval": f"{scrape_seconds}s"}, "scrape_configs": [*jobs, probes]}
