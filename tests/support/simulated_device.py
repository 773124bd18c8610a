"""A simulated accelerator, "sim", that computes on the CPU and is as strict as CUDA.

After `register()`, "sim:0" and "sim:1" work wherever torch takes a device, and `torch.accelerator`
and Accelerate find them. Registration cannot be undone, so the tests that need it live in
`tests/device/`, which has a pytest run of its own.

A tensor on the device is a plain `torch.Tensor` over host memory that is labelled as "sim". Each
kernel checks its arguments' devices, labels them as CPU tensors, and calls the CPU's kernel. A
tensor subclass would be simpler, but code that tests `type(x) is torch.Tensor` would then take
other paths than it takes on a GPU, and `Module.to` would replace the parameters.

As on CUDA:

- Mixing devices raises. CPU scalars (0-dim) in elementwise operations and CPU indices are allowed.
- `.numpy()` raises, and a generator draws only on its own type of device.
- Each index has its own default generator.

Unlike on CUDA, a seed gives the same numbers as on the CPU, so results can be compared. There are
no streams and no compilation, sparse tensors are dense, and autocast covers only common operations.
"""

import ctypes
import functools
import warnings
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch.utils import backend_registration, dlpack
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "sim"
DEVICE_COUNT = 2

aten = torch.ops.aten
DispatchKey = torch.DispatchKey
CPU = torch.device("cpu")
CpuGenerator = torch.Generator

# Counting transfers


@dataclass
class Transfers:
    """How often data crossed between the host and the device."""

    reads: int = 0
    """Operations that make the host wait: `.item()`, `.cpu()`, `bool(x)`, `nonzero` and so on."""
    uploads: int = 0
    """Copies from the host to the device."""


_counters = []


@contextmanager
def count_transfers():
    """Yield a `Transfers` that counts what happens inside the block."""
    transfers = Transfers()
    _counters.append(transfers)
    try:
        yield transfers
    finally:
        _counters.pop()


def _note_read():
    for transfers in _counters:
        transfers.reads += 1


def _note_upload():
    for transfers in _counters:
        transfers.uploads += 1


# Labelling memory


class _DLTensorHead(ctypes.Structure):
    """The first fields of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
    )


_DLPACK_DEVICE_TYPES = {"cpu": 1, NAME: 12}  # kDLCPU and kDLExtDev
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(tensor, device):
    """Return a tensor on `device` that shares the memory of `tensor`."""
    capsule = dlpack.to_dlpack(tensor)
    head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.device_type = _DLPACK_DEVICE_TYPES[device.type]
    head.device_id = device.index or 0

    relabelled = torch._C._from_dlpack(capsule)
    torch._C._set_conj(relabelled, tensor.is_conj())
    torch._C._set_neg(relabelled, tensor.is_neg())
    return relabelled


def _is_simulated(tensor):
    return tensor.device.type == NAME


def _on_host(tensor):
    return _relabel(tensor, CPU) if _is_simulated(tensor) else tensor


# The `torch.sim` module and generators


class DeviceModule:
    """What `torch.cuda` is for CUDA. torch publishes it as `torch.sim`."""

    def __init__(self):
        self.index = 0
        self.default_generators = [CpuGenerator() for _ in range(DEVICE_COUNT)]

    def resolve(self, device=None):
        """Return `device` with an index, which is the current one if it names none."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is None:
            index = self.index
        if index >= DEVICE_COUNT:
            raise RuntimeError(f"invalid device ordinal: {NAME}:{index}")
        return torch.device(NAME, index)

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return DEVICE_COUNT

    def current_device(self):
        return self.index

    def set_device(self, device):
        self.index = self.resolve(device).index

    @contextmanager
    def device(self, device):
        previous = self.index
        self.set_device(device)
        try:
            yield
        finally:
            self.index = previous

    def synchronize(self, device=None):
        _note_read()

    def empty_cache(self):
        """Do nothing, as no memory is cached."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed):
        self.default_generators[self.index].manual_seed(seed)

    def manual_seed_all(self, seed):
        for generator in self.default_generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generators[self.resolve(device).index].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[self.resolve(device).index].set_state(state)


_module = DeviceModule()
# A kernel receives a new Python object for a generator, so they are known by their C++ address.
_device_generators = weakref.WeakValueDictionary()


class _DeviceGenerator(CpuGenerator):
    """A CPU generator that reports a simulated device."""

    device = None


class _GeneratorType(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, CpuGenerator)


class Generator(metaclass=_GeneratorType):
    """Replaces `torch.Generator`, which a backend written in Python cannot extend."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return CpuGenerator(device)

        generator = _DeviceGenerator()
        generator.device = torch.device(device)
        _device_generators[generator._cdata] = generator
        return generator


@contextmanager
def _drawing_on(device, generator):
    """Make the CPU's default generator continue `generator`, or else the device's default one."""
    if generator is None:
        generator = _module.default_generators[device.index]
    elif generator._cdata not in _device_generators:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")

    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _reject_device_generators(op):
    """Return a CPU kernel for the random `op` that raises if it is given a device's generator."""
    original = torch.library.get_kernel(op, "CPU")

    def kernel(keys, *args, **kwargs):
        generator = kwargs.get("generator")
        if generator is not None and generator._cdata in _device_generators:
            raise RuntimeError(f"Expected a 'cpu' device type for generator but found '{NAME}'")
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


# Kernels

# Their CPU kernels only compute sizes and strides, so they serve any device as they are.
_METADATA_OPS = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_", "is_set_to"),
}
# Their second argument is a list of indices, which may be on the CPU.
_INDEXING_OPS = {"index", "index_put_", "_index_put_impl_"}
# Like elementwise operations, they accept a 0-dim CPU tensor as a number.
_SCALAR_OPS = {*_INDEXING_OPS, "fill_", "masked_fill_", "index_fill_", "floor_divide", "where"}
# Their result, or its shape, is needed on the host.
_READING_OPS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
# Their generic forms look for a vendor's library, so they go straight to the CPU's.
_VENDOR_OPS = {"convolution", "convolution_backward", "native_group_norm"}

_CPU_AUTOCAST = torch.DispatchKeySet(DispatchKey.AutocastCPU)


def _name_of(op):
    return op.overloadpacket.__name__


@functools.cache
def _accepts_cpu_scalars(op):
    functional = getattr(aten, _name_of(op).removesuffix("_"), op.overloadpacket)
    overloads = [getattr(functional, name) for name in functional.overloads()]
    is_elementwise = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return is_elementwise or _name_of(op) in _SCALAR_OPS


def _common_device(op, args, kwargs):
    """Return the device of the arguments, or raise as CUDA does if they are on several."""
    checked = list(args)
    if _name_of(op) in _INDEXING_OPS:
        checked[1] = [index for index in args[1] if index is not None and not index.is_cpu]
    tensors = [leaf for leaf in tree_leaves((checked, kwargs)) if isinstance(leaf, torch.Tensor)]

    if _accepts_cpu_scalars(op):
        first_is_needed = _name_of(op).endswith("_") or _name_of(op) in _INDEXING_OPS
        needed = args[0] if first_is_needed else kwargs.get("out")
        tensors = [x for x in tensors if x is needed or x.ndim or not x.is_cpu]

    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {found} (in {op})"
        )
    return devices.pop() if devices else _module.resolve(kwargs.get("device"))


def _waits_for_device(op, args):
    if _name_of(op) == "index":
        masks = [index for index in args[1] if index is not None and index.dtype is torch.bool]
        return any(map(_is_simulated, masks))
    return _name_of(op) in _READING_OPS


def _run_on_host(op, *args, **kwargs):
    """Run `op` with the CPU's kernel, and return its results on the arguments' device."""
    device = _common_device(op, args, kwargs)
    if _waits_for_device(op, args):
        _note_read()

    originals = {}

    def to_host(tensor):
        host = _on_host(tensor)
        originals[id(host)] = tensor
        return host

    host_args, host_kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = CPU

    # Memory that came through DLPack cannot grow, so empty `out=` tensors get memory of their own.
    for name, value in kwargs.items():
        if isinstance(value, torch.Tensor) and value.numel() == 0:
            host_kwargs[name] = torch.empty(value.shape, dtype=value.dtype, device=CPU)
            originals[id(host_kwargs[name])] = value

    drawing = nullcontext()
    if torch.Tag.nondeterministic_seeded in op.tags:
        drawing = _drawing_on(device, kwargs.get("generator"))
    if "generator" in kwargs:
        host_kwargs["generator"] = None

    # A Python number arrives unwrapped even where the overload wants a tensor, as in `x % 2`.
    if op._overloadname.startswith("Tensor") and isinstance(args[-1], int | float):
        op = op.overloadpacket

    with drawing, torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
        results = op(*host_args, **host_kwargs)

    def to_device(host):
        original = originals.get(id(host))
        if original is None:
            return _relabel(host, device)
        if original.shape != host.shape:
            original.set_(_relabel(host, device))
        return original

    return tree_map_only(torch.Tensor, to_device, results)


def _run_in_place(op, *args, **kwargs):
    return op.redispatch(torch.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _copy_from(source, target, non_blocking=False):
    if target.is_cpu:
        _note_read()
    elif source.is_cpu:
        _note_upload()
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    host = _on_host(tensor)
    if torch.Size(size).numel() > tensor.numel():
        host = host.clone()
    host.resize_(size, memory_format=memory_format)
    return tensor.set_(_relabel(host, tensor.device))


def _to_copy(tensor, **options):
    """Copy as usual, but never into pinned memory."""
    options["non_blocking"] = False
    return aten._to_copy.default._op_dk(DispatchKey.CompositeExplicitAutograd, tensor, **options)


def _sparse_as_dense(sparse_dim, dense_dim, size, indices, values, **options):
    """Return what should be a sparse tensor as a dense one, which has the same products."""
    return values.new_zeros(size).index_put_(tuple(indices), values, accumulate=True)


def _aten_ops():
    """Yield every operator that has a kernel of its own for the CPU, and the vendor operators."""
    names = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    composite = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    names -= set(composite)
    names |= {f"aten::{name}" for name in _VENDOR_OPS}

    for qualified in names:
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, name), overload or "default")


def _register_kernels(library):
    kernels = {}
    for op in _aten_ops():
        run = _run_in_place if _name_of(op) in _METADATA_OPS else _run_on_host
        kernels[op] = functools.partial(run, op)
    kernels[aten._copy_from.default] = _copy_from
    kernels[aten.resize_.default] = _resize
    kernels[aten._to_copy.default] = _to_copy
    for op, kernel in kernels.items():
        library.impl(op, kernel, "PrivateUse1")

    make_sparse = aten._sparse_coo_tensor_with_dims_and_tensors.default
    library.impl(make_sparse, _sparse_as_dense, "SparsePrivateUse1")

    # A lazy conjugate or negation is resolved by copying it, so the copy must receive it as it is.
    for key in ("Conjugate", "Negative"):
        library.impl(aten._copy_from.default, torch.library.fallthrough_kernel, key)

    # This lets `Module.to` keep its parameters, by `parameter.data = moved`.
    def can_share_data(tensor, other):
        is_plain = {type(tensor), type(other)} <= {torch.Tensor, torch.nn.Parameter}
        return is_plain and not (tensor.is_meta or other.is_meta)

    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl(aten._has_compatible_shallow_copy_type.default, can_share_data, key)

    random_ops = (aten.normal_.default, aten.uniform_.default, aten.random_.default)
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is replaced
        for op in (*random_ops, getattr(aten.random_, "from"), aten.randperm.generator_out):
            library.impl(op, _reject_device_generators(op), "CPU", with_keyset=True)


# Autocast

_HALF_PRECISION_OPS = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "einsum"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
)
_FLOAT32_OPS = ("layer_norm", "group_norm", "mse_loss", "exp", "log", "rsqrt")


def _run_with_autocast(op, *args, **kwargs):
    is_half = _name_of(op) in _HALF_PRECISION_OPS
    dtype = torch.get_autocast_dtype(NAME) if is_half else torch.float32

    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype) if is_eligible and _is_simulated(tensor) else tensor

    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _register_autocast(library, fallbacks):
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _HALF_PRECISION_OPS + _FLOAT32_OPS:
        op = getattr(aten, name).default
        library.impl(op, functools.partial(_run_with_autocast, op), "AutocastPrivateUse1")


# Registration


def _run_backward_in_the_calling_thread():
    """Bypass autograd's threads: it starts one for a backend in Python, and so none for "sim:1"."""
    run_backward = torch.autograd._engine_run_backward

    def run_without_threads(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_without_threads


def _defer_errors_in_backward():
    """Raise an error from a custom `backward` only once the backward pass has ended.

    Raised at once, it aborts the process: torch calls into a Python backend while it unwinds. An
    error in a tensor's hook still does that.
    """
    apply = torch.autograd.function.BackwardCFunction.apply

    def deferring_apply(context, *gradients):
        try:
            return apply(context, *gradients)
        except Exception as error:
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(_raise, error))
            return (None,) * len(context.needs_input_grad)

    torch.autograd.function.BackwardCFunction.apply = deferring_apply


def _raise(error):
    raise error


def _replace_native_functions():
    """Replace the functions of torch that only a backend written in C++ can serve."""
    clone_storage = torch.UntypedStorage.clone
    native_new_tensor = torch.Tensor.new_tensor

    def clone(storage):  # `copy.deepcopy` of a tensor calls this
        if storage.device.type != NAME:
            return clone_storage(storage)
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.clone().untyped_storage()

    def new_tensor(tensor, data, *, device=None, **options):  # torch would drop the index
        return native_new_tensor(tensor, data, device=device or tensor.device, **options)

    torch.UntypedStorage.clone = clone
    torch.Tensor.new_tensor = new_tensor
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    torch.Generator = Generator
    torch.accelerator.current_device_index = _module.current_device
    torch.accelerator.set_device_index = _module.set_device
    torch.accelerator.empty_cache = _module.empty_cache
    torch.accelerator.synchronize = _module.synchronize


@functools.cache  # the kernels stay registered for as long as the returned libraries live
def register():
    """Add the device to torch, for the rest of the process."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _module)

    library = torch.library.Library("aten", "IMPL")
    fallbacks = torch.library.Library("_", "IMPL")
    _register_kernels(library)
    _register_autocast(library, fallbacks)
    _replace_native_functions()
    _run_backward_in_the_calling_thread()
    _defer_errors_in_backward()
    return library, fallbacks
