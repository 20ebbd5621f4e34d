"""Expert parallelism in other libraries' trainers. Each module imports the library of its name."""

from .._compat import versions as _versions

_versions.require("torch")
