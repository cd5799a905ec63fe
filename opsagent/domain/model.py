"""The base class of everything that can appear in a report."""

from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """An immutable pydantic model that rejects unknown fields, infinity and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
