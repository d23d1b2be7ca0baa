"""Start the workers with Ray Train: V2, or V1 where RAY_TRAIN_V2_ENABLED=0."""

import shutil
from typing import Any

from ray.train import RunConfig, ScalingConfig

from amdllm.fitting.internals import IS_V2, KeepingToLoopback, LeavingNothing
from amdllm.fitting.orders import Orders

RECORDS = "ray_train"  # Ray Train's own, in the logs. It is given no checkpoints, as it would copy each.


def fit_on_workers(orders: Orders, mailbox: Any) -> None:
    logs = orders.folder / "logs"

    def on_each_worker() -> None:
        from amdllm.fitting.worker import work

        work(orders, mailbox, ray_train="V2" if IS_V2 else "V1")

    # A GPU's worker holds no CPU, since a node may offer fewer of those than of GPUs.
    scaling = {"use_gpu": not orders.on_cpu, "resources_per_worker": {"CPU" if orders.on_cpu else "GPU": 1}}
    scaling |= {"placement_strategy": "SPREAD" if orders.on_cpu and orders.config.trainer.nnodes > 1 else "PACK"}
    scaling |= {} if IS_V2 else {"trainer_resources": {"CPU": 0}}
    timeout_s = orders.config.fit.args.get("ddp_timeout", KeepingToLoopback.timeout_s)
    shutil.rmtree(logs / RECORDS, ignore_errors=True)  # V2 would resume from them.
    LeavingNothing(
        on_each_worker,
        torch_config=KeepingToLoopback(timeout_s=timeout_s),
        scaling_config=ScalingConfig(num_workers=orders.workers, **scaling),
        run_config=RunConfig(name=RECORDS, storage_path=str(logs)),
    ).fit()
