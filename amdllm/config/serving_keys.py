"""The keys of `serve`."""

from dataclasses import dataclass


@dataclass
class Serve:
    host: str = "127.0.0.1"
    port: int = 8000
    name: str | None = None
