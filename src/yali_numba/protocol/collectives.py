from ..collectives import *  # noqa: F403
from ..collectives import Collective

CollectiveSpec = Collective
Collective.rooted = property(lambda self: "root" in self.parameters)  # type: ignore[attr-defined]
