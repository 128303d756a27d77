"""What an exported script does in place of each `init=`."""

_TORCH = """\
import torch.distributed

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
"""
_AUTO = """\
_has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
torch.distributed.init_process_group("nccl" if _has_gpu_each else "gloo")"""
_XLA = """\
import torch.distributed
import torch_xla.distributed.xla_backend

torch.distributed.init_process_group("xla", init_method="xla://")"""
_JAX = """\
import jax

# torchrun's own store has MASTER_PORT.
jax.distributed.initialize(
    f"{os.environ['MASTER_ADDR']}:{int(os.environ['MASTER_PORT']) + 1}",
    int(os.environ["WORLD_SIZE"]),
    int(os.environ["RANK"]),
    [int(os.environ["LOCAL_RANK"])],
)"""

STARTS = {
    "": "",
    "gloo": _TORCH + 'torch.distributed.init_process_group("gloo")',
    "nccl": _TORCH + 'torch.distributed.init_process_group("nccl")',
    "auto": _TORCH + _AUTO,
    "xla": _XLA,
    "jax": _JAX,
}
