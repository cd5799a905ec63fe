"""The official MCP client, connected to opsagent in its own process over either transport."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.served import ROOT, served

TOKEN = "a-long-enough-token-for-a-test"


class Session:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        return result.structured_content

    async def statements(self, tool, **arguments):
        found = await self.call(tool, **arguments)
        return "\n".join(fact["statement"] for fact in found["evidence"])

    async def refusal(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text


@contextmanager
def _transport(name, flags):
    if name == "stdio":
        paths = os.pathsep.join(map(str, (ROOT, ROOT / "plugins")))
        command = ["-m", "opsagent", "mcp", *map(str, flags)]
        environment = os.environ | {"PYTHONPATH": paths}
        yield StdioServerParameters(command=sys.executable, args=command, env=environment)
        return
    with served(*flags, OPSAGENT_SERVER_TOKEN=TOKEN) as url:
        yield _over_http(url)


@asynccontextmanager
async def _over_http(url):
    async with (
        httpx2.AsyncClient(headers=url.headers, timeout=120, trust_env=False) as http,
        streamable_http_client(f"{url}/mcp", http_client=http) as streams,
    ):
        yield streams


def talk(transport, flags, conversation, mode="auto"):
    """Start a server with these flags, and return what `conversation(session)` returns."""

    async def run(server):
        async with Client(server, mode=mode, read_timeout_seconds=120) as client:
            return await conversation(Session(client))

    with _transport(transport, flags) as server:
        return asyncio.run(run(server))
