"""What a checkpoint holds, whoever wrote it, and the model that it becomes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from gymnasium import Space

from rlzoo.build import Plan
from rlzoo.catalog.options.settings import canonical
from rlzoo.catalog.options.values import flatten
from rlzoo.checkpoints.answers import UNUSED, Answers
from rlzoo.checkpoints.first_release import explicit_call_options
from rlzoo.checkpoints.saving import changed_output
from rlzoo.checkpoints.statistics import Statistics, add_assumption, put_in_front
from rlzoo.checkpoints.translation import Translation, with_statistics_in_encoder
from rlzoo.contract.model import Model
from rlzoo.custom.plain import PlainModel
from rlzoo.envs.fitting import TrainedSpace
from rlzoo.envs.stacking import Library, conventions_for
from rlzoo.errors import RebuildError, RlzooError, TooLargeError, shorten
from rlzoo.questions import Question, UnansweredError, without
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import has_image
from rlzoo.spaces.leaves import forms_of, holds_just, leaves_of
from rlzoo.spaces.parse import SpaceLike, read_space
from rlzoo.spaces.training_env import OTHER_SPACE, Stacking, TrainingEnv, TrainingRun
from rlzoo.torch_tools.tensors import Tensors

#: The option, and its value, with which a module acts without connectors that rlzoo does not know.
IGNORE_CONNECTORS = ("connectors", "ignore")


class Rebuilt(NamedTuple):
    """A network of any family, with the spaces that it is for."""

    translation: Translation
    obs_space: Space[Any]
    act_space: Space[Any]


@dataclass
class Checkpoint:
    """A trained file as its framework has read it. `model` builds the network."""

    path: Path
    #: Who wrote it, such as "SB3 ActorCriticPolicy".
    source: str
    tensors: Tensors
    params: int
    #: A sentence on which of `tensors` that count leaves out.
    count_note: str
    obs_space: Space[Any] | None = None
    act_space: Space[Any] | None = None
    notes: list[str] = field(default_factory=list)
    translation: Translation | None = None
    #: Why there is no translation.
    rebuild_error: str = ""
    #: Whose conventions it follows, where they differ from Gymnasium's.
    library: Library = "gymnasium"
    #: How its frames were stacked, if the file says more than `library` does.
    stacking: Stacking | None = None
    #: For a file that does not say everything: its translation, given what the user says.
    rebuild: Callable[[Answers], Rebuilt] | None = None
    #: What is still open. Until nothing is, the translation is only good for counting.
    questions: list[Question] = field(default_factory=list)
    #: A sentence on where its library keeps the answers.
    hint: str = ""
    #: Whether --normalize was given, which answers every question about statistics.
    normalize_given: bool = False
    #: Whether the file is a finished policy that other programs run, as TorchScript is.
    exported: bool = False
    #: Whether such a file acts at random as it was saved, although its model does not.
    only_samples: bool = False
    #: What its observations are standardised by, outside its network.
    statistics: Statistics | None = None
    #: Adds to the statistics of --normalize what its own library does with such statistics.
    as_in_training: Callable[[Statistics], Statistics] = field(
        default=lambda statistics: statistics
    )
    #: Whether the network is known to have got normalised observations, whatever it does to them.
    was_behind_statistics: bool = False
    #: Whether its Atari wrappers pressed FIRE to start a game or a life.
    presses_fire: bool = False
    run: TrainingRun = field(default_factory=TrainingRun)
    #: Whether `rlzoo.load` returns its model with questions open, as it does for rlzoo's own files.
    opens_unanswered: bool = False
    #: For a user's own code: trained values of its plain attributes.
    attributes: dict[str, Any] = field(default_factory=dict)
    #: What its library built the policy's class with, by the keys of --set, as the file has it.
    arguments: dict[str, Any] = field(default_factory=dict)
    #: Whether no library is known to have written it, so that its layers are read by their names.
    is_bare: bool = False
    #: A sentence on where it was fetched from, if it was.
    origin: str = ""
    #: Whether `--returns` may say what its outputs are.
    takes_returns: ClassVar[bool] = False
    #: Whether its model itself judges an observation space other than the saved one.
    adapts_observations: ClassVar[bool] = False

    def translate_with(self, answers: Answers) -> None:
        """Translate it again with these answers, and take the options that it uses out of them."""
        assert self.rebuild is not None
        self.notes, self.arguments = answers.notes, answers.arguments
        try:
            self.translation, self.obs_space, self.act_space = self.rebuild(answers)
        except RebuildError as error:
            self.translation, self.rebuild_error, self.questions = None, str(error), []
            self.notes = []
        else:
            self.rebuild_error, self.questions = "", answers.questions
            if self.normalize_given:
                self.questions = without("normalize", self.questions)

    @property
    def says_more_than_its_model(self) -> bool:
        """Whether it may have open questions, or networks that the model leaves out."""
        is_partial = self.translation is not None and self.translation.partial
        return bool(self.rebuild or self.questions or is_partial)

    def as_weights(self) -> "Checkpoint":
        """For a user's own code, which says more of a bare state dict than its names can."""
        if not self.is_bare:
            return self
        unread = Checkpoint(self.path, self.source, self.tensors, self.params, self.count_note)
        return replace(unread, statistics=self.statistics, normalize_given=self.normalize_given)

    def knows(self, key: str) -> bool:
        """Whether no question is open about this flag or option."""
        return all(question.key != key for question in self.questions)

    def model(
        self,
        obs_space: SpaceLike | None = None,
        act_space: SpaceLike | None = None,
        options: Mapping[str, Any] | None = None,
        inference_only: bool = False,
        *,
        to_count: bool = False,
    ) -> Model:
        """Build the network with its weights, in eval mode, or raise RebuildError.

        A model that is only `to_count` may leave questions open that change none of its shapes.
        """
        # Before it has answers, a file that does not say everything has only guesses for spaces.
        saved_obs = self.obs_space if self.rebuild is None or self.trained() else None
        options = self._take_answers(obs_space, act_space, options or {})
        translation, plan, in_front = self._checked_plan()
        if translation.from_first_release:
            plan = self._plan(self._with_call_options(translation, flatten(options)))
        if self.questions and not to_count:
            raise self.unanswered(self.questions)
        if self.rebuild is None:
            plan = self._with_spaces(plan, obs_space, act_space)
        # The seed only keeps the discarded first weights from advancing torch's generator.
        model = replace(plan, options=options).build(seed=0)
        try:
            model.load_state_dict(translation.state_dict_for(model))
        except RlzooError as error:
            cause = "with these options, " if options else ""
            raise RlzooError(f"cannot load {self.path}: {cause}{error}.") from error
        model.loaded, model.assumptions, model.exported = True, tuple(self.notes), self.exported
        model.only_samples = self.only_samples
        # A user's code is checked against its saved call, which settles the questions about it.
        model.questions = (*(() if translation.sample else model.questions), *self.questions)
        if self.normalize_given:
            model.questions = tuple(without("normalize", model.questions))
        if in_front:
            put_in_front(model, in_front, besides_own=self.was_behind_statistics)
        elif self.statistics:
            add_assumption(model, self.statistics.note())
        if self.origin:
            add_assumption(model, self.origin)
        model.training_env = self.training_env(saved_obs)
        model.eval()
        if not options and (name := changed_output(model, translation.sample)):
            raise self._cannot_rebuild(
                f"the code now computes another {name} than when it was saved. It has "
                "changed, or depends on arguments or tensors that its state dict lacks"
            )
        return model.for_inference() if inference_only else model

    def training_env(self, obs_space: Space[Any] | None) -> TrainingEnv:
        """What is known of the environment of training. `obs_space` is the saved one, if any."""
        clip = self.statistics and self.statistics.clip
        leaves = leaves_of(obs_space) if obs_space is not None and clip else []
        if any(leaf.continuous and (leaf.bounds[1] == clip).all() for leaf in leaves):
            # Such a space is that of the normalised values, and the model takes raw ones.
            obs_space = None
        answered = frozenset(["normalize"] if self.normalize_given else [])
        return TrainingEnv(
            obs_space, self.act_space, answered, self.presses_fire, self.run, self._stacking()
        )

    def unanswered(self, questions: Sequence[Question]) -> UnansweredError:
        """The error for these questions, with why no config answered them, or where one would."""
        hints = [note for note in self.notes if note.startswith(UNUSED)]
        if self.hint and self.questions and not hints:
            hints = [self.hint]
        return UnansweredError(str(self.path), questions, hints)

    def trained(self) -> TrainedSpace | None:
        """The observations that an environment must give it, or None if they are not known."""
        if self.translation is None or self.obs_space is None:
            return None
        if self.rebuild is not None and not self._has_known_image():
            return None
        return self._trained_on(self.obs_space)

    def _trained_on(self, space: Space[Any]) -> TrainedSpace:
        return TrainedSpace(space, self._takes_observations, conventions_for(self._stacking()))

    def _stacking(self) -> Stacking:
        # Only SB3's policies have this option, so it serves for files that record no stacking.
        options = self.translation.options if self.translation else {}
        return "sb3" if options.get("either_layout") is not None else self.stacking or self.library

    def takes_actions(self, given: Space[Any]) -> bool:
        return self.act_space is not None and forms_of(self.act_space) == forms_of(given)

    def mismatch(
        self, what: str, saved: Space[Any], given: Space[Any], way_out: str | None = None
    ) -> RlzooError:
        return RlzooError(
            f"{self.path} was trained on the {what} {shorten(describe(saved), 100)}, not "
            f"{shorten(describe(given), 100)}.\n{way_out or OTHER_SPACE}"
        )

    def _take_answers(
        self, obs_space: SpaceLike | None, act_space: SpaceLike | None, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Close the questions that the arguments answer. Returns the options for the model."""
        remaining = flatten(options)
        if self.rebuild is not None:
            obs = None if obs_space is None else read_space(obs_space, "obs")
            act = None if act_space is None else read_space(act_space, "act")
            answers = Answers(self.path, obs, act, canonical(remaining))
            self.translate_with(answers)
            if any(question.shapes for question in self.questions):
                raise self.unanswered(self.questions)
            return answers.options
        if self.questions:
            self.questions = [q for q in self.questions if q.key not in canonical(remaining)]
        if self.library == "rllib":
            return dict(item for item in remaining.items() if item != IGNORE_CONNECTORS)
        return remaining

    def _checked_plan(self) -> tuple[Translation, Plan, Statistics | None]:
        """The translation, a plan that its shapes fit, and any statistics to put in front."""
        if (translation := self.translation) is None:
            raise self._cannot_rebuild(self.rebuild_error)
        plan, in_front = self._plan(translation), self.statistics
        is_sb3 = self.library == "sb3"
        if (
            in_front
            and is_sb3
            and (whole := with_statistics_in_encoder(translation, in_front, plan))
        ):
            translation, plan, in_front = whole, self._plan(whole), None
        if not plan.runs_user_code:
            # Shapes first, so that a file cannot make rlzoo allocate more than the file holds.
            try:
                translation.state_dict_for(plan.outline())
            except TooLargeError:
                raise
            except RlzooError as error:
                raise self._cannot_rebuild(str(error).rstrip(".")) from error
        return translation, plan, in_front

    def _with_spaces(
        self, plan: Plan, obs_space: SpaceLike | None, act_space: SpaceLike | None
    ) -> Plan:
        """Check the user's spaces against the saved ones. Images may be in the other layout."""
        if act_space is not None and not self.takes_actions(given := read_space(act_space, "act")):
            raise self.mismatch("action", plan.act_space, given)
        if obs_space is None:
            return plan
        if not self._takes_observations(given := read_space(obs_space, "obs")):
            raise self.mismatch("observation", plan.obs_space, given)
        is_transposed = forms_of(given) != forms_of(plan.obs_space) and not self._is_actors(given)
        return replace(plan, obs_space=given) if is_transposed else plan

    def _has_known_image(self) -> bool:
        """Whether it reads one image of known shape. Of a vector, only the size is known."""
        space = self.obs_space
        assert space is not None
        return self.knows("obs") and has_image(space) and len(leaves_of(space)) == 1

    def _plan(self, translation: Translation) -> Plan:
        assert self.obs_space is not None and self.act_space is not None
        return Plan(
            self.path.name,
            translation.factory,
            self.obs_space,
            self.act_space,
            [translation.options],
            inference_only=translation.inference_only,
            notes=(f"Weights from {self.source}.", *self.notes),
            attributes=self.attributes,
            saved=translation.named,
        )

    def _with_call_options(self, translation: Translation, given: Mapping[str, Any]) -> Translation:
        """The translation with the options that keep a user's code acting as it was saved."""
        model = self._plan(translation).build(seed=0)
        if not isinstance(model, PlainModel) or not (model.runs and translation.sample):
            return translation
        try:
            model.load_state_dict(translation.state_dict_for(model))
        except RlzooError:
            # Loading reports that.
            return translation
        found = explicit_call_options(model, translation.sample)
        if "call.method" in given:
            found = {key: value for key, value in found.items() if key == "call.pixel_scale"}
        return replace(translation, options=translation.options | found)

    def _cannot_rebuild(self, reason: str) -> RebuildError:
        self.rebuild_error, self.questions = reason, []
        return RebuildError(
            f"{self.path} cannot be rebuilt exactly: {reason}.\n"
            "`rlzoo inspect` shows what it holds."
        )

    def _is_actors(self, given: Space[Any]) -> bool:
        """Whether this is the part of the observation that the actor reads."""
        assert self.obs_space is not None and self.translation is not None
        names = self.translation.options.get("actor_reads") or []
        read = [leaf for leaf in leaves_of(self.obs_space) if leaf.name in names]
        return bool(read) and holds_just(given, read)

    def _takes_observations(self, given: Space[Any]) -> bool:
        """Whether the weights fit, perhaps with images transposed, as SB3's `predict` allows."""
        assert self.obs_space is not None and self.translation is not None
        turnable = self.translation.options.get("either_layout") or []
        ours, theirs = forms_of(self.obs_space), forms_of(given)
        unlike = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
        if self._is_actors(given):
            return True
        return len(ours) == len(theirs) and all(
            name == other
            and (name or "obs") in turnable
            and found in (shape[1:] + shape[:1], shape[-1:] + shape[:-1])
            for (name, shape, *_), (other, found, *_) in unlike
        )
