"""What every group of settings has in common."""

from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from cigt_tf.errors import suggest_choices


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read `yes` as 1
        raise ValueError("should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
ImageSize = Annotated[Integer, Field(ge=1, le=1024)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
FractionBelowOne = Annotated[Number, Field(ge=0, lt=1)]


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if values is None:  # a YAML key with no value
            return {}
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(
                    f"unknown key '{key}'. {suggest_choices(str(key), cls.model_fields)}"
                )
        return values
