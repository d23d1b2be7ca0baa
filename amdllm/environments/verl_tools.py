"""verl's function tools as an environment, so that `evaluate` can play the episodes of its tool agent."""

from typing import Any

from verl.tools.function_tool import load_function_tools_from_path, normalize_function_tool_return

Message = dict[str, Any]


class FunctionTools:
    """The arguments are verl's keys under `rollout.multi_turn`."""

    def __init__(
        self, path: str, max_parallel_calls: int, max_tool_response_length: int, tool_response_truncate_side: str
    ) -> None:
        self._by_name = {tool.name: tool for tool in load_function_tools_from_path(path)}
        self._max_calls, self._limit, self._side = (
            max_parallel_calls,
            max_tool_response_length,
            tool_response_truncate_side,
        )

    def reset(self, row: dict[str, Any]) -> None:
        if chosen := row.get("tool_selection"):
            self._by_name = {name: tool for name, tool in self._by_name.items() if name in chosen}
        self.tools = [
            tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in self._by_name.values()
        ]

    async def step(self, messages: list[Message]) -> tuple[list[Message], float, bool]:
        calls = messages[-1].get("tool_calls", [])[: self._max_calls]
        return [{"role": "tool", "content": await self._result(**call["function"])} for call in calls], 0.0, not calls

    async def _result(self, name: str, arguments: Any) -> str:
        if name not in self._by_name:
            return f"Unknown function '{name}'. Available tools: {list(self._by_name)}"
        try:
            text = normalize_function_tool_return(await self._by_name[name].call(arguments))[0].text or ""
        except Exception as cause:  # The model is told, as in training.
            return f"Error executing tool '{name}': {cause}"
        if len(text) <= self._limit:
            return text
        half = self._limit // 2
        sides = {"left": f"(truncated)...{text[-self._limit :]}", "right": f"{text[: self._limit]}...(truncated)"}
        return sides.get(self._side, f"{text[:half]}...(truncated)...{text[-half:]}")
