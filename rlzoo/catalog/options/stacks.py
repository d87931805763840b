"""The options of a stack of dense layers. Encoders, necks, heads and critics all have one."""

from typing import Literal

from rlzoo.catalog.options.declaration import Need, Options, Scope, option
from rlzoo.catalog.options.types import (
    Activation,
    Depth,
    Init,
    Maybe,
    Positive,
    Width,
    Widths,
    Word,
)

_BUILT = Need("layers of its own", lambda o, s: o.is_built())


class StackOptions(Options):
    hiddens: Widths = option([], "Widths of the dense layers.", needs=_BUILT, changes="tensors")
    activation: Activation = option(
        "relu",
        "Activation after each layer.",
        needs=Need("a hidden layer", lambda o, s: o.uses_activation(s)),
    )
    norm: bool = option(
        False,
        "Layer norm before each activation.",
        needs=Need("a plain hidden layer", lambda o, s: o.has_plain_layers(s)),
    )
    norm_after: bool = option(
        False,
        "Put that norm after the activation instead.",
        needs=Need("norm=true and a dense layer", lambda o, s: o.has_dense_norms(s)),
    )
    norm_eps: Positive = option(
        1e-3,
        "Epsilon of the norms.",
        needs=Need("norm=true or a block with norms", lambda o, s: o.has_norms(s)),
    )
    bias: bool = option(
        True,
        "Whether the layers have biases.",
        needs=Need("a hidden layer that is not SimbaV2's", lambda o, s: o.may_have_biases(s)),
    )
    init: Init = option(
        "default",
        "Initialiser of the weights; SimBa's blocks keep he_normal.",
        needs=Need("a hidden layer", lambda o, s: o.uses_init(s)),
        changes="training",
    )
    bias_init: Init = option(
        "default",
        "Initialiser of the biases.",
        needs=Need("a hidden layer with a bias", lambda o, s: o.has_biases(s)),
        changes="training",
    )
    block: Word[Literal["dense", "simba", "simba-v2", "bro", "renorm"]] = option(
        "dense",
        "Plain layers; a stem and residual blocks for each width, as in SimBa, SimbaV2 or BRO; "
        "or layers between batch renormalisations, as in CrossQ.",
        needs=Need("a dense hidden layer", lambda o, s: o.has_dense_layers(s)),
    )
    blocks: Depth = option(
        1,
        "Residual blocks for each width.",
        needs=Need("block=simba, simba-v2 or bro", lambda o, s: o.has_residual_blocks(s)),
    )

    # Which layers these options describe. A part with more kinds of layer overrides some.

    def is_built(self) -> bool:
        return True

    def has_dense_layers(self, scope: Scope) -> bool:
        return self.is_built() and bool(self.hiddens)

    def has_layers(self, scope: Scope) -> bool:
        return self.has_dense_layers(scope)

    def has_plain_layers(self, scope: Scope) -> bool:
        return self.has_dense_layers(scope) and self.block == "dense"

    def has_residual_blocks(self, scope: Scope) -> bool:
        return self.has_dense_layers(scope) and self.block in ("simba", "simba-v2", "bro")

    def has_dense_norms(self, scope: Scope) -> bool:
        return self.norm and self.has_dense_layers(scope) and self.block == "dense"

    def has_norms(self, scope: Scope) -> bool:
        in_blocks = self.has_dense_layers(scope) and self.block not in ("dense", "simba-v2")
        return in_blocks or (self.norm and self.has_plain_layers(scope))

    def may_have_biases(self, scope: Scope) -> bool:
        return self.has_plain_layers(scope) if self.block == "simba-v2" else self.has_layers(scope)

    def has_biases(self, scope: Scope) -> bool:
        return self.bias and self.may_have_biases(scope)

    def uses_activation(self, scope: Scope) -> bool:
        return self.has_dense_layers(scope)

    def uses_init(self, scope: Scope) -> bool:
        return self.has_layers(scope)


class OutputOptions(StackOptions):
    """Hidden layers, then a plain dense layer."""

    projection: Maybe[Width] = option(
        None, "Width of a first dense layer with layer norm and tanh, as in DrQ-v2.", needs=_BUILT
    )
    output_bias: bool = option(True, "Whether the last layer has a bias.", needs=_BUILT)
    output_init: Init = option(
        "default", "Initialiser of the last layer's weights.", needs=_BUILT, changes="training"
    )
    output_bias_init: Init = option(
        "default",
        "Initialiser of the last layer's bias.",
        needs=Need("a last layer with a bias", lambda o, s: o.is_built() and o.output_bias),
        changes="training",
    )

    def has_layers(self, scope: Scope) -> bool:
        return self.has_dense_layers(scope) or (self.is_built() and self.projection is not None)

    def may_have_biases(self, scope: Scope) -> bool:
        return super().may_have_biases(scope) or (self.is_built() and self.projection is not None)

    def is_on_sphere(self) -> bool:
        return self.block == "simba-v2" and bool(self.hiddens)
