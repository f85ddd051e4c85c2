"""The base of all plain data that flip sends or stores."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Plain data that is sent or stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
