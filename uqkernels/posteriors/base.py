"""What all posteriors share."""

import warnings
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from torch import Tensor, nn

from uqkernels._core import storage

_P = TypeVar("_P", bound="Posterior")


class Posterior(ABC):
    """A Gaussian over some of a model's parameters, whose mean is the model's own values.

    Attributes:
        likelihood: the name of the likelihood with which it was fitted, or None.
        noise_var: for regression, the variance of the observation noise, or None.
    """

    likelihood: str | None = None
    noise_var: Tensor | None = None
    _had_output: bool | None = None  # Whether the fit was given `output`.

    def save(self, path: storage.PathLike) -> None:
        """Writes a safetensors file. If that is interrupted, a file already at `path` stays whole."""
        storage.write(path, self._kind(), self._state())

    @classmethod
    def load(cls: type[_P], path: storage.PathLike) -> _P:
        """The posterior that `save` wrote. No code in the file is run."""
        return cls._from_state(storage.read(path, cls._kind()))

    def _check_noise(self, *, has_output: bool) -> None:
        """Functions cannot be compared, so this sees only whether there is one."""
        if self.noise_var is not None and self._had_output not in (None, has_output):
            warnings.warn(
                f"the posterior was fitted {'without' if has_output else 'with'} output=, unlike this "
                "Predictor, so its noise_var may be in other units. Give both the same one, or calibrate.",
                stacklevel=2,
            )

    def _state(self) -> dict[str, Any]:
        fitted = {"likelihood": self.likelihood, "noise_var": self.noise_var, "had_output": self._had_output}
        return {"kind": self._kind(), "contents": self._pack(), **fitted}

    @classmethod
    def _kind(cls) -> str:
        """The name of the public class that this one is, or derives from."""
        return next(x.__name__ for x in cls.__mro__ if Posterior in x.__bases__)

    @classmethod
    def _from_state(cls: type[_P], state: dict[str, Any]) -> _P:
        kinds = {x._kind(): x for x in Posterior.__subclasses__()}
        posterior: Any = (kinds[state["kind"]] if cls is Posterior else cls)._unpack(state["contents"])
        posterior.likelihood, posterior.noise_var = state["likelihood"], state["noise_var"]
        posterior._had_output = state.get("had_output")
        return posterior

    @abstractmethod
    def _pack(self) -> dict[str, Any]:
        """All but the attributes above, as JSON values and tensors, nested in any way."""

    @classmethod
    @abstractmethod
    def _unpack(cls: type[_P], contents: dict[str, Any]) -> _P:
        """The inverse of `_pack`. It must go on reading every layout that was ever released."""

    @abstractmethod
    def _check(self, model: nn.Module) -> None:
        """Raises, naming the parameter, unless this posterior fits the model."""
