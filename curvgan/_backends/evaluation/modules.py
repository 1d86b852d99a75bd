"""Sees the modules that a loss calls, in order to name them, to vet them, and to keep their state for a rollback.

Only a global hook sees every module before it runs, and that slows each module's call. The players' own modules need
none, since their state is kept beforehand. So once a loss has been seen to call no others, the running module is read
off Python's stack at each PyTorch call. The hook comes back as soon as that shows a stranger.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType

from torch import nn

from curvgan._backends.evaluation import guards
from curvgan._backends.evaluation.layers import LayerTracker
from curvgan._torch.private.custom_functions import in_custom_forward
from curvgan._torch.private.modules import innermost_module, running_modules
from curvgan._torch.undo.snapshot import Snapshot


@dataclass
class KnownModules:
    """The players' modules, and what earlier calls of the loss have shown.

    Attributes:
        names: Each module's path, by its id.
        were_watched: Whether a call of the loss has run to its end under the hook.
        is_unusual: Whether the loss has called another module, or one that spans several devices, or has needed
            the hook part of the way through.
    """

    names: Mapping[int, str]
    were_watched: bool = False
    is_unusual: bool = False

    @property
    def need_the_hook(self) -> bool:
        return self.is_unusual or not self.were_watched


class ModuleWatch(ExitStack):
    """Watches the modules during one call of the loss, which is made inside the function ``since``.

    Attributes:
        called: The ids of the modules that have run since the hook was added.
    """

    def __init__(self, known: KnownModules, layers: LayerTracker, snapshot: Snapshot, since: CodeType) -> None:
        super().__init__()
        self._known = known
        self._layers = layers
        self._snapshot = snapshot
        self._since = since
        self._innermost: nn.Module | None = None
        self._is_hooked = False
        self.called: set[int] = set()

    def add_the_hook(self) -> None:
        """See every module from now until this block ends, and take note of those that are running already."""
        if not self._is_hooked:
            self._is_hooked = True
            self.enter_context(self._layers.tracking(self._on_call))
            self._layers.move_to(None, False)
            # The hook does not see these modules end, so later calls of the loss have it from their start.
            for module in running_modules(self._since):
                self._known.is_unusual = True
                self._layers.enter(module)
                self._on_call(module)

    def look(self) -> None:
        """Without the hook, find out which module makes the present PyTorch call. A handler must call this itself."""
        if not self._is_hooked and (module := innermost_module(self._since, 3)) is not self._innermost:
            self._innermost = module
            is_in_function = in_custom_forward()
            self._layers.move_to(module, is_in_function)
            if module is not None and (is_in_function or id(module) not in self._known.names):
                self._meet(module)

    def _meet(self, module: nn.Module) -> None:
        if id(module) in self._known.names:
            guards.vet_module(module, self._layers)
        else:
            self.add_the_hook()

    def _on_call(self, module: nn.Module) -> None:
        if id(module) not in self._known.names or isinstance(module, nn.DataParallel | nn.SyncBatchNorm):
            self._known.is_unusual = True
        guards.vet_module(module, self._layers)
        self.called.add(id(module))
        self._snapshot.keep_module(module)
