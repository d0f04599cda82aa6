"""Reads the JSON reports that `analyze` and `check` have written."""

import json

from pydantic import BaseModel, Field, ValidationError

from rfcli.errors import Place, RfcliError
from rfcli.report.json_form import SCHEMA, Json


class _Field(BaseModel):
    rf: list[int | None] = Field(min_length=1)
    jump: list[int | float | None] = Field(min_length=1)
    offset: list[int | None] = Field(min_length=1)
    holes: list[int | None] = Field(min_length=1)
    reach: list[str] = Field(min_length=1)
    lookahead: int | None


class _Layer(_Field):
    name: str
    type: str
    kernel: list[int | None] | None = None


class _Summary(_Field):
    layer: str
    causal: bool | None = None


class _Given(BaseModel):
    input: list[int | None]
    macs: int | None


class _Report(BaseModel):
    name: str
    axes: list[str]
    layers: list[_Layer]
    summary: _Summary
    outputs: list[_Summary] = Field(default_factory=list)
    params: int | None = None
    macs: int | None = None
    input: list[int | None] | None = None
    given: _Given | None = None


def saved_reports(content: bytes, file: str) -> list[Json] | None:
    """Reads the JSON reports in a file; None if it has none, since a spec may be JSON too."""
    rest = content.decode(json.detect_encoding(content), "replace").strip()
    if not rest.startswith("{") or '"schema"' not in rest:
        return None
    reports = []
    while rest:
        try:
            data, end = json.JSONDecoder().raw_decode(rest)
            if data["schema"] > SCHEMA:
                raise RfcliError(f"a report of schema {data['schema']} needs a newer rfcli", Place(file))
            reports.append(_Report.model_validate(data).model_dump())
        except ValidationError as invalid:
            key = ".".join(map(str, invalid.errors()[0]["loc"]))
            raise RfcliError(f"not a whole report: {key}: {invalid.errors()[0]['msg']}", Place(file)) from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise RfcliError(f"not a whole report: {error}", Place(file)) from None
        rest = rest[end:].lstrip()
    return reports
