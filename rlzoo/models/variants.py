"""The `policy` factory: a Policy, or the variant that an option made for one peer asks for."""

from rlzoo.catalog.options.families import PolicyOptions
from rlzoo.catalog.options.heads import StochasticOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.models.either_layout import EitherLayoutPolicy, read_channels_first
from rlzoo.models.no_final_linear import ending_in_outputs
from rlzoo.models.policy import Policy
from rlzoo.nn.context import BuildContext


def build_policy(settings: Settings, context: BuildContext) -> Policy:
    family, encoder, head = Policy, settings.groups["encoder"], settings.groups["head"]
    options = settings.group("", PolicyOptions)
    if names := options.either_layout:
        family, context = EitherLayoutPolicy, read_channels_first(names, context)
    context = context.reading(options.actor_reads, "actor")
    if isinstance(head, StochasticOptions) and not head.final_linear:
        encoder = ending_in_outputs(encoder, head, context)
    return family(encoder, settings, context)
