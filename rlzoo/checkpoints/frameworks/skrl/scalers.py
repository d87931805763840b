"""Which of an skrl agent's scalers stands before which model.

Version 1 calls the observation's `state_preprocessor`. In version 2 that is for a critic's states.
"""

from dataclasses import dataclass
from functools import cached_property

from rlzoo.checkpoints.frameworks.configs import Config
from rlzoo.checkpoints.frameworks.framework import Saved
from rlzoo.checkpoints.frameworks.layers import Dense, Layer, Normaliser, Recurrent
from rlzoo.checkpoints.frameworks.skrl import roles
from rlzoo.checkpoints.frameworks.skrl.definitions import Definition
from rlzoo.checkpoints.frameworks.weights import Weights
from rlzoo.checkpoints.questions import Told
from rlzoo.errors import Obstacle

_OBSERVATION, _STATE = "observation_preprocessor", "state_preprocessor"
_SHARED = "shared_state_preprocessor"
SCALERS = (_OBSERVATION, _STATE, _SHARED)


@dataclass
class Scalers:
    saved: Saved
    config: Config
    #: The width of an action, which a Q critic reads too.
    actions: int
    told: Told

    def is_missing(self, definition: Definition) -> bool:
        """Whether the YAML gives the policy one that the file lacks."""
        name = self._policys(definition)
        return bool(self.config.get(f"agent.{name}")) and not self.saved.has(name)

    def of_policy(self, definition: Definition, layers: list[Layer]) -> list[Layer]:
        if (scaler := self._found.get(self._policys(definition))) is None:
            return []
        if _reads(layers) in (None, scaler.mean.numel()):
            if not (self._in_version_2 or self.config):
                self.told.notes.append(
                    f"Its {_STATE} is taken to scale the policy's input, as in skrl 1."
                )
            return [scaler]
        if not self._in_version_2 and self._a_critic_reads(scaler.mean.numel()):
            return []
        raise Obstacle("its first layer does not read the observation as its scaler leaves it")

    def of_critic(self, definition: Definition, layers: list[Layer]) -> list[Layer]:
        names = [_OBSERVATION, _STATE] if self._in_version_2 else [_SHARED, _STATE]
        if self._in_version_2 and definition:
            names = [_STATE if "STATES" in definition.source else _OBSERVATION]
        for scaler in (self._found[name] for name in names if name in self._found):
            size = scaler.mean.numel()
            if _reads(layers) in (None, size, size + self.actions * (not self.saved.has("value"))):
                return [scaler]
        return []

    def _policys(self, definition: Definition) -> str:
        reads_states = not self._in_version_2 or (definition and "STATES" in definition.source)
        return _STATE if reads_states else _OBSERVATION

    @cached_property
    def _in_version_2(self) -> bool:
        return _OBSERVATION in self._found or _OBSERVATION in self.config.get("agent", {})

    @cached_property
    def _found(self) -> dict[str, Normaliser]:
        found = {name: self._normaliser(name) for name in SCALERS if self.saved.has(name)}
        # Version 2 saves an empty one for an environment without states.
        return {name: scaler for name, scaler in found.items() if scaler.mean.numel()}

    def _normaliser(self, name: str) -> Normaliser:
        own = Weights(self.saved.tensors)
        mean, var = (own.tensor(f"{name}.running_{part}") for part in ("mean", "variance"))
        # Version 2 reads a YAML of version 1 as if it named the observation's.
        stated = name if self.config.get(f"agent.{name}") else _STATE
        settings = self.config.part(f"agent.{stated}_kwargs")
        eps, clip = float(settings.get("epsilon", 1e-8)), float(settings.get("clip_threshold", 5))
        return Normaliser(mean, var, eps, "std", clip, own.left.get(f"{name}.current_count"))

    def _a_critic_reads(self, width: int) -> bool:
        critics = (self.saved.under(role) for role in ("value", *roles.Q_CRITICS))
        firsts = (next((x for x in own.values() if x.dim() == 2), None) for own in critics)
        return any(x is not None and x.shape[1] in (width, width + self.actions) for x in firsts)


def _reads(layers: list[Layer]) -> int | None:
    """None for an image."""
    return layers[0].inputs if isinstance(layers[0], Dense | Recurrent) else None
