"""For VERL_USE_EXTERNAL_MODULES: keeps each step's batch, and each gradient of the policy loss, in WITNESS_DIR."""

import itertools
import os
import time
from pathlib import Path

import torch
import transfer_queue as tq

FIELDS = ["responses", "response_mask", "rm_scores", "advantages", "old_log_probs", "rollout_log_probs", "ref_log_prob"]
_put, _numbers = tq.kv_batch_put, itertools.count()


def keep(kind, rows):
    torch.save(rows, Path(os.environ["WITNESS_DIR"], f"{kind}-{os.getpid()}-{next(_numbers):04}.pt"))


def put_and_keep(keys, partition_id, fields=None, **options):
    batch = _put(keys=keys, partition_id=partition_id, fields=fields, **options)
    if fields is not None and "advantages" in fields:
        data = tq.kv_batch_get(keys=batch.keys, partition_id=partition_id, select_fields=FIELDS)
        rows = [{"group": key.partition("_")[0]} | tag for key, tag in zip(batch.keys, batch.tags, strict=True)]
        for name, column in data.items():
            for row, value in zip(rows, column.unbind(), strict=True):
                row[name] = value.clone()
        keep("batch", rows)
        time.sleep(float(os.environ.get("WITNESS_LINGER_S", 0)))
    return batch


def keeping_gradients(policy_loss):
    def loss_and_keep(**inputs):
        loss, metrics = policy_loss(**inputs)
        columns = {name: inputs[name] for name in ("old_log_prob", "log_prob", "advantages", "response_mask")}
        (columns["gradient"],) = torch.autograd.grad(loss, inputs["log_prob"], retain_graph=True)
        rows = range(len(inputs["log_prob"]))
        keep("loss", [{name: column[row].detach().clone() for name, column in columns.items()} for row in rows])
        return loss, metrics

    return loss_and_keep


tq.kv_batch_put = put_and_keep
if os.environ.get("WG_BACKEND") == "ray":
    from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY

    POLICY_LOSS_REGISTRY.update({name: keeping_gradients(loss) for name, loss in POLICY_LOSS_REGISTRY.items()})
