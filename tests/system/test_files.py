"""Reading text and JSON files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import ConfigError, ModelError
from outrider.system.files import read_model_json, read_text

LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "mine.txt"


@given(LINES, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_a_byte_order_mark_and_line_endings_change_nothing(file, lines, ending, encoding):
    file.write_bytes(ending.join(lines).encode(encoding))
    assert read_text(file, ConfigError) == "\n".join(lines)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["café", "a\0b"])
def test_other_encodings_are_refused_by_the_files_name(file, encoding, text):
    file.write_bytes(text.encode(encoding))
    with pytest.raises(ConfigError, match=r"mine\.txt is not UTF-8 text"):
        read_text(file, ConfigError)


def test_a_file_may_be_as_large_as_its_limit_and_no_larger(file):
    file.write_text("a" * 1024)
    assert len(read_text(file, ConfigError, 1024)) == 1024
    file.write_text("a" * 1025)
    with pytest.raises(ConfigError, match="limit of 1 KiB"):
        read_text(file, ConfigError, 1024)


def test_a_key_with_two_values_is_refused_on_request(file):
    file.write_text('{"a": 1, "a": 1, "b": {"c": 2, "c": 3}}')
    assert read_model_json(file) == {"a": 1, "b": {"c": 3}}
    with pytest.raises(ModelError, match="gives 'c' twice, as 2 and as 3"):
        read_model_json(file, unique_keys=True)
