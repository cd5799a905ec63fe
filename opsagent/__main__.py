from opsagent.cli.main import run

run()
