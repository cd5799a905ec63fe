"""The stack's applications: catalog and orders use Postgres, cart uses Redis, orders calls cart.

They measure only the requests that they serve, so no metric says who calls whom.
"""
