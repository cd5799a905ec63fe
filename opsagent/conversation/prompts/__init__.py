"""Each role's prompt is a file beside this one."""

from importlib.resources import files


def prompt_text(name: str) -> str:
    return files(__package__).joinpath(f"{name}.md").read_text("utf-8").strip()
