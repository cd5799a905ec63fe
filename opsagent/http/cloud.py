"""Signs in to Amazon's, Google's and Azure's managed Prometheus, with their makers' libraries.

Each library is imported, and looks for credentials, only when the first request needs it.
"""

import logging
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import requests

from opsagent.errors import SourceError, UsageError, install_command, is_installed
from opsagent.http.errors import ErrorMessages
from opsagent.settings.connections import PrometheusSettings
from opsagent.util.concurrency import Deadline, start_thread, wait_until_done
from opsagent.util.text import MASK

# A search for credentials can take seconds, so the queries of one run share a failure.
_FAILURE_KEPT_SECONDS = 10
_RENEW_BEFORE_SECONDS = 120
_MIN_SECRET_LENGTH = 8
_AWS_HOST = re.compile(r"(?:^|\.)aps-workspaces(?:-fips)?\.([a-z0-9-]+)\.")
_AZURE_HOST = re.compile(r"\.(prometheus\.monitor\.azure\.(?:com|cn|us))$")


class CloudAuth(ABC):
    """One server's credentials from a cloud, renewed as they expire. All threads share it."""

    cloud: ClassVar[str]
    logger: ClassVar[str]  # the library's
    sign_in_fix: ClassVar[str]
    access_fix: ClassVar[str]

    def __init__(self, settings: PrometheusSettings, errors: ErrorMessages) -> None:
        self._settings, self._errors = settings, errors
        self._host = urlsplit(settings.address).hostname or ""
        self._lock = threading.Lock()
        self._secrets: frozenset[bytes] = frozenset()
        self._failure: tuple[float, str, str] | None = None
        # Without a handler, Python would print the library's warnings, unmasked.
        if not (logger := logging.getLogger(self.logger)).handlers:
            logger.addHandler(logging.NullHandler())

    def authorize(self, request: requests.PreparedRequest, deadline: Deadline) -> None:
        """Add the credentials. The libraries know no deadline, so they run on another thread."""
        future = start_thread(lambda: self._authorize(request), "credentials")
        if not wait_until_done(future, deadline):
            deadline.check()
        future.result()

    def masked(self, answer: bytes) -> bytes:
        """Mask the credentials in an answer. Amazon repeats them when it rejects a signature."""
        for secret in self._secrets:
            answer = answer.replace(secret, MASK.encode())
        return answer

    def _authorize(self, request: requests.PreparedRequest) -> None:
        with self._lock:
            if not self._failure or time.monotonic() > self._failure[0]:
                try:
                    return self._add_credentials(request)
                except Exception as error:  # noqa: BLE001 - a library's plugins raise anything
                    until = time.monotonic() + _FAILURE_KEPT_SECONDS
                    self._failure = (until, *self._problem_and_fix(error))
            # Raised without its cause, whose text is not masked.
            raise SourceError(*self._failure[1:])

    def _problem_and_fix(self, error: Exception) -> tuple[str, str]:
        if isinstance(error, SourceError):
            return error.problem, error.fix
        text = self.masked(str(error).encode(errors="replace")).decode()
        reason = self._errors.quote(text or type(error).__name__, 400).rstrip(".")
        problem = f"Cannot get {self.cloud} credentials for {self._errors.name}: {reason}."
        return problem, self.sign_in_fix

    def _note_secrets(self, *secrets: str | None) -> None:
        """Remember secrets, also as a URL or JSON would spell them."""
        self._secrets |= {
            spelling.encode()
            for secret in secrets
            if secret and len(secret) >= _MIN_SECRET_LENGTH
            for spelling in (secret, quote(secret, safe=""), secret.replace("/", "\\/"))
        }

    @abstractmethod
    def _add_credentials(self, request: requests.PreparedRequest) -> None: ...


class _Aws(CloudAuth):
    cloud, logger = "AWS", "botocore"
    sign_in_fix = "Run `aws sso login`, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret."
    access_fix = (
        "Check the region and the clock, and that the AWS identity has the policy "
        "AmazonPrometheusQueryAccess."
    )
    _credentials: Any = None
    _region: str | None = None

    def _add_credentials(self, request: requests.PreparedRequest) -> None:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        self._credentials = self._credentials or self._find_credentials()
        frozen = self._credentials.get_frozen_credentials()  # renews those that expire
        self._note_secrets(frozen.access_key, frozen.secret_key, frozen.token)
        # botocore signs the query as it is written, and SigV4 spells a space %20 and never +.
        url = urlsplit(request.url or "")
        query = urlencode(parse_qsl(url.query, keep_blank_values=True), quote_via=quote)
        request.url = url._replace(query=query).geturl()
        # A proxy may change the other headers.
        headers = {
            name: value
            for name, value in request.headers.items()
            if name.lower().startswith(("host", "content-type", "x-amz-"))
        }
        signed = AWSRequest(request.method, request.url, headers, request.body)
        SigV4Auth(frozen, "aps", self._region).add_auth(signed)
        request.headers.update(signed.headers.items())

    def _find_credentials(self) -> Any:
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        session, in_host = Session(profile=self._settings.aws_profile), _AWS_HOST.search(self._host)
        self._region = (
            self._settings.aws_region
            or (in_host[1] if in_host else os.environ.get("AWS_REGION"))
            or session.get_config_variable("region")
        )
        if not self._region:
            problem = f"The AWS region of {self._errors.name} is not known."
            raise SourceError(problem, f"Set {self._errors.setting('aws_region')}.")
        if not (credentials := session.get_credentials()):
            raise NoCredentialsError
        return credentials


class _Google(CloudAuth):
    cloud, logger = "Google", "google"
    sign_in_fix = (
        "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
    )
    access_fix = "Check the project in the address, and that the account is a Monitoring Viewer."
    _credentials: Any = None

    def _add_credentials(self, request: requests.PreparedRequest) -> None:
        import google.auth
        from google.auth.transport.requests import Request

        if not self._credentials:
            scopes = ["https://www.googleapis.com/auth/monitoring.read"]
            self._credentials, _ = google.auth.default(scopes)
        if not self._credentials.valid:  # false from some minutes before it expires
            self._credentials.refresh(Request())
        self._note_secrets(self._credentials.token)
        self._credentials.apply(request.headers)


class _Azure(CloudAuth):
    cloud, logger = "Azure", "azure"
    sign_in_fix = "Run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
    access_fix = "Check that the identity is a Monitoring Data Reader of the workspace."
    _credential: Any = None
    _token: Any = None

    def _add_credentials(self, request: requests.PreparedRequest) -> None:
        from azure.identity import DefaultAzureCredential

        # The library keeps no token that it got from `az`, and would start that for each query.
        if not self._token or self._token.expires_on < time.time() + _RENEW_BEFORE_SECONDS:
            self._credential = self._credential or DefaultAzureCredential()
            in_host = _AZURE_HOST.search(self._host)
            audience = in_host[1] if in_host else "prometheus.monitor.azure.com"
            self._token = self._credential.get_token(f"https://{audience}/.default")
            self._note_secrets(self._token.token)
        request.headers["authorization"] = f"Bearer {self._token.token}"


_CLOUDS: dict[str, type[CloudAuth]] = {"aws": _Aws, "azure": _Azure, "google": _Google}


def cloud_auth(settings: PrometheusSettings, errors: ErrorMessages) -> CloudAuth:
    """Return the sign-in that `auth` names. Its extra has the same name."""
    assert settings.auth
    if not is_installed(settings.auth):
        raise UsageError(
            f"{errors.setting('auth')} is {settings.auth}, which needs the extra of that name.",
            f"Install it with: {install_command(settings.auth)}",
        )
    return _CLOUDS[settings.auth](settings, errors)
