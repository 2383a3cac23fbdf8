"""Config and JSON files: nothing in one is dropped, and each limit is met with a message."""

import os
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg import storage
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.errors import InputError


def parsed(text):
    return layers.parse_yaml(text.encode(), "c.yaml")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("omt: {size: 32}\ntrain: {epochs: 1}\nomt: {blur: 3}", "`omt` is written twice, on lines 1 and 3"),
        ("omt:\n  size: 32\n  'size': 48", "`size` is written twice, on lines 2 and 3"),
        ("loss: {dice: 1, dice: 2}", "`dice` is written twice, on line 1"),
        ("omt: {size: 32}\nomt.size: 48", "omt.size is written twice"),
        ("omt.size: 48\nomt: {size: 32}", "omt.size is written twice"),
        ("loss: {dice: 1}\nloss.dice: 2", "loss.dice is written twice"),
        ("loss.dice: 2\nloss: {focal: 1}", "loss would replace the earlier loss.dice"),
        ("net0: {loss.dice: 2}\nnet0.loss: {focal: 1}", "net0.loss would replace"),
        ("? [a]\n: 1", "a key is a list"),
        ("omt.size: 2024-13-45", "not valid YAML"),
        ("omt.size: !!bool perhaps", "not valid YAML"),
    ],
)
def test_a_file_that_would_lose_a_value_is_refused(text, complaint):
    with pytest.raises(InputError, match=f"c.yaml.*{complaint}"):
        parsed(text)


@pytest.mark.parametrize(("line", "cause"), [("\tsize: 32", "a tab"), ("  size:\xa032\n  blur: 3", "a no-break space")])
def test_an_invisible_character_is_named(line, cause):
    with pytest.raises(InputError, match=f"Line 2 holds {cause}"):
        parsed(f"omt:\n{line}")


def test_a_merge_may_be_overridden_and_a_section_may_be_empty():
    text = "net0: &both {epochs: 3, batch: 4}\ntrain: {epochs: 5, <<: *both}\nomt:\nloss: {dice: 1}\nloss.focal: 2"
    result = layers.apply(Settings(), parsed(text))
    assert (result.net0.epochs, result.train.epochs, result.train.batch) == (3, 5, 4)
    assert (result.omt, result.loss) == (Settings().omt, {"dice": 1, "focal": 2})


NAMES = st.text("ab1 ", min_size=1, max_size=3)
TREES = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.dictionaries(NAMES, TREES, max_size=3))
def test_what_yaml_writes_is_read_back(values):
    assert parsed(yaml.safe_dump(values)) == values


def chain(link, count):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('@', f'*a{n}')}\n" for n in range(count))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (chain("[@, @, @, @, @, @, @, @, @]", 15), "aliases expand"),
        (chain("{<<: [@, @, @, @, @, @, @, @, @]}", 15), "aliases expand"),
        (f"a: &a {'x' * 1999}\nb: [{'*a, ' * 999}]", "aliases expand"),
        (chain("[@]", 500), "20 levels"),
        ("a: " + "[" * 50_000, "20 levels"),
        ("a: &a [*a]", "its own anchor"),
        ("a: " + "9" * 5000, "2000 characters"),
    ],
    ids=range(7),
)
def test_yaml_past_a_limit_is_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        parsed(text)


@pytest.mark.parametrize("read", [storage.read_yaml, storage.read_json])
def test_a_huge_file_is_refused_unread(read, tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"huge is over the limit"):
            read(str(tmp_path / "huge"))
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[" + "{}," * 2_000_000 + "1]", "2,000,000 values"),
        ("[" * 100_000, "not valid JSON"),
        ('{"channel_names": {"0": "t1", "0": "t2"}}', "'0' is written twice"),
    ],
    ids=range(3),
)
def test_json_past_a_limit_or_with_a_clash_is_refused(text, complaint, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=complaint):
        storage.read_json(str(tmp_path / "a.json"))


def test_a_config_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"omt.size: 32")
    os.close(writing)
    assert storage.read_yaml(f"/dev/fd/{reading}") == {"omt.size": 32}
    os.close(reading)
