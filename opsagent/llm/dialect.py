"""What one model accepts, learnt from its refusals."""

from dataclasses import dataclass, replace

from opsagent.llm.chat import ChatRequest, Json
from opsagent.settings.schema import LlmSettings

_FORMATS = ("json_schema", "json_object", "text")
_ABOUT_THE_FORMAT = ("response_format", "json", "schema", "grammar", "structured")


@dataclass(frozen=True, slots=True)
class ModelOptions:
    format: str = _FORMATS[0]
    token_cap: str = "max_tokens"
    temperature: bool = True
    tools: bool = True
    thinking_off: bool = False

    def body(self, question: ChatRequest, settings: LlmSettings) -> Json:
        """The fields beside the model and the messages. None is sent unless it is needed."""
        body: Json = {}
        if question.tools and self.tools:
            body["tools"] = list(question.tools)
        if question.schema and self.format == "json_schema":
            schema = {"name": "answer", "strict": True, "schema": question.schema}
            body["response_format"] = {"type": self.format, "json_schema": schema}
        elif question.schema and self.format == "json_object":
            body["response_format"] = {"type": self.format}
        if settings.temperature is not None and self.temperature:
            body["temperature"] = settings.temperature
        if settings.max_tokens:
            body[self.token_cap] = settings.max_tokens
        if self.thinking_off:
            body["enable_thinking"] = False
        return body | settings.body

    def adapted(self, sent: Json, complaint: str) -> "ModelOptions | None":
        """One that may get past this refusal; None where nothing is left to change."""
        complaint = complaint.lower()
        if "enable_thinking" in complaint and not self.thinking_off:
            return replace(self, thinking_off=True)
        if "temperature" in complaint and "temperature" in sent and self.temperature:
            return replace(self, temperature=False)
        if "max_tokens" in complaint and self.token_cap == "max_tokens" and self.token_cap in sent:
            return replace(self, token_cap="max_completion_tokens")
        if "tool" in complaint and "tools" in sent and self.tools:
            return replace(self, tools=False)
        about_the_format = any(word in complaint for word in _ABOUT_THE_FORMAT)
        if about_the_format and "response_format" in sent and self.format != _FORMATS[-1]:
            return replace(self, format=_FORMATS[_FORMATS.index(self.format) + 1])
        return None
