"""The adapter against a real OpenEnv server. `make test-peers` runs this."""

import asyncio
import socket
import threading

import pytest
import uvicorn
from openenv.core import env_server as server

from amdllm.data.records import RewardInput
from amdllm.environments.config import EnvironmentKeys
from amdllm.environments.episode import Episode


class Say(server.Action):
    word: str


class Heard(server.Observation):
    text: str


class Echo(server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = server.State()

    def reset(self, seed=None, **_):
        self.wanted = f"word{seed}"
        return Heard(text=f"Say {self.wanted}")

    def step(self, action, **_):
        is_right = action.word == self.wanted
        return Heard(text="Again", reward=1.0 if is_right else None, done=is_right)


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = uvicorn.Server(uvicorn.Config(server.create_fastapi_app(Echo, Say, Heard, max_concurrent_envs=4)))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        running.should_exit = True
        thread.join()


def test_episodes_are_sessions_of_their_own(url):
    keys = EnvironmentKeys(
        path="pkg://amdllm.environments.openenv", kwargs={"url": url, "action": "word", "observation": "text"}
    )

    async def play(seed):
        await (episode := Episode(keys)).reset(RewardInput("", "", "", {"seed": seed}))
        for turn in ("no", f"<think>Hm.</think> word{seed}"):
            await episode.step(turn)
        await episode.close()
        return [message["content"] for message in episode.messages[::2]], episode.is_done, episode.result["score"]

    async def both():
        return await asyncio.gather(play(1), play(2))

    assert asyncio.run(both()) == [([f"Say word{seed}", "Again"], True, 1) for seed in (1, 2)]
