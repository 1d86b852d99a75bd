"""What a trial's result depends on, besides its settings."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import torch

from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.model.weights import weights_of
from curvgan._runs.scores.features import is_a_file
from curvgan._runs.settings.fields import Settings
from curvgan._runs.sources.fingerprints import Code, changed_files, digests_of_files, edits_since, live_code_of
from curvgan._runs.sources.objects import Given, holds_its_players
from curvgan._runs.store.folder import RunFolder
from curvgan._torch.private.trees import tensors_in
from curvgan.data._listing import digest

_LIVE_FEATURES = "live features"
_FILES = "files"  # This entry of the code has the files that the model's own flags name.


class Origin(NamedTuple):
    """Digests of the data, the starting weights, the user's code for the model and the method, and a file of features.

    Attributes:
        start: The digest of the starting weights, or ``None`` if they follow from the seed.
    """

    data: str | None
    start: str | None
    code: Code
    features: str | None

    @classmethod
    def of(cls, trainer: Trainer, features: str | Given) -> "Origin":
        """Take the digests from a trainer that has not yet taken a step or loaded a checkpoint."""
        names = str(features), str(features).rpartition(":")[0]
        files = [Path(name).expanduser() for name in names if is_a_file(name)]
        code = trainer.code | ({_FILES: trainer.files} if trainer.files else {})
        return cls(trainer.data, _digest_of_start(trainer), code, digest(files) if files else None)

    def with_live_code(self, settings: Settings, features: str | Given) -> "Origin":
        """Add the digests of models and methods that were given as objects, before the origin is stored.

        Objects cannot be edited while a comparison runs, so only a later comparison needs those.
        """
        own = {_LIVE_FEATURES: features.steady_digests()} if isinstance(features, Given) else {}
        return self._replace(code=self.code | live_code_of(settings) | own)

    def without_outputs(self, settings: Settings) -> "Origin":
        """Leave out the files that have changed while the comparison ran, since the model writes those."""
        if _FILES not in self.code:
            return self
        now = digests_of_files(settings, self.code[_FILES])
        steady = {name: own for name, own in self.code[_FILES].items() if now.get(name) == own}
        return self._replace(code=self.code | {_FILES: steady})

    def changes_since(self, earlier: "Origin", settings: Settings, features: str | Given) -> list[str]:
        changes = [] if earlier.data == self.data else ["the data"]
        changes += [] if earlier.start == self.start else [settings.init_from or "the networks' starting weights"]
        changes += [] if earlier.features == self.features else [str(features)]
        changes += changed_files(earlier.code.get(_FILES, {}), self.code.get(_FILES, {}))
        if isinstance(features, Given):
            changes += features.changes_since(earlier.code.get(_LIVE_FEATURES, {}))
        return changes + edits_since(earlier.code, settings)


def _digest_of_start(trainer: Trainer) -> str | None:
    if trainer.settings.init_from is not None:
        path = Path(trainer.settings.init_from)
        return digest([RunFolder(path).current().checkpoint if path.is_dir() else path])
    if not holds_its_players(trainer.settings, trainer.game):
        return None
    found = hashlib.sha256()
    for tensor in tensors_in(weights_of(trainer.game)):
        found.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()[:32]
