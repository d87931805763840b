"""A policy from its options."""

from dataclasses import replace

from rlzoo.catalog.options.factories import PolicyOptions
from rlzoo.catalog.options.heads import StochasticOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.models.either_layout import EitherLayoutPolicy
from rlzoo.models.policy import Policy
from rlzoo.nn.context import BuildContext, with_encoder_leaves
from rlzoo.nn.heads.gaussian import output_widths, stochastic_layout


def build_policy(settings: Settings, context: BuildContext) -> Policy:
    options, head = settings.group("", PolicyOptions), settings.groups["head"]
    context = with_encoder_leaves(context, options.mask is True)
    if isinstance(head, StochasticOptions) and not head.final_linear:
        width = sum(output_widths(stochastic_layout(head, context), head))
        context = replace(context, final_width=width)
    family = EitherLayoutPolicy if options.either_layout else Policy
    policy = family(settings, replace(context, inference_only=False))
    return policy.for_inference() if context.inference_only else policy
