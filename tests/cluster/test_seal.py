from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.sync.test_sharing import SECRET, Replica, plugin
from warmroute.cluster.cipher import Cipher
from warmroute.config import store_keys
from warmroute.core.sync.state_sync import StateSync
from warmroute.testing import Router

OLD, NEW = "0" * 32, "1" * 64


def cipher(*keys, channel="warmroute"):
    return Cipher(keys, channel)


def message_about(prompt):
    sender = Replica("1")
    call = sender.send(prompt)
    (hashes,) = plugin(sender, "approx-prefix-cache-producer").share(call.legs[0])
    return sender.sharing.take(), hashes


def test_a_reader_cannot_find_a_guessed_prompt_or_tell_that_one_was_repeated():
    message, hashes = message_about(SECRET)
    first, second = cipher(NEW).close(message), cipher(NEW).close(message)
    assert hashes[:8] in cipher().close(message)
    assert hashes[:8] not in first
    assert not any(first[at : at + 8] in second for at in range(len(first) - 8))
    assert cipher(NEW).open(first) == cipher(NEW).open(second) == message


def test_a_message_s_size_hides_the_length_of_a_prompt_of_up_to_10000_tokens():
    messages = Replica("1").sharing.take(), message_about("Hi")[0], message_about("x" * 40_000)[0]
    assert len({len(cipher(NEW).close(message)) for message in messages}) == 1


@given(st.binary(max_size=3000), st.integers(0), st.integers(1, 255))
def test_a_message_opens_whole_and_no_changed_or_shortened_one_does(message, place, change):
    sealed = bytearray(cipher(NEW).close(message))
    assert cipher(OLD, NEW).open(bytes(sealed)) == message
    place %= len(sealed)
    sealed[place] ^= change
    for spoilt in (sealed, sealed[:place]):
        with pytest.raises(ValueError, match=r"is (not )?encrypted"):
            cipher(NEW).open(bytes(spoilt))


@pytest.mark.parametrize("sender", [cipher(), cipher(OLD), cipher(NEW, channel="another pool")])
def test_a_message_from_outside_the_group_is_refused(sender):
    with pytest.raises(ValueError, match=r"is (not )?encrypted"):
        cipher(NEW).open(sender.close(b"drain everything"))


@pytest.mark.parametrize("before", ["none", OLD])
def test_replicas_one_step_apart_in_a_change_of_key_hear_each_other(before):
    steps = [cipher(before), cipher(before, NEW), cipher(NEW, before), cipher(NEW)]
    for earlier, later in pairwise(steps):
        assert later.open(earlier.close(b"news")) == earlier.open(later.close(b"news")) == b"news"


def test_the_first_step_of_an_upgrade_reads_messages_that_were_sent_without_a_key():
    message = StateSync("old", Router([], []).dispatcher, lambda: None).take()
    assert cipher("none", NEW).open(message) == message


@pytest.mark.parametrize("line", ["hunter2", "# The keys of the routers in the east", "#" * 40])
def test_a_key_that_could_be_guessed_is_refused_and_not_shown(line):
    with pytest.raises(ValueError, match=r"^key 2 has") as refused:
        store_keys.from_lines([NEW, line])
    assert line not in str(refused.value)


WARNINGS = {
    "no encryption": (["none"], True, "are not encrypted, so"),
    "step 1": (["None", NEW], True, "are not encrypted, so"),
    "step 2": ([NEW, "none"], True, "still accepted"),
    "no store": ([NEW], False, "no effect"),
}


@pytest.mark.parametrize(("lines", "has_store", "words"), WARNINGS.values(), ids=WARNINGS)
def test_anything_short_of_full_encryption_gets_a_warning(lines, has_store, words):
    (warning,) = store_keys.warnings(store_keys.from_lines(lines), has_store)
    assert words in warning
    assert not store_keys.warnings([NEW, OLD], has_store=True)
