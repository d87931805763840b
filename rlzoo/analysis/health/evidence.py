"""All that diagnose's findings are drawn from."""

from dataclasses import dataclass

from rlzoo.analysis.health.input_fit import InputFit
from rlzoo.analysis.health.report import Diagnosis, LayerHealth
from rlzoo.analysis.health.survey import Survey
from rlzoo.analysis.health.units import LayerStatistics

# A narrower layer, such as a gate or a squashed action, is meant to be low in rank or to saturate.
_NARROWEST = 8


@dataclass(frozen=True)
class Evidence:
    diagnosis: Diagnosis
    survey: Survey
    #: How far another observation moves the outputs, against their size. None if all are the same.
    response: float | None
    #: The effective rank of the observations less their mean.
    variety: int
    #: Whether the layer that gives the action is made of zeros by design, and still is.
    starts_blind: bool
    fits: list[InputFit]

    @property
    def hidden(self) -> list[tuple[LayerHealth, LayerStatistics]]:
        """The layers whose units are judged."""
        pairs = zip(self.diagnosis.layers, self.survey.layers.units.values(), strict=False)
        return [
            (layer, units)
            for layer, units in pairs
            if layer.hidden and layer.activation and units.samples and units.count >= _NARROWEST
        ]
