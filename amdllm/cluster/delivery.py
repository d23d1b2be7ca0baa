"""Put tuned files on the nodes' own disks for the length of a job."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from amdllm.cluster.survey import on_nodes
from amdllm.planning.delivery import Delivery
from amdllm.planning.site import Site
from amdllm.tuned.tables import table_text

CLEAN_UP_TIMEOUT_S = 10


@contextmanager
def delivered(delivery: Delivery, site: Site) -> Iterator[None]:
    import ray

    ray_ids = [node.ray_id or ray.get_runtime_context().get_node_id() for node in site.nodes]
    texts = {name: table_text(table) for name, table in delivery.source.tables.items()}
    on_nodes(ray_ids, _write, delivery.target, texts)
    try:
        yield
    finally:
        with suppress(ray.exceptions.RayError):  # A lost node takes its copy with it.
            on_nodes(ray_ids, shutil.rmtree, delivery.target, True, timeout_s=CLEAN_UP_TIMEOUT_S)


def _write(folder: Path, texts: dict[str, str]) -> None:
    folder.mkdir(exist_ok=True)  # Several of Ray's nodes can share one machine.
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
