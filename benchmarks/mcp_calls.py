"""Times the first and the later calls of the MCP server, and watches its memory over 200 calls."""

import asyncio
import os
import re
import sys
import time
from pathlib import Path
from statistics import median

from mcp import Client, StdioServerParameters

CALLS, WARM_UP = 200, 50  # by then the investigations that it keeps have reached their limit
MAX_GROWTH_MB = 5
QUESTION = {"question": "why was order-service slow last night at 22:00?"}


def server_megabytes() -> float:
    """Return the resident memory of this process's only child."""
    tasks = Path(f"/proc/{os.getpid()}/task").iterdir()
    [child] = (pid for task in tasks for pid in (task / "children").read_text().split())
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{child}/status").read_text())[0]) / 1024


async def main() -> int:
    server = StdioServerParameters(command=sys.executable, args=["-m", "opsagent", "mcp", "--demo"])
    started, seconds, megabytes = time.perf_counter(), [], []
    async with Client(server) as client:
        for _ in range(CALLS):
            result = await client.call_tool("investigate", QUESTION)
            if result.is_error or result.structured_content["verdict"] != "incident":
                raise SystemExit(f"A call went wrong: {result.content}")
            seconds.append(time.perf_counter() - started)
            megabytes.append(server_megabytes())
            started = time.perf_counter()
    early, late = median(megabytes[WARM_UP : WARM_UP + 10]), median(megabytes[-10:])
    print(f"First call, with start-up: {seconds[0]:.2f} s")
    print(f"Second call: {seconds[1]:.2f} s; median of the others: {median(seconds[2:]):.2f} s")
    print(f"Memory: {early:.0f} MB after {WARM_UP} calls, {late:.0f} MB after {CALLS}")
    return int(late - early > MAX_GROWTH_MB or seconds[1] > seconds[0] / 2)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
