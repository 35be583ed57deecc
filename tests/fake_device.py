"""A stand-in for two GPUs, "fake:0" and "fake:1", in pure Python. Import it once, before the first backward pass.

Tensors are ordinary tensors of torch's PrivateUse1 device whose memory is the host's, and the CPU's kernels
do the work. So `.numpy()` is refused by torch itself, and this file adds CUDA's rules: no mixing of devices
(except copies, CPU scalars and CPU indices), no CPU generators, no integer matrix products.

Setting `TF32` rounds the inputs of float32 matrix products to 10 bits, as TF32 does.
`MEMORY[index]` counts a device's bytes, `used` and `peak`; beyond its `limit`, torch.OutOfMemoryError is raised.
"""

import ctypes
import weakref
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch.utils import backend_registration

NAME, COUNT = "fake", 2
TF32 = False
aten, CPU = torch.ops.aten, torch.device("cpu")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK = {"cpu": 1, NAME: 12}
_Where = ctypes.c_int32 * 2  # a DLPack tensor's kind of device, and its index
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
COPIES = {"copy_", "_copy_from", "_copy_from_and_resize", "_to_copy"}
INDEXING = {"index", "index_put_", "_index_put_impl_", "index_put", "_unsafe_index"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}


@dataclass
class Memory:
    used: int = 0
    peak: int = 0
    limit: int = 2**33

    def take(self, storage):
        if self.used + (size := storage.nbytes()) > self.limit:
            raise torch.OutOfMemoryError(f"{NAME} out of memory")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, lambda: setattr(self, "used", self.used - size))


MEMORY = [Memory() for _ in range(COUNT)]


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a real GPU. There is no caching allocator, so all that is reserved is in use."""

    def device_count(self):
        return COUNT

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, device):
        memory = MEMORY[device.index]
        return memory.limit - memory.used, memory.limit

    def memory_allocated(self, device):
        return MEMORY[device.index].used

    memory_reserved = memory_allocated


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
# Autograd has no threads for these devices. Leaving inference mode turns threads back on, so say it at each call.
torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)
torch.accelerator.empty_cache = lambda: None
# torch finds the index of `new_tensor`'s device by making it the current one, which only C++ backends can do.
torch.Tensor.new_tensor = lambda like, data, **options: torch.tensor(
    data, **{"dtype": like.dtype, "device": like.device} | options
)


def _alias(tensor, device):
    """The same memory, as a tensor of another device."""
    capsule = torch._C._to_dlpack(tensor)
    where = _Where.from_address(_pointer(capsule, b"dltensor") + 8)
    where[:] = _DLPACK[device.type], device.index or 0
    return torch._C._from_dlpack(capsule)


def _each(change, values):
    """torch's own `tree_map` would take most of the time."""
    if isinstance(values, list | tuple):
        return type(values)([_each(change, value) for value in values])
    return change(values)


def _tensors(values):
    flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
    return [x for x in flat if isinstance(x, torch.Tensor)]


@cache
def _tensor_arguments(op):
    return [at for at, formal in enumerate(op._schema.arguments) if str(formal.type) == "Tensor"]


def _device_of(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name in INDEXING:
        if any(index.device not in (CPU, args[0].device) for index in _tensors(args[1])):
            raise RuntimeError(f"indices should be on the cpu or on the indexed tensor's device in {op}")
        args = args[0], *args[2:]
    tensors = _tensors([*args, *kwargs.values()])
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu}
    if len(devices) > 1 and name not in COPIES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices} in {op}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu' in {op}")
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"\"addmm_cuda\" not implemented for '{tensors[0].dtype}'")
    return kwargs.get("device") or next(x for x in devices if x != CPU)


def _tf32(x):
    if not torch.is_tensor(x) or x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _run(op, *args, **kwargs):
    device, originals = _device_of(op, args, kwargs), {}

    def down(x):
        if torch.is_tensor(x) and not (x.is_cpu or x.is_meta):
            alias = _alias(x, CPU) if x.numel() else torch.empty(x.shape, dtype=x.dtype)  # which can grow
            originals[id(alias)] = x, alias
            return alias
        return CPU if isinstance(x, torch.device) else x

    def up(x):
        if not torch.is_tensor(x):
            return x
        if id(x) not in originals:
            MEMORY[device.index or 0].take(x.untyped_storage())
            return _alias(x, device)
        original = originals[id(x)][0]
        return original if original.shape == x.shape else original.set_(_alias(x, device))

    args, kwargs = _each(down, args), {key: _each(down, value) for key, value in kwargs.items()}
    if op.overloadpacket.__name__ in ("_copy_from", "_copy_from_and_resize"):
        args[1].copy_(args[0])
        return originals.get(id(args[1]), args[1:])[0]
    if TF32 and op.overloadpacket.__name__ in ("mm", "bmm"):
        args = tuple(map(_tf32, args))
    if any(at < len(args) and not torch.is_tensor(args[at]) for at in _tensor_arguments(op)):
        op = op.overloadpacket  # a number that torch had wrapped in a tensor reaches Python as a number
    return _each(up, op(*args, **kwargs))


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_kernels = torch.library.Library("aten", "IMPL")
_has = torch._C._dispatch_has_kernel_for_dispatch_key
for _name in torch._C._dispatch_get_all_op_names():
    if not _name.startswith("aten::") or not _has(_name, "CPU"):
        continue
    if _has(_name, "CompositeImplicitAutograd") and _name != "aten::silu_backward":  # whose parts round more
        continue
    _packet, _, _overload = _name[6:].partition(".")
    _op = getattr(getattr(aten, _packet), _overload or "default")
    if _op.is_view or _packet == "set_":  # these only touch sizes and strides
        _kernels.impl(_op, partial(_op.redispatch, _CPU_KEY), "PrivateUse1")
    else:  # whole, rather than split into an allocation and an out= call
        _kernels.impl(_op, partial(_run, _op), "PrivateUse1")
