"""What tests see of a scheduler, and do to it, through files in the folder `PROBES`. None knows of pdfsm."""

import os
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenspeed.runtime.engine.event_loop import EventLoop
from tokenspeed.runtime.epd.encode_worker import EncodeWorker
from tokenspeed.runtime.execution.device import DeviceHandle
from tokenspeed.runtime.execution.model_runner import ModelRunner
from tokenspeed.runtime.layers.paged_attention import PagedAttention

from pdfsm.engine.hooks import wrap

_destinations, _sources = {}, {}


def install():
    wrap(DeviceHandle, "_submit_remote_prefill", _note_destinations)
    wrap(DeviceHandle, "run_remote_prefill_landing", _save_what_landed)
    wrap(EventLoop, "_publish_scheduler_kv_events", _note_active_blocks)
    wrap(EventLoop, "_commit_forward_results", _note_commit)
    wrap(DeviceHandle, "execute", _note_swaps)
    wrap(EncodeWorker, "submit", lambda submit, *args: (submit(*args), _path("submitted").touch()))
    wrap(PagedAttention, "forward", _hold_layer)
    ModelRunner.update_weights_from_distributed = _load_from_file


def _path(name):
    return Path(os.environ["PROBES"], name)


def _note_destinations(submit, device, op, *args):
    for row, slot in enumerate(op.request_pool_indices):
        tables = {name: table[row].tolist() for name, table in op.block_tables_arrays().items()}
        _destinations[slot] = op.request_ids[row], op.prefill_lengths[row], tables
    return submit(device, op, *args)


def _save_what_landed(land, device, candidates, slot):
    """Before decode's first step: the blocks of each field in the prompt's order, or its one state."""
    if slot is not None:
        (request_id, tokens, tables), arena = _destinations.pop(slot), device._executor.token_to_kv_pool.arena
        specs, landed = {each.group_id: each for each in arena.cache_group_specs}, {}
        for field in arena.plan.fields:
            spec, pages = specs[field.group_id], arena.field(field.field_id).view(-1, *field.shape)
            blocks = tables[field.group_id][: -(-tokens // spec.block_granularity)]
            is_state = spec.family == "state"
            landed[field.field_id] = (
                pages[blocks[-1]].clone() if is_state else pages[blocks].flatten(0, 1)[:tokens]
            )
        landed["candidates"] = candidates and candidates[1]
        torch.save(landed, _path(f"{request_id}.{torch.distributed.get_rank()}.pt"))
    land(device, candidates, slot)


def _note_commit(commit, loop, op, *args):
    for row, request_id in enumerate(op.request_ids):
        _sources[request_id] = [table[row, 0] for table in op.block_tables_arrays().values()]
        _path(f"committed.{request_id}").touch()
    return commit(loop, op, *args)


def _note_swaps(execute, device, plan, *args, **kwargs):
    """Whether the scheduler has taken away a first block that a pass had written."""
    for row, request_id in enumerate(plan.remote_decode.request_ids if plan.remote_decode else ()):
        now = [table[row, 0] for table in plan.remote_decode.block_tables_arrays().values()]
        if now != _sources.pop(request_id):
            _path(f"swapped.{request_id}").touch()
    return execute(device, plan, *args, **kwargs)


def _note_active_blocks(publish, loop):
    publish(loop)
    now = loop.scheduler.active_lcm_blocks(), loop._num_running()
    if now != vars(loop).get("noted"):
        loop.noted, draft = now, _path(f"draft.{loop.global_rank}")
        draft.write_text("{} {}".format(*now))
        draft.replace(_path(f"active.{loop.global_rank}"))


def _hold_layer(forward, layer, *args, **kwargs):
    """While the file `hold.N` exists, a pass stops before layer N."""
    while _path(f"hold.{layer.layer_id}").exists():
        _path("holding").touch()
        time.sleep(0.02)
    return forward(layer, *args, **kwargs)


def _load_from_file(runner, request):
    """In place of a trainer's NCCL broadcast. The group's name is a checkpoint's path."""
    runner.model.load_weights(iter(load_file(f"{request.group_name}/model.safetensors").items()))
    return True, "loaded"
