"""Real nginx, Postgres and Redis under their real exporters, with faults to inject."""
