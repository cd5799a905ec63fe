import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.errors import UsageError
from opsagent.masking import Masker
from opsagent.util.text import MASK

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
mask = Masker()

# Built from pieces, so that secret scanners do not flag this file.
VALUE = "hunter" + "2x9"
RANDOM = "a1B2c3D4e5" * 4
LOGIN = base64.b64encode(b"ann:" + VALUE.encode()).decode()
JWT = "ey" + "JhbGciOiJIUzI1NiJ9." + "ey" + "JzdWIiOiIxIn0." + RANDOM
PEM = "-----BEGIN RSA " + "PRIVATE KEY-----\n" + RANDOM + "\n-----END RSA " + "PRIVATE KEY-----"
CARD = ["4111", "1111", "1111", "1111"]

# `§` stands for the secret.
SECRETS = [
    ("Authorization: Bearer §", RANDOM),
    ("authorization=Basic § sent", LOGIN),
    ("sent bearer § to api", RANDOM),
    ("sent Basic § to api", LOGIN),
    ("Authorization: §", 'Digest username="ann", response="ab12"'),
    ("Cookie: § sent", "sid=ab12; theme=dark"),
    ("saw §.", JWT),
    ("curl -u bob:§ https://api/x", VALUE),
    ("curl -sSu bob:§", VALUE),
    ("curl -H 'A: b; c' \\\n  --user bob:§ -v", VALUE),
    ("curl --user 'bob:§' -v", "two words"),
    ('cmd="curl --user=bob:§" next="x"', VALUE),
    ("mysql -h db -P3306 -p§ shop", VALUE),
    ("/usr/bin/mysqldump -uroot -p§", "'two words'"),
    ("mariadb -p§", VALUE),
    ("GET /blob?sv=2024&sig=§&sp=r", "ab%2Bcd%3D"),
    ("GET /x?signature=§ 403", RANDOM),
    ("GET /x?X-Amz-Expires=60&X-Amz-Signature=§", RANDOM),
    ("password=§ user=ann", VALUE),
    ("password: § user: ann", "swordfish"),
    ("DB_PASSWORD=§", "p@ss,w0rd!)x"),
    ("Server=db;Pwd=§;Database=shop", VALUE),
    ("User(password=§, name=ann)", VALUE),
    ("[accessToken: §][next]", VALUE),
    ("accessToken: §", "abcdef"),
    ("X-Api-Key: §", VALUE),
    ("api key = §", VALUE),
    ("aws_secret_access_key=§", "ab/cd+" + RANDOM),
    ("run --password § --verbose", VALUE),
    ("run --client-secret=§", VALUE),
    ("GET /x?access_token=§&page=2", VALUE),
    ("{'passwd': '§', 'user': 'ann'}", "two words"),
    ('body {"password":"§","user":"ann"}', 'a\\"b'),
    ('body "{\\"password\\":\\"§\\",\\"user\\":\\"ann\\"}"', VALUE),
    ('cut {"credential":"§', VALUE),
    ("map[Authorization:[§] Accept:[json]]", VALUE),
    ("<password>§</password>", VALUE),
    ("用户密码：§，登录失败", VALUE),
    ("İİ password=§", VALUE),
    ("key § used", "AK" + "IA" + "ABCDEFGH12345678"),
    ("key § used", "gh" + "p_" + RANDOM),
    ("key § used", "github" + "_pat_" + RANDOM),
    ("key § used", "xo" + "xb-1234-" + RANDOM),
    ("key § used", "s" + "k-proj-" + RANDOM),
    ("key § used", "s" + "k_live_" + RANDOM),
    ("key § used", "AI" + "za" + RANDOM[:35]),
    ("https://hooks." + "slack.com/services/§", "T01/B02/" + RANDOM),
    ("read § from disk", PEM),
    ("read §", PEM[:50]),
    ("postgres://§@db.example.com:5432/shop", "ann:" + VALUE),
    ("redis://§@cache:6379", ":" + VALUE),
    ("amqp://§@mq.example.com/", "ann:p@ss@" + VALUE),
    ("mysql://§@db/shop", "ann:a/b#" + VALUE),
    ("https://§@git.example.com/x", RANDOM),
    ("ann:§@tcp(db:3306)/shop", VALUE),
    ("mail to <§>.", "ann.lee+x@mail.example.com"),
    ("mail to §.", "ann@example.com"),
    ("发给§失败", "ann@example.com"),
    ("GET /x?to=§&a=1", "ann%40example.com"),
    ("card § declined", "".join(CARD)),
    ("card §.", " ".join(CARD)),
    ("card=§", "-".join(CARD)),
    ("card §", "3782 " + "822463 " + "10005"),
]


@pytest.mark.parametrize(("text", "secret"), SECRETS, ids=[text for text, _ in SECRETS])
class TestSecrets:
    def test_is_masked(self, text, secret):
        expected = text.replace("§", MASK)
        assert mask(text.replace("§", secret)) == expected
        assert mask(expected) == expected

    def test_is_masked_inside_json(self, text, secret):
        line = json.dumps({"msg": text.replace("§", secret), "n": 1})
        assert json.loads(mask(line)) == {"msg": text.replace("§", MASK), "n": 1}


@pytest.mark.parametrize(
    "text",
    [
        "token expired",
        "invalid password for user ann",
        "Access denied for user 'ann'@'10.0.0.7' (using password: NO)",
        "prompt_tokens=120 token_type=bearer secret_name=db",
        "invalid token: signature does not verify",
        "cannot refresh token: upstream is down",
        "password: must not be empty",
        "密码：错误",
        "POST /oauth/token: 503",
        "dial auth-token:8080 failed",
        "Bearer token missing; Basic authentication is off",
        "token= user=ann",
        "run --password --verbose",
        'sum by (job) (rate(token_requests_total{job="token-service",token=~".+"}[5m]))',
        "job:token:rate5m > 0",
        '{app="auth"} |= "invalid token=" |= "password: " [1m]',
        'count_over_time({app="auth"} |= `token=` [60s])',
        "app-80@kubernetes",
        "orders@db.eu-west-1.example.com_Database::SQL",
        "sk-payments-gateway-europe-1",
        "lib@1.2.3 Order@6d06d69c getty@tty1.service",
        "http://registry:8080/@scope/name",
        "at 1740823200006 and 1740823200000000007",
        "card 4111 1111 1111 1112",
        "id ab" + "".join(CARD),
        "id req-" + "".join(CARD),
        "ratio 0." + "".join(CARD),
        '{"prompt_tokens": 120, "token": null, "password": "", "msg": "caf\\u00e9"}',
    ],
)
def test_leaves_alone(text):
    assert mask(text) == text


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"password": 1234, "n": 1}, {"password": MASK, "n": 1}),
        ({"card": int("".join(CARD))}, {"card": MASK}),
        ({"Cookie": ["a=b", "c=d"], "n": [1]}, {"Cookie": [MASK, MASK], "n": [1]}),
        ({"credentials": {"id": "x"}, "id": "x"}, {"credentials": {"id": MASK}, "id": "x"}),
        ({"body": json.dumps({"token": 'a"b'})}, {"body": json.dumps({"token": MASK})}),
        ({"msg": f"pass\x1b[0mword={VALUE}"}, {"msg": f"password={MASK}"}),
        ({"msg": "a\u2028b"}, {"msg": "a\nb"}),
    ],
)
def test_json(value, expected):
    assert json.loads(mask(json.dumps(value, ensure_ascii=False))) == expected


def test_an_escape_sequence_hides_nothing():
    assert mask(f"pass\x1b[0mword=\x1b[1m{VALUE}") == f"password={MASK}"


@pytest.mark.parametrize(
    ("patterns", "secrets", "text", "expected"),
    [
        ([r"CUST-\d+"], [], "for CUST-17 only", "for [masked] only"),
        (["x*"], [], "axxb", "a[masked]b"),
        (["[a-z]+"], [], "abc 12", "[masked] 12"),
        ([r'"ssn":"\d+"'], [], '{"ssn":"123","n":1}', '{"ssn":"[masked]","n":1}'),
        ([], ["a.b+c", "abc", ""], "a.b+c abc", "[masked] abc"),
        ([], ["abcd", "abcdef"], "abcdef", "[masked]"),
        ([], ["mask"], "mask [masked]", "[masked] [masked]"),
        ([], ['a"bcd'], '{"m":"x a\\"bcd"}', '{"m":"x [masked]"}'),
    ],
)
def test_own_patterns_and_secrets(patterns, secrets, text, expected):
    assert Masker(patterns, secrets)(text) == expected


def test_a_bad_pattern_is_named():
    with pytest.raises(UsageError, match=r"'CUST-\('"):
        Masker(["fine", "CUST-("])


PIECES = [
    *("password", "token", "Cookie", "Bearer ", "=", ":", " ", '"', "'", "\\", ",", "[", "]", "{"),
    *(
        "}",
        "@",
        "://",
        "a.io",
        "\n",
        "\x1b[0m",
        "\u2028",
        MASK,
        VALUE,
        JWT,
        "".join(CARD),
        "CUST-1",
    ),
]
texts = st.lists(st.sampled_from(PIECES), max_size=10).map("".join) | st.text()
documents = st.recursive(
    texts | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
maskers = st.sampled_from([mask, Masker([r"CUST-\S+", r'":.'], ["mask", VALUE])])


@quick
@given(maskers, texts)
def test_masking_is_idempotent(masker, text):
    assert masker(masker(text)) == masker(text)


@quick
@given(maskers, documents, st.booleans())
def test_json_stays_valid(masker, document, ensure_ascii):
    masked = masker(json.dumps({"data": document}, ensure_ascii=ensure_ascii))
    assert isinstance(json.loads(masked), dict)
    assert masker(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "docker run -u 1000:1000 -p8080:80 shop",
        "curl -u bob https://api:8443/x",
        "mysql -p shop --port=3306",
        "mysqldump shop | ssh -p2222 backup",
        "killed with sig=SIGTERM signature=invalid",
    ],
)
def test_options_and_parameters_that_hold_no_secret_stay(text):
    assert mask(text) == text
