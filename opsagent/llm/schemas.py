"""JSON schemas from pydantic models, in the small subset that every server accepts."""

from typing import Any

from pydantic import BaseModel, ValidationError

from opsagent.llm.chat import Json

_KEPT = ("type", "properties", "items", "required", "anyOf", "enum", "maxItems")


def schema_of(model: type[BaseModel], *, strict: bool) -> Json:
    """`strict` is OpenAI's: every field is required, and no other is allowed."""
    whole = model.model_json_schema()

    def slim(node: Json) -> Json:
        if "$ref" in node:
            return slim(whole["$defs"][node["$ref"].rpartition("/")[2]])
        kept: dict[str, Any] = {key: node[key] for key in _KEPT if key in node}
        if "properties" in node:
            kept["properties"] = {name: slim(field) for name, field in node["properties"].items()}
            if strict:
                kept |= {"required": list(node["properties"]), "additionalProperties": False}
        elif "description" in node:
            kept["description"] = node["description"]
        if "items" in node:
            kept["items"] = slim(node["items"])
        if "anyOf" in node:
            kept["anyOf"] = [slim(choice) for choice in node["anyOf"]]
        return kept

    return slim(whole)


def complaints(error: ValidationError) -> str:
    """In words that a model can act on."""
    return "; ".join(
        f"{'.'.join(map(str, one['loc'])) or 'the object'}: {one['msg']}"
        for one in error.errors()[:3]
    )
