"""What each service does. Their files are in the working directory."""

import json
import random
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from .pool import Pool

ITEMS = range(1, 21)


def setting(name, default):
    """Read a setting from its file each time, so that it can change while the shop runs."""
    return json.loads(Path("settings.json").read_text()).get(name, default)


def work(seconds):
    """Simulate network or disk time, long enough to dwarf a busy scheduler's delays."""
    time.sleep(seconds * random.uniform(0.9, 1.1))


def storefront(client):
    def checkout(item):
        work(0.1)
        return client.get("orders", f"/quote/{item}")

    return {"checkout": checkout}


def orders(client):
    with closing(sqlite3.connect("orders.db")) as database, database:
        database.execute("create table if not exists prices (item integer primary key, cents)")
        database.executemany("replace into prices values (?, ?)", [(n, 250 * n) for n in ITEMS])
    pool = Pool("orders-db", "orders.db", size=10, timeout=2)

    def price_of(item):
        connection = pool.acquire()
        work(0.1)
        row = connection.execute("select cents from prices where item = ?", [item]).fetchone()
        cents = row[0] if row else 0
        if item % 2 and setting("sale", False):
            return cents // 2  # the leak: this path never releases the connection
        pool.release(connection)
        return cents

    def quote(item):
        return {"cents": price_of(item), **client.get("inventory", f"/stock/{item}")}

    return {"quote": quote}


def inventory(_client):
    def stock(item):
        work(setting("warehouse_seconds", 1.2))
        units = 12 * item
        return {"boxes": units // setting("box_size", 6) if item % 2 else units}

    return {"stock": stock}


SERVICES = {service.__name__: service for service in (storefront, orders, inventory)}
