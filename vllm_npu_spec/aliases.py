"""Type names that the package shares."""

from typing import Any, TypeAlias

# An `nn.Module` of vLLM's. Its models and layers share methods and fields by convention alone.
VllmModule: TypeAlias = Any
