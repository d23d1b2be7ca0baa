"""The child process in which one vLLM engine generates."""

import io
import json
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from amdllm.core.child import ChildError
from amdllm.core.processes import ending_descendants
from amdllm.data.images import load_image
from amdllm.models.images import ImageGrid
from amdllm.patches.ports import STORE_ON_LOOPBACK


class SamplingRequest(NamedTuple):
    prompt: tuple[int, ...]
    seed: int
    max_tokens: int
    group: int  # The requests of a group go to one engine, which caches what they share.
    images: Sequence[Any] = ()


def run_engine(parent: Connection, settings_json: str) -> None:
    """Reply to each batch of requests with each response's tokens, and whether it is truncated, until it is stopped.

    While it generates, it sends how many responses are finished.
    """
    with ending_descendants():  # Python would wait for vLLM's workers as it exits.
        try:
            _serve(parent, **json.loads(settings_json))
        except EOFError:  # The parent is gone.
            raise
        except Exception as cause:  # vLLM's errors often name their cause only after the first line.
            traceback.print_exc()
            raise ChildError(f"{type(cause).__name__}: {' '.join(str(cause).split())[:500]}") from None


def _serve(parent: Connection, options: dict[str, Any], sampling: dict[str, Any], grid: dict[str, int] | None) -> None:
    requests = parent.recv()  # Before the model loads, or the parent would wait to send the next engine's.
    from tqdm import tqdm
    from vllm import LLM, SamplingParams

    class Progress(tqdm):
        def display(self, *_: Any, **__: Any) -> None:
            if self.iterable is None:  # vLLM has another bar around the prompts, as it reads them.
                parent.send(int(self.n))

    def progress_bar(*iterable: Any, **settings: Any) -> Progress:
        return Progress(*iterable, **settings, file=io.StringIO(), mininterval=1)

    engine = LLM(**STORE_ON_LOOPBACK | options)
    while True:
        # Each is a request of its own, with its own seed. With these given, generation_config.json sets none.
        parameters = [
            SamplingParams(**sampling, seed=each.seed, max_tokens=each.max_tokens, detokenize=False)
            for each in requests
        ]
        media = _media_by_group(requests, ImageGrid(**grid)) if grid else {}
        prompts = [{"prompt_token_ids": list(each.prompt)} | media.get(each.group, {}) for each in requests]
        generated = engine.generate(prompts, parameters, use_tqdm=progress_bar) if requests else []
        outputs = [output.outputs[0] for output in generated]
        if reasons := {output.finish_reason for output in outputs} - {"stop", "length"}:
            raise RuntimeError(f"responses ended by {', '.join(map(str, reasons))}")
        parent.send([(list(output.token_ids), output.finish_reason == "length") for output in outputs])
        requests = parent.recv()


def _media_by_group(requests: list[SamplingRequest], grid: ImageGrid) -> dict[int, dict[str, Any]]:
    by_group = {each.group: each.images for each in requests if each.images}
    return {
        group: {"multi_modal_data": {"image": [load_image(image, grid) for image in images]}}
        for group, images in by_group.items()
    }
