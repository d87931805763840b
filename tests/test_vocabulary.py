"""Meaning from names."""

import pytest

from rlzoo import vocabulary
from rlzoo.vocabulary import says, says_only, words


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("critic1_target", "critic 1 target"),
        ("agent.targetQNetwork", "agent target q network"),
        ("/DQN/qvalues:0", "dqn q values 0"),
        ("targetnet", "target net"),
        ("RunningMeanStd runningmeanstd", "running mean std running mean std"),
        ("log_std logStd logstd", "logstd logstd logstd"),
        ("actor_critic.obs_rms", "actorcritic obs rms"),
        ("retarget targeted threshold golden", "retarget targeted threshold golden"),
        ("", ""),
    ],
)
def test_words(name, wanted):
    assert words(name) == tuple(wanted.split())


def test_only_whole_words_have_a_meaning():
    assert says("oldActor", vocabulary.COPY) and not says("policy_threshold", vocabulary.COPY)
    assert says("obs_std", vocabulary.STD) and not says("log_std", vocabulary.STD)
    assert says("ret_rms", vocabulary.REWARD) and not says("turret_rms", vocabulary.REWARD)
    assert not says("actor_critic.obs_rms.mean", vocabulary.CRITIC)
    assert says_only("action_masks", vocabulary.MASK, vocabulary.ACTION)
    assert not says_only("attention_mask", vocabulary.MASK, vocabulary.ACTION)
    assert not says_only("action", vocabulary.MASK, vocabulary.ACTION)


def test_a_long_name_is_read_quickly():
    assert len(words("targets" * 10**5 + "_x")) == 2
