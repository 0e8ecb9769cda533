"""A continuous-batching loop for either side. Arguments: prefill or decode, and prefill's port."""

import sys

import torch
import torch.distributed as dist

import pdfsm

LAYERS, HEADS, DIM, PAGES, PAGE_SIZE, CHUNK, NEW_TOKENS = 2, 4, 8, 24, 16, 48, 5
is_prefill, port = sys.argv[1] == "prefill", int(sys.argv[2])
dist.init_process_group("gloo")
heads = torch.arange(HEADS).chunk(dist.get_world_size())[dist.get_rank()]
pool = torch.zeros(2, LAYERS, PAGES, PAGE_SIZE, len(heads), DIM)
free = list(range(PAGES))[:: 1 if is_prefill else -1]
prompts = {str(room): 10 + 37 * room % 150 for room in range(12)}  # A router gives both sides the same rooms.
tables, waiting, running = {}, [], {}


def slots(request, tokens):
    return slice(None), slice(None), torch.tensor(tables[request])[tokens // PAGE_SIZE], tokens % PAGE_SIZE


def model(request, tokens):
    """Stands in for attention: K and V that differ by request, layer, token, head and element."""
    values = torch.rand(2, LAYERS, 256, HEADS, DIM, generator=torch.Generator().manual_seed(int(request)))
    return values[:, :, tokens][:, :, :, heads]


def admit():
    """Pages go only to requests whose other side has answered."""
    while waiting and len(free) >= (needed := -(-(prompts[waiting[0]] + NEW_TOKENS) // PAGE_SIZE)):
        request = waiting.pop(0)
        tables[request] = [free.pop() for _ in range(needed)]
        if is_prefill:
            running[request] = 0
        else:
            endpoint.receive(request, tables[request], prompts[request])


def step(request, start):
    stop = min(start + CHUNK, prompts[request]) if is_prefill else start + 1
    tokens = torch.arange(start, stop)
    pool[slots(request, tokens)], running[request] = model(request, tokens), stop
    if is_prefill:
        last = stop == prompts[request]
        token = pdfsm.FirstToken(1000 + int(request)) if last else None
        endpoint.send(request, tables[request], stop, last=last, first_token=token)
        if last:
            del running[request]  # Its pages stay as they are until the final event.
    elif stop == prompts[request] + NEW_TOKENS:
        tokens = torch.arange(stop)
        intact = torch.equal(pool[slots(request, tokens)], model(request, tokens))
        finish(request, "decoded, with the right bytes" if intact else "decoded, with WRONG bytes")


def finish(request, outcome):
    sys.stdout.write(f"rank {dist.get_rank()} request {request}: {outcome}\n")
    free.extend(tables.pop(request, []))
    waiting[:] = [each for each in waiting if each != request]
    running.pop(request, None)
    del prompts[request]


cache = pdfsm.KVCache.from_layers(pool[0], pool[1], axes="page token head dim", total_heads=HEADS)
kind = pdfsm.KVSender if is_prefill else pdfsm.KVReceiver
with kind(cache, pdfsm.Config(port=port), dist.group.WORLD) as endpoint:
    for request in prompts:
        room = int(request)
        endpoint.register(request, room if is_prefill else pdfsm.BootstrapInfo("127.0.0.1", port, room))
    if not is_prefill:
        endpoint.abort("7", "the client hung up")
    while prompts:
        admit()
        if not running:
            endpoint.wait(timeout_s=1.0)
        for request, start in list(running.items()):
            step(request, start)
        for event in endpoint.poll():  # The same events on every rank, so all ranks schedule alike.
            match event:
                case pdfsm.Bootstrapped(request):
                    waiting.append(request)
                case pdfsm.RemotePrefillDone(request, first_token):
                    assert first_token.id == 1000 + int(request)
                    running[request] = prompts[request]
                case pdfsm.Succeeded(request):
                    finish(request, "sent")
                case pdfsm.Failed(request, reason, detail):
                    finish(request, f"{reason.value}: {detail}")
dist.destroy_process_group()
