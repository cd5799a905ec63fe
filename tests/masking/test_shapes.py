"""Each place in which a secret stands, with each kind of secret; and what must stay readable."""

import base64
import json
import random
import string
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.masking import Masker, map_strings
from opsagent.util.text import MASK

mask = Masker()
dice = random.Random(1)


def drawn(alphabet, length):
    return "".join(dice.choices(alphabet, k=length))


LETTERS = drawn(string.ascii_letters, 24)
# Only their position gives these away.
OPAQUE = [
    drawn("0123456789abcdef", 32),
    str(uuid.UUID(int=dice.getrandbits(128))),
    drawn(string.ascii_lowercase, 16),
    drawn(string.ascii_letters, 14),
    base64.b64encode(dice.randbytes(11)).decode(),
    LETTERS,
]
CHOSEN = ["swordfish", "Summer" + "2024!"]

# `§` stands for the secret. These places hold one even if it is an ordinary word.
SURE = r"""
X-Auth-Token: §
Ocp-Apim-Subscription-Key: §
x-functions-key: §
PRIVATE-TOKEN: §
Proxy-Authorization: Negotiate §
Authorization: Splunk §
Set-Cookie: §
curl -H "X-Vault-Token: §" https://vault:8200
GET /v1/now?apikey=§&city=Oslo 500
GET /login?user%5Bpassword%5D=§&next=1
GET /home;jsessionid=§ 302
redirect=%2Fcb%3Faccess_token%3D§
cart lookup failed session_id=§
ASP.NET_SessionId=§; path=/
PHPSESSID=§
login failed user=app pass=§
login failed user=app pw=§ retry=1
NEW_RELIC_LICENSE_KEY=§
RAILS_MASTER_KEY=§
STRIPE_KEY=§ PORT=80
SECRET_KEY_BASE=§
DB_PASSWORD_PROD=§
API_KEY_V2=§
export PGPASSWORD='§'
REDISCLI_AUTH=§
ENV DB_PASSWORD §
//registry.npmjs.org/:_authToken=§
java -Djavax.net.ssl.keyStorePassword=§ -jar app.jar
keytool -list -storepass § -keystore a.jks
openssl rsa -passin pass:§ -in a.pem
helm upgrade --set db.auth.rootPassword=§ shop
kubectl create secret generic db --from-literal=password=§
Command '['pg_tool', '--password', '§']' returned non-zero exit status 1
exec ["vault","--token","§","status"] failed
["tool", "--api-key", "§"]
["redis-cli", "-a", "§", "ping"]
args:\n  - --password\n  - §\n  - --verbose
redis-cli -h cache -a § ping
args=[--password, §, run]
echo § | docker login --password-stdin
declare -x GH_PAT="§"
password: !!str §
Password:(*string)("§")
#{password => <<"§">>}
EXECUTE 'ALTER ROLE app PASSWORD ''§'''
{"name":"Authorization","values":["§"]}
CONFIG SET requirepass §
sshpass -p § ssh db
docker login -u ann -p § registry.test
mongosh --host db -u ann -p § shop
sqlcmd -S db -U sa -P § -Q go
ldapsearch -x -D cn=admin -w § -b dc=shop
smbclient //files/share -U ann%§
CREATE ROLE app WITH LOGIN PASSWORD '§'
ALTER USER app ENCRYPTED PASSWORD E'§';
CREATE USER 'app'@'%' IDENTIFIED BY '§';
alter user app identified with caching_sha2_password by '§'
ALTER USER scott IDENTIFIED BY §;
CHANGE MASTER TO MASTER_PASSWORD='§', MASTER_PORT=3306
SET PASSWORD = PASSWORD('§')
INSERT INTO users (name, password, age) VALUES ('ann', '§', 3)
DETAIL: Key (api_token)=(§) already exists.
apply failed {"env":[{"name":"DB_PASSWORD","value":"§"},{"name":"PORT","value":"80"}]}
{"env":[{"name":"PORT","value":"80"},{"value":"§","name":"DB_PASSWORD"},{"value":"1","name":"N"}]}
{"Name":"/prod/db/password","Type":"SecureString","Value":"§"}
{"key":"db.password","value":{"stringValue":"§"}}
env:\n- name: DB_PASSWORD\n  value: §\n- name: PORT\n  value: "80"
env:\n  - value: "§"\n    name: API_TOKEN\n  - value: "80"\n    name: PORT
[]v1.EnvVar{v1.EnvVar{Name:"DB_PASSWORD", Value:"§", ValueFrom:(*v1.EnvVarSource)(nil)}}
EnvVar{Name:DB_PASSWORD,Value:§,ValueFrom:nil,}
[{'name': 'API_KEY', 'value': '§'}]
ParameterKey=DBPassword,ParameterValue=§
db:\n  password: |\n    §\n  port: 5432
<add key="ApiKey" value="§"/>
<property name="hibernate.connection.password">§</property>
<property><name>fs.s3a.secret.key</name><value>§</value></property>
<key>Password</key><string>§</string>
<wsse:Password Type="PasswordText">§</wsse:Password>
<secret><![CDATA[§]]></secret>
<user name="ann" password="§"/>
Settings(db_password=SecretStr('§'), port=1)
[(b'authorization', b'§'), (b'host', b'api')]
[('password', '§'), ('user', 'ann')]
{:password=>"§", :user=>"ann"}
#<User id: 1, api_key: "§">
main.Config{User:"ann", ClientSecret:"§"}
{User:ann Password:§ Port:5432}
Config { password: Some("§"), port: 1 }
Login[user=ann, password=§]
client.setPassword("§")
["password"]=> string(9) "§"
[password] => §
apiKey := "§"
config rejected {"client_key":"§"}
api_keys=['§', '§']
sent "{\"db\":\"{\\\"password\\\":\\\"§\\\"}\"}"
jdbc:oracle:thin:scott/§@//db:1521/orcl
sqlplus -s scott/§@orcl
jdbc:sqlserver://db;user=sa;password=§;encrypt=true
Endpoint=sb://bus.test/;SharedAccessKeyName=root;SharedAccessKey=§
**Password:** §
- **Admin password**: `§`
*API key*: §
__Token:__ §
<b>Password:</b> §
Password (staging): §
Master key: §
| user | password |\n|---|---|\n| app | § |\n| ann | `§` |
Host | API key (prod) | Owner\n:-- | --- | ---\ndb | § | ann
| Setting | Value |\n|---|---|\n| Host | db |\n| **Password** | § |
| DB_PASSWORD | § | the database's login |
 user | passwd\n------+-------\n app  | §
"""
# These hold ordinary values too, so what stands there must not be plain words.
POSSIBLE = r"""
GET /data/2.5/weather?q=Oslo&appid=§ returned 401
TOTP_SEED=§
ENCRYPTION_IV=§
exchange failed code_verifier=§ client=web
login failed recovery_code=§
snmp timeout community=§ host=sw1
snmpwalk -v2c -c § sw1
openssl enc -aes-256-cbc -k § -in a
vault operator unseal § failed
rabbitmqctl add_user bob § failed
redis refused AUTH default §
db.internal:5432:shop:app:§
SELECT pgp_sym_decrypt(card, '§') FROM cards
The root password on db1 is §
The token you supplied (§) has expired
**Admin login**: admin / §
client secret → §
DB_PASSWORT=§
contraseña=§
GET https://api.weather.test/v1/now?city=Oslo&key=§ returned 500
POST https://fn.example.test/api/run?code=§ returned 500
GET /cas?ticket=§
pull failed {"auths":{"reg.test":{"auth":"§"}}}
{"session":"§","n":1}
sent connect.sid=§; theme=dark
_shop_session=§
X-Hub-Signature-256: §
X-CSRF: §
mapsKey: §
token_for_ci=§
token § has expired
invalid api key '§'
the password is §
Password for admin: §
machine api.test login ann password §
aws configure set aws_secret_access_key §
session § not found
cannot refresh token: §
dial ann:§@db.internal:5432 failed
Authorization: SharedKey §
Incorrect API key provided: §
A temporary password is generated for root@localhost: §
invalid token (§)
SELECT * FROM logins WHERE token IN ('§')
[["password_digest", "§"], ["id", 1]]
auth=('ann', '§')
HTTPBasicAuth('ann', '§')
pg_tool -U app -p § -h db
ERR AUTH § failed
headers.put("X-Api-Key", "§")
## Password\n\n§\n\nUse it once.
Token:\n```\n§\n```
"""
ADDRESSES = """
https://discord.com/api/webhooks/§
https://hooks.zapier.com/hooks/catch/§
https://shop.webhook.office.com/webhookb2/§
https://open.feishu.cn/open-apis/bot/v2/hook/§
GET /reset-password/§ 404
DELETE /api/sessions/§/items 500
"""
ANYWHERE = """
vault denied hvs.§
POST https://api.telegram.org/bot123456789:§/sendMessage failed
GET /api/v1/invite/§/accept 500
rejected '§' from 10.0.0.7
invalid: §
/run/keys/backup_§.json
"""


def lines(text):
    return [line.replace("\\n", "\n") for line in text.strip().split("\n")]


CASES = [
    *((shape, OPAQUE + CHOSEN) for shape in lines(SURE)),
    *((shape, OPAQUE) for shape in lines(POSSIBLE)),
    *((shape, [*OPAQUE[:2], LETTERS]) for shape in lines(ADDRESSES)),
    *((shape, [LETTERS, drawn(string.ascii_letters + "0123", 40)]) for shape in lines(ANYWHERE)),
]


@pytest.mark.parametrize(("shape", "secrets"), CASES, ids=[shape for shape, _ in CASES])
def test_the_secret_is_masked_and_nothing_else(shape, secrets):
    expected = shape.replace("§", MASK)
    for secret in secrets:
        text = shape.replace("§", secret)
        assert mask(text) == expected
        assert json.loads(mask(json.dumps({"msg": text}))) == {"msg": expected}
    assert mask(expected) == expected


@pytest.mark.parametrize(
    ("alphabet", "length"),
    [
        (string.ascii_letters, 24),
        (string.ascii_letters + string.digits, 20),
        (string.ascii_letters + string.digits + "+/", 40),
        (string.ascii_letters + string.digits + "-_", 43),
        (string.ascii_lowercase + string.digits, 32),
        (string.ascii_uppercase + "234567", 32),
    ],
)
def test_nearly_every_long_random_word_is_masked(alphabet, length):
    draw = random.Random(2)
    words = ["".join(draw.choices(alphabet, k=length)) for _ in range(1000)]
    assert sum(MASK in mask(f"saw {word} here") for word in words) >= 990


NEEDED = rf"""
SELECT id FROM users WHERE token = $2 AND session_id = ? AND password = %s
session_id=48213 blocked by session_id=48177
private_key=/etc/Keys/Prod-2026.pem secret: /run/secrets/DB_Password
arn:aws:kms:eu-west-1:123456789012:key/415d1665-fbb2-4ec9-83f5-5ebe51dc1825 is disabled
ssh deploy@db-1.prod.example.com and git@github.com:shop/cart.git
GIT_COMMIT={"9fceb02d" * 5} X-B3-TraceId: {"9fceb02d" * 4} order={"9fceb02d" * 4}
community_id=415d1665-fbb2-4ec9-83f5-5ebe51dc1825 seed=cassandra01.prod seed=42 pin=13
The password is stored in Vault. The password is rotated every month.
release 2.14.0-rc.1+build.20260313 on ip-10-0-3-17.eu-west-1.compute.internal
trace 4bf92f3577b34da6a3ce929d0e0e4736 commit 9fceb02d0ae598e95dc970b74767f19372d61af8
traceparent: 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01
order 415D1665-FBB2-4EC9-83F5-5EBE51DC1825 and 01ARZ3NDEKTSV4RRFFQ69G5FAV
pod kube-prometheus-stack-operator-7d9f8b6c5d-x2k4p and auth-token-5c7f9d8b64-qzx7w
session session-store-7d9f8b6c5d-x2k4p restarted
auth 3f9c2ab1d4 was deployed as shop/auth:3f9c2ab1d4
registry.test/shop/api:1.2@sha256:{"9fceb02d" * 8}
api:v2@sha256:12345678{"9fceb02d" * 7}
at org.springframework.security.UsernamePasswordAuthenticationFilter.doFilter(TokenFilter.java:81)
XMLHttpRequestURLEncoderV2Impl IOThunderboltSwitchType2 PKCS12KeyStoreSSLContextSpi
/var/lib/kubelet/pods/415d1665-fbb2-4ec9-83f5-5ebe51dc1825/volumes/kube-api-access-x2k4p
request_id={LETTERS} x-amz-cf-id: {LETTERS}== req_{LETTERS} (Request ID: {LETTERS})
{{"requestId":"{LETTERS}","trace_ids":["{LETTERS}"]}}
Accepted publickey for ann: RSA SHA256:{LETTERS}
https://k3j4h5g6f7d8s9a0q1w2e3r4z5x6c7v8.lambda-url.eu-west-1.on.aws/
web.1.k3j4h5g6f7d8s9a0q1w2e3r4z
cache miss key=cart:415d1665-fbb2-4ec9-83f5-5ebe51dc1825 key=user_profile
key=orders/2026/a1b2c3d4e5.csv
idempotency_key=415d1665-fbb2-4ec9-83f5-5ebe51dc1825 PARTITION_KEY=eu
Duplicate entry '7' for key 'PRIMARY'; duplicate key value violates unique constraint "users_pkey"
auth=failed session=expired auth: SIMPLE session_timeout=30000ms sessions=12
WARN [LeaseRenewer:hadoop@name-node:9000] slow
"no token=" appeared 60/min, and "bad password:", too
echo "$TOKEN" | docker login --password-stdin; docker run -u 1000 -p 8080:8080 shop
up{{pod=~"cart-[bcdfghjklmnpqrstvwxz2456789]+"}} and xxxxxxxxxxxxxxxxxxxxxxxxxxxxxx
Run `mysql -p` or `redis-cli -a`, and type it.
exit code=137 code=ERR_CONNECTION_REFUSED GET /x?code=404&key=name
secret "db-login" not found; Unexpected token '<'; missing ['user', 'password', 'email']
password authentication failed for user "app"; Failed password for root from 10.0.0.7
first pass: done, bypass=true proxy_pass=backend
secretKeyRef:\n  name: db-secret\n  key: password
- name: PORT\n  value: "80"\n- name: DB_PASSWORD\n  valueFrom: x\n- value: "1"\n  name: N
PWD=/home/ann password_file=/run/secrets/db private_key=/etc/ssl/shop.key
psql password=$DB_PASSWORD token=${{TOKEN}} --api-key <your-key> -H "Authorization: Bearer $TOKEN"
login failed session_id=<*> "password":"<*>" at postgres://<*>@db password=[mask…
{{"password":"<*>"}}
POST https://shop.test/webhooks/stripe/payment-events failed
journalctl -u login -p 3; mysql -h db -P 3306; redis-cli -p 6379 ping
| Key | Meaning |\n|---|---|\n| timeout | seconds to wait |\n| DB_PASSWORD | the database's login |
| user | password |\n|---|---|\n| app | - |\n\n| host | port |\n|---|---|\n| db | 5432 |
INSERT INTO users (name, password) VALUES ($1, $2)
sum by (key) (rate(auth_token_refresh_seconds_count{{key="orders",session!="",auth=~"a|b"}}[5m]))
{{app="auth"}} |~ "(?i)session|token" | json | key="cart"
https://grafana.test/explore?panes=%7B%22expr%22:%22sum+by+%28job%29+%28up%7Btoken%3D~%22a%22%7D%29
https://grafana.test/d/k8s_views_pods/kubernetes-views-pods?orgId=1&var-datasource=P8E80F9AEF21F6940
"""


@pytest.mark.parametrize("text", lines(NEEDED))
def test_what_an_engineer_needs_stays(text):
    assert mask(text) == text


@pytest.mark.parametrize(
    "shape",
    [
        "passphrase: §",
        "login failed password=§ user=bob",
        "Server=db;Password=§;Database=shop",
        "- **Password:** §",
        "The passphrase is §.",
        "seed phrase: §",
        "client_secret: §",
        "| Password | § |",
        "password=§ rejected by db-1",
    ],
)
def test_every_word_of_a_passphrase_is_masked(shape):
    assert mask(shape.replace("§", "purple otter canoe lamp")) == shape.replace("§", MASK)


@pytest.mark.parametrize(
    "shape",
    [
        "password=§ for user bob",
        "password=§ pid 4412 host db1",
        "token=§ cart lookup aborted",
        "PGPASSWORD=§ psql -h db",
        "tool --password § shop orders",
    ],
)
def test_the_words_after_a_password_stay(shape):
    assert mask(shape.replace("§", "swordfish")) == shape.replace("§", MASK)


@pytest.mark.parametrize("name", ["X-Honeycomb-Team", "MAILER_ACCESS", "routing_key"])
def test_long_hexadecimal_in_a_setting_is_masked(name):
    assert mask(f"sent {name}={OPAQUE[0]} twice") == f"sent {name}={MASK} twice"
    assert json.loads(mask(json.dumps({name: OPAQUE[0]}))) == {name: MASK}
    assert map_strings({name: OPAQUE[0]}, mask) == {name: MASK}


def test_the_rest_of_a_half_masked_passphrase_is_masked():
    assert mask(f"passphrase: {MASK} otter canoe") == f"passphrase: {MASK}"


def test_a_pin_is_masked():
    assert mask("login failed pin=4821 user=7") == f"login failed pin={MASK} user=7"


def test_a_field_is_judged_with_its_name():
    fields = {"session": OPAQUE[0], "key": "cart", "request_id": LETTERS, "note": LETTERS}
    assert map_strings(fields, mask) == fields | {"session": MASK, "note": MASK}


shapes = st.sampled_from([shape for shape, _ in CASES] + lines(NEEDED))
cuts = st.builds(lambda text, start, end: text[start:end], shapes, *[st.integers(-60, 60)] * 2)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(shapes | cuts, max_size=4), st.sampled_from(OPAQUE + CHOSEN))
def test_masking_twice_changes_nothing_and_keeps_the_lines(pieces, secret):
    text = "".join(pieces).replace("§", secret)
    masked = mask(text)
    assert mask(masked) == masked
    assert masked.count("\n") == text.count("\n")
