"""An environment that plays against an OpenEnv server."""

import json
from typing import Any

from openenv.core.generic_client import GenericEnvClient

from amdllm.rewards.text import after_thinking


class OpenEnv:
    """Each episode is a session, reset with the row's `seed`.

    The model's text becomes the action's field `action`. It sees the field `observation`, or else all of it as JSON.
    """

    def __init__(self, url: str, action: str = "message", observation: str | None = None, system: str = "") -> None:
        self._client = GenericEnvClient(base_url=url)
        self._action, self._observation, self._system = action, observation, system

    async def reset(self, row: dict[str, Any]) -> list[dict[str, str]]:
        await self._client.connect()
        result = await self._client.reset(seed=row.get("seed", row.get("index")))
        system = [{"role": "system", "content": self._system}] if self._system else []
        return [*system, {"role": "user", "content": self._text_of(result.observation)}]

    async def step(self, messages: list[dict[str, Any]]) -> tuple[str, float, bool]:
        result = await self._client.step({self._action: after_thinking(messages[-1]["content"]).strip()})
        return self._text_of(result.observation), result.reward or 0.0, result.done

    async def close(self) -> None:
        await self._client.close()

    def _text_of(self, observation: dict[str, Any]) -> str:
        shown = observation[self._observation] if self._observation else observation
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
