"""A bare state dict as a network: an actor's layers in a row, with any std and critics."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from gymnasium import spaces
from torch import Tensor

from rlzoo.checkpoints.answers import Answers, LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.named_tensors import loose_values, named_buffers
from rlzoo.checkpoints.containers.pickled_modules import PickledModule
from rlzoo.checkpoints.containers.pickles import PickledObject
from rlzoo.checkpoints.counting import ParameterCount, count_saved, statistics
from rlzoo.checkpoints.frameworks.bare.blocks import (
    Block,
    blocks_of,
    in_running_order,
    runs_in_a_row,
    steps_through,
    take_block_answers,
)
from rlzoo.checkpoints.frameworks.bare.roles import SCALE, roles_of
from rlzoo.checkpoints.frameworks.framework import Framework, state_dict_framework
from rlzoo.checkpoints.policy.draft import ACTIVATION, take_activation
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, SavedLayer, stacked
from rlzoo.checkpoints.policy.network import NATURE, Network, atari_frames, with_strides
from rlzoo.checkpoints.policy.observations import is_given_pixels, pixel_scale
from rlzoo.checkpoints.policy.outputs import with_unknown_outputs
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.checkpoints.policy.steps import as_layers, is_sequential
from rlzoo.custom.calling.attributes import AttributeValue
from rlzoo.errors import RebuildError, RlzooError, choose, shorten
from rlzoo.spaces.leaves import size_of
from rlzoo.torch_tools.targets import target_networks
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import ACTOR, CRITIC, OBSERVATION, STORED, last_part, says

_OWN_CODE = "give its class as MODEL, and this file as --weights"
_FIRST_LAYER = "first_layer"
_BOUNDS = ("action_scale", "action_bias")
#: TorchRL's free log-std.
_FREE_SCALE = "state_independent_scale"


class _Reader:
    def __init__(self, contents: Contents, answers: Answers) -> None:
        self.contents, self.answers = contents, answers
        targets = tuple(f"{target}." for target in target_networks(contents.tensors))
        online = {n: x for n, x in contents.tensors.items() if not n.startswith(targets)}
        self.statistics = _normalisers(online)
        self.weights = LayerReader({n: x for n, x in online.items() if n not in self.statistics})
        self.roles = roles_of(self.weights.left)
        #: Whether the file is an nn.Sequential, to which no code adds anything.
        self.is_whole = is_sequential(PickledModule(contents.tree))
        self.made = self._blocks(self.roles.acting)
        if not (own := [block for block in self.made if block.layers]):
            raise RebuildError("it holds a critic, and no policy")
        self.blocks = in_running_order(own, contents.keeps_order)
        if contents.keeps_order:
            self._refuse_side_branches(own)
        self._refuse_hidden_critic()

    def network(self) -> Network:
        layers = self._layers(self.blocks, self.made)
        self._require_policy(layers)
        network = self._with_head(layers)
        with optional_critic(self.answers):
            self._add_critics(network)
        take_block_answers(self.answers)
        self._settle_activation(network)
        self._observe(network, layers[0])
        if not self.is_whole:
            names = shorten(", ".join(block.name for block in self.blocks), 200)
            norms = ", and its norms to be LayerNorms" if any(x.norm for x in layers) else ""
            self.answers.notes.append(
                f"Its layers are taken to run in a row{names and f' ({names})'}{norms}. If its "
                f"forward does otherwise, {_OWN_CODE}."
            )
        return network

    def _refuse_side_branches(self, made: list[Block]) -> None:
        """A layer that keeps the width fits into the row, whether or not it belongs there."""
        first, last = self.blocks[0], self.blocks[-1]
        has_branches = self.roles.critics or self.roles.is_actors(last.name)
        if not has_branches or made.index(first) > made.index(last):
            return
        for block in made[made.index(last) + 1 :]:
            others = [other for other in self.blocks if other is not block]
            if runs_in_a_row(others) and not self.roles.is_actors(block.name):
                raise RebuildError(
                    f"it does not show whether its {shorten(block.name)} runs before "
                    f"{shorten(last.name)}, or on another branch"
                )

    def _refuse_hidden_critic(self) -> None:
        """Layers with a critic's name that give features, and no value, may be the policy's."""
        outputs, features = self.blocks[-1].layers[-1].weight.shape[:2]
        weights = (self.weights.left.get(f"{name}.weight") for name in self.roles.critics)
        if {len(x) for x in weights if x is not None} == {features} != {outputs}:
            raise RebuildError(
                f"its {shorten(self.roles.critics[-1])} is named as a critic's, but gives as many "
                f"features as {shorten(self.blocks[-1].name)} reads"
            )

    def _blocks(self, names: list[str]) -> list[Block]:
        return blocks_of(names, self.weights, self.contents.tree, self.answers)

    def _layers(self, blocks: list[Block], made: list[Block]) -> list[Dense | Conv]:
        norms = [block for block in made if not block.layers]
        return as_layers(steps_through(blocks, norms, made, self.answers))

    def _require_policy(self, layers: list[Dense | Conv]) -> None:
        inputs, outputs = layers[0].weight.shape[1], len(layers[-1].weight)
        holder = f"{self.contents.path.stem}.{self.roles.prefix}"
        if outputs == 1 and says(holder, CRITIC) and not says(holder, ACTOR):
            raise RebuildError("by its name it holds a critic, and no policy")
        first = self.weights.left.get(f"{next(iter(self.roles.critics), '')}.weight")
        reads_outputs = first is not None and first.shape[1:] == (outputs,) != (inputs,)
        if reads_outputs and not any(map(self.roles.is_actors, self.roles.acting)):
            raise RebuildError("its layers end in a value, and none is named as a policy's")

    def _with_head(self, layers: list[Dense | Conv]) -> Network:
        answers, (*hidden, out) = self.answers, layers
        last = out.activation if self.is_whole or out.activation != "none" else None
        stds = [step for block in self._blocks(self.roles.stds) for step in block.layers]
        if stds and (last or [x.weight.shape for x in stds] != [out.weight.shape] or out.folded):
            raise RebuildError("its means and its stds are not two plain layers on one input")
        free = None if stds else self._take(self._is_free_std, len(out.weight))
        scale = self._take(lambda name: last_part(name) == "action_scale")
        bias = self._take(lambda name: last_part(name) == "action_bias")
        if scale is not None and bias is not None:
            scale, bias = (x.flatten().expand(len(out.weight)) for x in (scale, bias))
            answers.act, last = answers.saved_box(bias - scale, bias + scale), "tanh"
            answers.options.setdefault("head.rescale", True)
        elif scale is not None or bias is not None:
            raise RebuildError(f"it has only one of {' and '.join(_BOUNDS)}")
        actor = with_strides([*hidden, stacked(out, *stds) if stds else out], NATURE)
        if self._duels and answers.act is None:
            return Network(actor, answers.discrete(len(out.weight)), options={"head.kind": "q"})
        return with_unknown_outputs(
            actor,
            answers,
            last=last,
            scores="stochastic" if self.roles.critics and not self._duels else "q",
            std=free,
            doubled=bool(stds),
            is_whole=self.is_whole,
        )

    @property
    def _duels(self) -> bool:
        return self.roles.is_dueling and bool(self.roles.critics)

    def _is_free_std(self, name: str) -> bool:
        own = name.removeprefix(self.roles.prefix)
        return (says(own, SCALE) or last_part(own) == _FREE_SCALE) and not says(own, CRITIC)

    def _take(self, is_named: Callable[[str], bool], size: int | None = None) -> Tensor | None:
        for name, tensor in self.weights.left.items():
            if is_named(name) and size in (None, tensor.numel()):
                return self.weights.tensor(name)
        return None

    def _add_critics(self, network: Network) -> None:
        made = self._blocks(self.roles.critics)
        chains: list[list[Block]] = []
        for block in (block for block in made if block.layers):
            if chains and len(chains[-1][-1].layers[-1].weight) > 1:
                chains[-1].append(block)
            else:
                chains.append([block])
        critics = [self._critic(chain, made if len(chains) == 1 else chain) for chain in chains]
        if len(chains) > 1 and len(made) > sum(map(len, chains)):
            raise RebuildError("it does not show where its norms run")
        if not critics:
            return
        if network.options.get("head.kind") == "q":
            if self._duels and len(critics) == 1 and _alike(critics[0], network.actor):
                network.dueling = critics[0]
                return
            raise RebuildError("its value stream is unlike its advantages")
        inputs = [chain[0].tensors[0].shape[1] for chain in (network.actor, critics[0])]
        is_box = isinstance(network.act_space, spaces.Box)
        reads_action = is_box and inputs[1] == inputs[0] + size_of(network.act_space)
        network.critics, network.raw_actions = critics, True
        network.options["critic.kind"] = "q" if reads_action else "value"

    def _critic(self, own: list[Block], made: list[Block]) -> list[SavedLayer]:
        """Its layers, after those of the actor's that it reads."""
        own = in_running_order(own, self.contents.keeps_order)
        common = list(takewhile(lambda b: not self.roles.is_actors(b.name), self.blocks[:-1]))
        cuts = [n for n in range(1, len(common) + 1) if runs_in_a_row([common[n - 1], own[0]])]
        # Where several fit, the two sides most likely have as many layers of their own.
        cut = min(cuts, key=lambda n: abs(len(self.blocks) - n - len(own)), default=0)
        reads_alike = own[0].layers[0].weight.shape == self.blocks[0].layers[0].weight.shape
        cut = 0 if reads_alike and len(own) >= len(self.blocks) else cut
        if cut and len(self.made) > len(self.blocks):
            raise RebuildError("it does not show which of the actor's norms it shares")
        layers = self._layers(common[:cut] + own, made)
        if layers[-1].activation != "none":
            raise RebuildError(f"its output passes through {layers[-1].activation}")
        return with_strides(layers, NATURE)

    def _settle_activation(self, network: Network) -> None:
        """Where pickled Sequentials give some, the user's is only for the other layers."""
        sides = (network.actor, network.dueling, *network.critics)
        own = [x.activation for side in sides for x in side[:-1] if isinstance(x, Dense | Conv)]
        if None in own and (chosen := take_activation(self.answers)):
            network.activation = chosen
        elif None in own:
            usual = dict.fromkeys([*(x for x in own if x not in (None, "none")), "relu", "tanh"])
            self.answers.setting(ACTIVATION, "the activation of its hidden layers", *usual)

    def _observe(self, network: Network, first: Dense | Conv) -> None:
        others = {n: x for n, x in self.weights.left.items() if not self._is_critics(n)}
        home = self._home()
        for name in others:
            if name.startswith(home) and last_part(name) != "log_alpha":
                raise RebuildError(f"rlzoo has no place for its tensor {shorten(name)}")
        values = loose_values(self.contents.tree).items()
        arrays = {
            name: x for name, x in values if not isinstance(x, Tensor) and x.dtype.kind == "f"
        }
        unused = self.statistics | others | arrays
        network.normalised = _sign_of_statistics(self.contents, unused, first.weight.shape[1])
        network.flattens = isinstance(self.answers.obs, spaces.Discrete)
        if network.flattens and first.bias is None and len(set(first.weight.shape)) == 1:
            self._ask_if_embedding()
        if isinstance(first, Conv):
            network.obs_space = atari_frames(network.actor)
        if isinstance(first, Conv) or is_given_pixels(self.answers):
            network.options["encoder.scale"] = pixel_scale(self.answers)

    def _ask_if_embedding(self) -> None:
        """A square nn.Embedding has the tensor of a dense layer without a bias, but transposed."""
        about = "that its first layer is an nn.Linear on a one-hot input, and no nn.Embedding"
        choose(_FIRST_LAYER, str(self.answers.setting(_FIRST_LAYER, about, "linear")), ["linear"])

    def _home(self) -> str:
        """What the names of the actor's own tensors start with: any other may be left aside."""
        top = self.roles.acting[0].partition(".")[0]
        is_apart = top in self.contents.dicts or says(top, ACTOR)
        shares = all(name.startswith(f"{top}.") for name in self.roles.acting)
        return f"{top}." if is_apart and shares else ""

    def _is_critics(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.roles.critics or says(name, CRITIC)


def _normalisers(tensors: Tensors) -> Tensors:
    """The running statistics that are no batch norm's."""
    tracked = {n.rpartition(".")[0] for n in tensors if n.endswith("num_batches_tracked")}
    weighted = {n.rpartition(".")[0] for n in tensors if last_part(n) == "weight"}
    names = (n for n in statistics(tensors) if n.rpartition(".")[0] not in tracked | weighted)
    return {name: tensors[name] for name in names}


def _sign_of_statistics(
    contents: Contents, unused: Mapping[str, AttributeValue], inputs: int
) -> str:
    """What the file holds beside its layers that may be observation statistics, if anything."""
    for name, value in unused.items():
        size = math.prod(value.shape)
        if size > 1 and (size == inputs or says(name, OBSERVATION - STORED)):
            return f"the file holds {shorten(name)}"
    # Scripts also save a list of their statistics and their policy, which names neither.
    for entry in contents.tree if isinstance(contents.tree, list) else ():
        is_number = isinstance(entry, PickledObject) and entry.kind == "scalar"
        if isinstance(entry, Tensor | PickledObject) and not (PickledModule(entry) or is_number):
            return "the file lists other values beside its weights"
    return ""


def _alike(value: Sequence[SavedLayer], advantages: Sequence[SavedLayer]) -> bool:
    """Whether two streams differ only in their last layer's width."""
    shapes = [[layer.tensors[0].shape for layer in side[:-1]] for side in (value, advantages)]
    return shapes[0] == shapes[1]


def chain_network(contents: Contents, answers: Answers) -> Network:
    try:
        return _Reader(contents, answers).network()
    except RebuildError as error:
        way_out = f"To run it, {_OWN_CODE}"
        dicts = [key for key in contents.dicts if contents.has(key)]
        if len(dicts) > 1 and not contents.flat:
            way_out += f"; or name the policy with --module: {shorten(', '.join(dicts), 120)}"
        raise RebuildError(f"it is a bare state dict, and {error}. {way_out}") from error


def _count(contents: Contents) -> ParameterCount:
    tensors = contents.stored_tensors
    bounds = [name for name in tensors if last_part(name) in _BOUNDS]
    return count_saved(tensors, buffers={*named_buffers(contents.tree), *bounds})


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    if not contents.stored_tensors:
        raise RlzooError("it holds no state dict.")
    hint = f"Or {_OWN_CODE}."
    layers = state_dict_framework(contents.container, bool, chain_network, count=_count, hint=hint)
    return replace(layers.read(contents, flags), tensors=contents.stored_tensors, is_bare=True)


#: For the tensors of any other code. What is no chain can be listed, and given as --weights.
FRAMEWORK = Framework("a bare state dict", lambda found: found.tree is not None, _read, ("module",))
