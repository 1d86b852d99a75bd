"""``curvgan doctor``."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from curvgan._cli.output import progress, write_json
from curvgan._runs.settings.usage import require_writable
from curvgan._tools.doctor.entry import doctor


@dataclass(kw_only=True)
class Doctor:
    """Try the package on this machine against a float64 reference. Exits with 1 on a wrong result."""

    device: str | None = None
    """cpu, cuda, cuda:N or mps. By default the GPU, if there is one."""
    compile: bool = True
    """Also try the compiled parts, which take most of the few minutes."""
    json: Path = Path("doctor.json")
    """Where to write the results, to attach to a bug report."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""

    def run(self) -> int:
        require_writable("--json", self.json)
        with progress() as tell:
            report = doctor(self.device, compile=self.compile, tell=tell)
        write_json(self.json, report.to_dict())
        print(report.text(width=None), f"Saved {self.json}", sep="\n\n")
        return 0 if report.ok else 1
