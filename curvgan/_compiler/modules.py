"""Compiles a module in place."""

from torch import nn

from curvgan._compiler.calling import Compilation
from curvgan._torch.private.compilers import hidden_from_dynamo
from curvgan._torch.private.modules import calling_module, module_call_of, plain_module_call, replace_module_call

_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


class ModuleCall(Compilation):
    """Stands in for a module's call, with its hooks. Users' pickles hold this name and its two options.

    It holds no module. So a shallow copy, such as a replica of ``DataParallel``, runs on its own weights.
    """

    @hidden_from_dynamo
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.run(plain_module_call(calling_module(self)), args, kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return ModuleCall, (self.compiler.options.generate, self.compiler.options.strict)


def compile_in_place(module: nn.Module, generate: bool, strict: bool) -> None:
    """Compile a module's call.

    Its parts get the same call, for code that uses them alone, such as StyleGAN's ``G.synthesis``.
    """
    module = _unwrapped(module)
    before = module_call_of(module)
    call = ModuleCall(generate, strict)
    if before is not None and before.compiler.options == call.compiler.options:
        return
    for part in (module, *_parts_of(module)):
        if part is module or module_call_of(part) is before or module_call_of(part) is None:
            replace_module_call(part, call)


def compilation_of(module: nn.Module) -> Compilation | None:
    return module_call_of(_unwrapped(module))


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any parallel wrappers.

    A wrapper stays eager, since it only moves data and reads the autograd graph that its module has left.
    """
    return _unwrapped(module.module) if isinstance(module, _WRAPPERS) else module


def _parts_of(module: nn.Module) -> list[nn.Module]:
    """List the children that user code may call alone.

    A ``Sequential`` only calls its parts in turn, and a single layer is not worth compiling.
    """
    if isinstance(module, nn.Sequential):
        return []
    is_container = isinstance(module, nn.ModuleDict | nn.ModuleList)
    children = map(_unwrapped, module.children())
    parts = [child for child in children if is_container or next(child.children(), None) is not None]
    return [part for part in parts if is_container or not isinstance(part, nn.ModuleList)]
