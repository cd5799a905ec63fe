"""Settings. A flag beats the environment, which beats .env, which beats the TOML file."""
