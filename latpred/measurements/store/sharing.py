"""Rows without what names the machine that they came from, for handing on."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any

import pandas as pd

from latpred.core import privacy

_IDENTIFYING_KEY = re.compile(
    r"(.*_)?(host|host_?name|node|node_?(name|id|ip)|ip|address|uuid|serial(_?number)?|bus_?id)",
    re.IGNORECASE,
)
_HOST = re.compile(r'"(?:host|host_?name|node)": *"([^"]+)"', re.IGNORECASE)  # in a detail
# torch's `tensorboard_trace_handler` starts a file's name with the host's, and the process's id.
_TRACE_OF_HOST = re.compile(r".+(?=\.\d+\.pt\.trace\.json)")


def origin(name: str, hosts: Collection[str] = ()) -> str:
    """A file's name without a host's."""
    return privacy.without_machines(_TRACE_OF_HOST.sub("<host>", name, count=1), hosts)


def _value(value: Any, hosts: Collection[str]) -> Any:
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if not _IDENTIFYING_KEY.fullmatch(k)}
        # A version such as 9.1.0.70 would pass for an address.
        return {k: v if "version" in k else _value(v, hosts) for k, v in kept.items()}
    if isinstance(value, list):
        return [_value(item, hosts) for item in value]
    return privacy.anonymous(value, hosts) if isinstance(value, str) else value


def _detail(text: str, hosts: Collection[str]) -> str:
    try:
        detail = json.loads(text)
        kept = _value(detail, hosts)
    except (ValueError, RecursionError):  # a user's table may have any text there
        return privacy.anonymous(text, hosts)
    return text if kept == detail else json.dumps(kept)


def anonymous(rows: pd.DataFrame) -> pd.DataFrame:
    """The labels that tell measurements apart, such as `model`, are the user's words and stay."""
    hosts = {host for text in rows["detail"].dropna().unique() for host in _HOST.findall(text)}
    return rows.assign(
        origin=rows["origin"].map(lambda name: origin(name, hosts), na_action="ignore"),
        detail=rows["detail"].map(lambda text: _detail(text, hosts), na_action="ignore"),
    )
