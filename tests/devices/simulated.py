"""An accelerator with real numbers, on a CPU build of torch, and process groups that act as NCCL's.

Mixing its tensors with the CPU's raises, backward runs on autograd's device thread, a group takes
only its own device, and what would make the host wait is recorded. It cannot be unloaded, so only
ranks of its own import it.
"""

import contextlib
import importlib
import re
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

import epweave

aten = torch.ops.aten
NAME = "simulated"
DEVICE_OF_NUMBERS = torch.device("cpu")

host_waits = []  # The file that caused each.
fatal = []  # Indices out of range, after which a GPU could not go on.
collectives = []  # Each one's name, whether its group is on the host, and that group's ranks.


class _Stream:
    """All work is done at once, so there is nothing to wait for."""

    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = record = wait = synchronize = __init__

    def record_event(self):
        return _Stream()


class _Backend(backend_registration._DummyBackendModule):
    Stream = Event = current_stream = _Stream
    stream = contextlib.nullcontext
    set_device = synchronize = empty_cache = _Stream.__init__

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)
torch.Stream = torch.Event = torch.accelerator.current_stream = _Stream
torch.cuda.nccl.version = lambda: (2, 0, 0)  # torch.distributed.checkpoint logs it.

_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten.bincount}
_TAKES_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _note_wait():
    frame = sys._getframe(2)
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("/torch/", __file__)):
        frame = frame.f_back
    host_waits.append(frame.f_code.co_filename)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        shape = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **shape
        )
        tensor.numbers = numbers
        return tensor

    def __repr__(self):
        return f"OnDevice({self.numbers})"

    def tolist(self):
        _note_wait()
        return self.numbers.tolist()

    def record_stream(self, stream):
        pass

    def data_ptr(self):
        return self.numbers.data_ptr()

    def untyped_storage(self):
        return self.numbers.untyped_storage()

    @property
    def data(self):
        return OnDevice(self.numbers.data)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.numbers = other.numbers

    @classmethod
    def __torch_dispatch__(cls, operation, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operation.overloadpacket
        to_host = kwargs.get("device") is not None and kwargs["device"].type != NAME
        if name is aten.copy_:
            to_host = not isinstance(args[0], cls)
            waits = to_host or not (isinstance(args[1], cls) or args[2:] == (True,))
        else:
            checked = (args[0], args[2:]) if name in _TAKES_HOST_INDICES else (args, kwargs)
            if any(map(_is_on_host, pytree.tree_leaves(checked))):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
            waits = name in _READS or (to_host and name is aten._to_copy)
        if waits:
            _note_wait()
        if "device" in kwargs:
            kwargs["device"] = DEVICE_OF_NUMBERS
        try:
            result = operation(*numbers_of(args), **numbers_of(kwargs))
        except (IndexError, RuntimeError) as error:
            fatal.extend(re.findall(r".*out of (?:range|bounds).*", str(error)))
            raise
        if to_host:
            return result
        given = {id(t.numbers): t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, cls)}
        changed = given if operation._schema.is_mutable else {}
        return pytree.tree_map_only(
            torch.Tensor, lambda t: changed[id(t)] if id(t) in changed else cls(t), result
        )


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice) and value.dim() > 0


def numbers_of(value):
    return pytree.tree_map_only(OnDevice, lambda tensor: tensor.numbers, value)


def _made_on_host(operation):
    return lambda *args, **kwargs: OnDevice(operation(*args, **kwargs | {"device": "cpu"}))


_kernels = torch.library.Library("aten", "IMPL")
for _factory in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.scalar_tensor.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    *(aten.zeros.default, aten.ones.default, aten.full.default),
):
    _kernels.impl(_factory, _made_on_host(_factory), "PrivateUse1")


def _copy_from(source, target, non_blocking=False):
    """How torch fills a tensor that it makes from Python's numbers."""
    if not non_blocking:
        _note_wait()
    numbers_of(target).copy_(numbers_of(source))
    return target


_kernels.impl(aten._copy_from.default, _copy_from, "PrivateUse1")


class _Type(type):
    def __call__(cls, value):
        return torch.Tensor if isinstance(value, OnDevice) else type(value)

    def __instancecheck__(cls, value):
        return isinstance(value, type)

    def __getitem__(cls, item):
        return type[item]


# A real device's tensors are no subclass, and the runtime treats subclasses with care.
_PACKAGE = Path(epweave.__file__).parent
for _path in _PACKAGE.rglob("*.py"):
    if re.search(r"type\([\w.\[\]]+\) is (not )?Tensor", _path.read_text()):
        _name = ".".join(_path.relative_to(_PACKAGE.parent).with_suffix("").parts)
        importlib.import_module(_name).type = _Type("type", (), {})


def moved(model):
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            numbers = OnDevice(parameter.detach())
            setattr(module, name, torch.nn.Parameter(numbers, parameter.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, OnDevice(buffer))
    return model


def _move_for_fsdp(parameters, buffers, device):
    """A wrapper cannot be assigned to a plain tensor's `.data`, so the objects are swapped."""
    for tensor in (*parameters, *buffers):
        if tensor.is_cpu:
            new = OnDevice(tensor.detach().clone())
            if isinstance(tensor, torch.nn.Parameter):
                new = torch.nn.Parameter(new, tensor.requires_grad)
            vars(new).update(vars(tensor))
            torch.utils.swap_tensors(tensor, new)


_fsdp_init._move_states_to_device = _move_for_fsdp

# Every group is gloo's underneath. One that did not ask for that takes only this device.
on_host = set()
_new_groups = dist.new_subgroups_by_enumeration


def _new_subgroups(partition, timeout=None, backend=None):
    own, everyone = _new_groups(partition, timeout=timeout, backend="gloo")
    if backend == "gloo":
        on_host.add(own)
    return own, everyone


def _checked(name, group, tensors):
    group = group or dist.group.WORLD
    collectives.append((name, group in on_host, dist.get_process_group_ranks(group)))
    for tensor in pytree.tree_leaves(tensors):
        if isinstance(tensor, torch.Tensor) and isinstance(tensor, OnDevice) == (group in on_host):
            raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
    return numbers_of(tensors)


def _strict(name):
    real = getattr(dist, name)

    def collective(*args, group=None, **options):
        args, options = _checked(name, group, (args, options))
        return real(*args, group=group, **options)

    return collective


def _functional_gather(real):
    def gather(tensor, gather_dim, group, *args, **options):
        mesh, dim = group
        numbers = _checked("all_gather", mesh.get_group(dim), tensor)
        return OnDevice(functional.wait_tensor(real(numbers, gather_dim, group, *args, **options)))

    return gather


def _only_on_host(name):
    real = getattr(dist, name)

    def collective(*args, group=None, **options):
        assert group in on_host, f"{name} would pickle onto whichever device is current"
        return real(*args, group=group, **options)

    return collective


def _batch(operations, real=dist.batch_isend_irecv):
    """NCCL gives one handle for a whole batch."""
    for operation in operations:
        assert isinstance(operation.tensor, OnDevice)
        operation.tensor = operation.tensor.numbers
    works = real(operations)
    return [types.SimpleNamespace(wait=lambda: [works.pop().wait() for _ in range(len(works))])]


dist.new_subgroups_by_enumeration = _new_subgroups
dist.batch_isend_irecv = _batch
dist.get_backend = lambda group=None: "gloo" if group in on_host else "nccl"
dist.ProcessGroup._device_types = property(
    lambda group: [DEVICE_OF_NUMBERS if group in on_host else DEVICE]
)
for _name in ("all_to_all_single", "all_reduce", "all_gather", "broadcast", "send", "recv"):
    setattr(dist, _name, _strict(_name))
for _name in ("all_gather_single", "reduce_scatter_single"):
    setattr(dist, _name, _strict(_name))
functional.all_gather_single = _functional_gather(functional.all_gather_single)
for _name in ("all_gather_object", "broadcast_object_list", "gather_object"):
    setattr(dist, _name, _only_on_host(_name))
