"""Makes a CPU build of torch pretend to have GPUs. Memory stays on the CPU, and a storage remembers its GPU."""

import contextlib
import os
import time
import types

from xeus_distributed.common.import_hooks import when_imported


def pretend(torch):
    current, used = [0], set()
    real_empty, real_generator = torch.empty, torch.Generator

    def count():
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        return len(os.environ["MOCK_GPUS"]) if mask is None else len([one for one in mask.split(",") if one])

    def to_gpu(tensor, index):
        assert index < count(), "invalid device ordinal"
        moved = tensor.clone()
        moved.untyped_storage().gpu = index
        used.add(index)
        return moved

    def device_of(storage):
        return torch.device("cuda", storage.gpu) if hasattr(storage, "gpu") else torch.device("cpu")

    def empty(*size, device=None, **options):
        return real_empty(*size, device="cpu" if str(device).startswith("cuda") else device, **options)

    def synchronize(index):
        print("waiting for GPU", index)
        while os.path.exists("queued"):
            time.sleep(0.01)

    class Generator(real_generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

        def __init__(self, device="cpu"):
            self.place = torch.device(device)

        device = property(lambda self: self.place)

    torch.cuda.is_available = lambda: count() > 0
    torch.cuda.device_count = count
    torch.cuda.set_device = lambda index: current.__setitem__(0, index)
    torch.cuda.current_device = lambda: current[0]
    torch.cuda.is_initialized = lambda: bool(used)
    torch.cuda.memory_reserved = used.__contains__
    torch.cuda.synchronize = synchronize
    torch.cuda.default_stream = lambda index: types.SimpleNamespace(query=lambda: not os.path.exists("queued"))
    torch.cuda.Stream, torch.cuda.stream = int, contextlib.nullcontext
    torch.version.cuda = "13.0"
    torch.Tensor.cuda = to_gpu
    torch.UntypedStorage.device = property(device_of)
    torch.empty = empty
    torch.Generator = Generator


when_imported("torch", pretend)
