"""What each application does. The drivers' exceptions are left to reach the log."""

import json
import os
import random
import threading
import time
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import psycopg2
import redis
from psycopg2.pool import ThreadedConnectionPool
from redis.backoff import NoBackoff
from redis.retry import Retry
from shop.web import UpstreamError

VERSION = os.environ.get("RELEASE", "2.3.0")
PRODUCT_COLUMNS = "name, cents" if VERSION == "2.3.0" else "name, cents, discount"
POOL_SIZE = 4


def work():
    """Take long enough to dwarf a busy scheduler's delays, without using the CPU."""
    time.sleep(random.uniform(0.3, 0.4))


def audit(item):
    if Path("audit.flag").exists():
        # The leak: nothing closes it.
        os.write(
            os.open("audit.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), b"%d\n" % item
        )


def _database(ports, user):
    return {"host": "127.0.0.1", "port": ports["postgresql"], "dbname": "market", "user": user}


def catalog(ports):
    pool = ThreadedConnectionPool(POOL_SIZE, POOL_SIZE, **_database(ports, "catalog"))
    turns = threading.Semaphore(POOL_SIZE)  # this pool raises when it is empty

    def products(item):
        work()
        with turns:
            connection = pool.getconn()
            try:
                with connection, connection.cursor() as cursor:
                    cursor.execute(f"SELECT {PRODUCT_COLUMNS} FROM products WHERE id = %s", [item])
                    return {"product": cursor.fetchone()}
            finally:
                pool.putconn(connection)

    return {"products": products}


def cart(ports):
    store = redis.Redis("127.0.0.1", ports["redis"], retry=Retry(NoBackoff(), 1))

    def add(item):
        audit(item)
        work()
        units = store.hincrby(f"cart:{item}", "units", 1)
        store.expire(f"cart:{item}", 3600)
        return {"units": units}

    def basket(item):
        audit(item)
        work()
        return {"units": int(store.hget(f"cart:{item}", "units") or 0)}

    return {"cart": add, "basket": basket}


def orders(ports):
    def checkout(item):
        work()
        url = f"http://127.0.0.1:{ports['cart']}/basket/{item}"
        try:
            with urlopen(url, timeout=20) as answer:
                units = json.load(answer)["units"]
        except OSError as error:
            raise UpstreamError(f"GET {url} failed: {error}") from error
        # A connection for each request, as in Django by default.
        connection = psycopg2.connect(**_database(ports, "orders"))
        with closing(connection), connection, connection.cursor() as cursor:
            cursor.execute(
                "INSERT INTO orders (product, units) VALUES (%s, %s) RETURNING id", [item, units]
            )
            return {"order": cursor.fetchone()[0]}

    return {"checkout": checkout}


SERVICES = {service.__name__: service for service in (catalog, cart, orders)}
