import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
POSSESSIVE_GROUP = re.compile(r"(?<!\\)(?:\)|\{_[A-Z_]+\})(?:[*+?]|\{+[\d,]+\}+)\+")


def test_no_group_is_repeated_possessively():
    """Python before 3.11.5, as in Debian 12, matches `(?:a|b)*+` wrongly. Write `(?>(?:a|b)*)`."""
    sources = [*ROOT.glob("opsagent/**/*.py"), *ROOT.glob("plugins/**/*.py")]

    assert sources
    assert [path.name for path in sources if POSSESSIVE_GROUP.search(path.read_text())] == []
