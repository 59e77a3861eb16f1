"""Properties of the readers of config files and key files."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from outrider import ConfigError
from outrider.cli.settings.command_line import scan
from outrider.cli.settings.key_file import read_key_file
from outrider.cli.settings.own import SETTINGS
from outrider.cli.sources import ALL_FLAGS, gather

WORDS = st.text("abc019/._-: #'\"é", min_size=1, max_size=12).map(lambda text: f"w{text}w")
VALID = st.fixed_dictionaries(
    {"model": WORDS},
    optional={
        "draft": WORDS,
        "port": st.integers(0, 65535),
        "top-p": st.floats(0, 1),
        "lookup": st.booleans(),
        "speculation": st.sampled_from(["auto", "fixed", "off"]),
        "served-model-name": st.lists(WORDS, min_size=1, max_size=3),
    },
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
KEYS = st.sampled_from(
    [*SETTINGS, "speculative-config", "samplers", "spec-type", "n-predict", "method", "2"]
)
ANY_VALUE = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)
WRITERS = st.sampled_from([json.dumps, yaml.safe_dump, lambda it: json.dumps(it, indent="\t")])
SAVING = st.tuples(st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig"]))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "mine"


def save(file, text, saving=("\n", "utf-8")):
    file.write_text(text, newline=saving[0], encoding=saving[1])


def settings_in(file):
    flags, _ = scan(["--config", str(file)], ALL_FLAGS)
    return gather(flags, {}, image_port=None, with_peers=True)


@given(VALID, WRITERS, SAVING, st.sampled_from("-_"))
def test_a_config_file_gives_the_values_that_were_written(file, values, write, saving, dash):
    save(file, write({key.replace("-", dash): value for key, value in values.items()}), saving)
    read = {name: each.value for name, each in settings_in(file).chosen.items()}
    assert read == values | {"config": str(file)}


@given(
    st.builds(lambda write, it: write(it), WRITERS, st.dictionaries(KEYS, ANY_VALUE, max_size=2))
)
def test_any_values_give_settings_or_a_config_error(file, text):
    save(file, text)
    try:
        settings = settings_in(file)
        settings.chosen.setdefault("model", settings.chosen["config"])
        settings.config(), settings.server(), settings.replicas()
    except ConfigError:
        return
    assert json.loads(json.dumps(settings.report()))["settings"]["config"]["value"] == str(file)


@given(WRITERS, st.dictionaries(KEYS, ANY_VALUE, max_size=2))
def test_any_entry_of_models_gives_settings_or_a_config_error(file, write, entry):
    save(file, write({"models": ["a", {"model": "b"} | entry]}))
    try:
        (settings := settings_in(file)).check()
    except ConfigError:
        return
    assert len(json.loads(json.dumps(settings.report()))["models"]) == 2


@given(st.text("port:1 \n\t-[]{}&*!?|>'\"#%@,\x07\ufeff", max_size=30))
def test_an_error_in_a_config_files_syntax_names_the_file(file, text):
    save(file, text)
    try:
        names = settings_in(file).chosen.keys()
    except ConfigError as error:
        assert str(file) in str(error)  # noqa: PT017 (either outcome is right)
    else:
        assert names <= {"config", "port"}


API_KEYS = st.from_regex(r"[\w=+/-][\w=+/#-]{0,12}", fullmatch=True)
KEY_LINES = st.sampled_from(["{}", "  {}\t", '"{}"', "'{}' # Zoë's", "# old\n\n{}  #a, b"])


@given(st.lists(st.tuples(API_KEYS, KEY_LINES), min_size=1), SAVING)
def test_a_key_file_gives_exactly_its_keys(file, lines, saving):
    save(file, "\n".join(form.format(key) for key, form in lines), saving)
    assert read_key_file(str(file)) == [key for key, _ in lines]


@given(st.text("a \t\n#'\",;", max_size=6), st.text("a \t\n#'\",;", max_size=6))
def test_a_key_file_never_shows_a_key_nor_gives_one_with_spaces_or_quotes(file, before, after):
    save(file, f"{before}hunter2{after}")
    try:
        keys = read_key_file(str(file))
    except ConfigError as error:
        assert "hunter2" not in str(error)  # noqa: PT017 (either outcome is right)
    else:
        assert keys
        assert not set("".join(keys)) & set(" \t\n'\"")
