import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app

SECRET = "hunter" + "2x"
URL = f"http://me:{SECRET}@127.0.0.1:9"


@pytest.mark.parametrize(
    ("words", "variables", "said"),
    [
        (["doctor", URL], {}, "needs --prometheus or --loki"),
        (["investigate", "why", "is", SECRET], {}, "in quotes"),
        (["investigate", "why?", "--from", URL], {}, "takes files"),
        (["services", "--from", URL], {}, "takes files"),
        (["doctor", "--loki", f"http://127.0.0.1:9/{SECRET}@127.0.0.1:9"], {}, "%2F"),
        (["doctor", "--loki", URL], {"OPSAGENT_LOKI_TOKEN_FILE": SECRET}, "loki.token_file"),
    ],
)
def test_a_secret_in_the_wrong_place_is_not_repeated(words, variables, said):
    result = CliRunner().invoke(app, words, env=variables)

    assert result.exit_code == 2
    assert said in result.output
    assert SECRET not in result.output
