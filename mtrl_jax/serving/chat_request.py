"""The body of a chat-completions request. Each field is honoured or refused."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from mtrl_jax.chat.messages import clean_tools
from mtrl_jax.records import ToolChoice

MAX_REPLIES = 128
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
"""These ask nothing of the reply."""
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs", "min_p")},
    "repetition_penalty": [1],
    "top_k": [0, -1],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
"""What frameworks send by default, and changes nothing."""


class ChatRequest(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    messages: list[Any]
    model: str | None = None
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_REPLIES)] = 1
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    stop: Annotated[
        list[_Stop],
        Field(max_length=16),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _BOOKKEEPING and value not in [{}, [], *_NEUTRAL.get(name, ())]:
                raise ValueError(f"{name[:80]} is not supported. Leave it out")
        offered = [tool["function"]["name"] for tool in clean_tools(self.tools)]
        if self.choice.required and not (
            self.choice.name in offered or (offered and self.tool_choice == "required")
        ):
            raise ValueError("tool_choice should be auto, none, required or one of the tools")
        return self

    @property
    def token_cap(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered_tools(self) -> list[Any]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def choice(self) -> ToolChoice:
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        name = str(function.get("name")) if isinstance(function, dict) else ""
        return ToolChoice(self.tool_choice not in ("auto", "none"), name, self.parallel_tool_calls)
