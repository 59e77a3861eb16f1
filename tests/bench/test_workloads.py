"""Reading prompts, and making batches of them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import ConfigError
from outrider.bench.cases import batches_by_workload, encode
from outrider.bench.workloads import Prompt, Workload, built_in_workloads, read_workloads
from tests.support.running import serving

MESSAGES = [{"role": "user", "content": "the café"}]
LINE = json.dumps({"messages": MESSAGES}, ensure_ascii=False)


def contents(workload):
    return [prompt.content for prompt in workload.prompts]


def workload(name, *texts, built_in=False):
    return Workload(name, [Prompt(text, f"{name}.jsonl, line 7") for text in texts], built_in)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts") / "mine.jsonl"


@given(
    st.lists(st.text('a"\\ é\n\r\x85\u2028').filter(str.strip), min_size=1),
    st.integers(1, 4),
    st.sampled_from(["\n", "\r\n", "\n \n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_file_gives_its_first_distinct_prompts_however_it_was_saved(
    file, texts, count, ending, encoding
):
    lines = (json.dumps({"prompt": text}, ensure_ascii=False) for text in texts)
    file.write_bytes(ending.join(lines).encode(encoding))
    [read] = read_workloads([file], count)
    assert (read.name, contents(read)) == ("mine", [*dict.fromkeys(texts)][:count])


KEYS = st.sampled_from(["prompt", "messages", "system", "role", "content"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "the"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
)


@given(st.dictionaries(KEYS, VALUES))
def test_any_object_gives_tokens_or_an_error_with_its_line(file, service, entry):
    file.write_text(f"\n{json.dumps(entry)}")
    try:
        [[[case]]] = batches_by_workload(service, read_workloads([file], 1), 1).values()
    except ConfigError as error:
        assert "mine.jsonl, line 2" in str(error)  # noqa: PT017 (either outcome is right)
    else:
        assert case.tokens


@pytest.mark.parametrize(
    "line", ["[]", "{", '{"messages": []}', '{"prompt": " "}', '{"prompt": 3}', '{"text": "a"}']
)
def test_a_bad_line_is_named(tmp_path, line):
    path = tmp_path / "mine.jsonl"
    path.write_text(f"{LINE}\n\n{line}", encoding="utf-8")
    with pytest.raises(ConfigError, match="line 3"):
        read_workloads([path], 2)


def test_nothing_that_changes_a_prompt_is_dropped(tmp_path):
    path, system = tmp_path / "mine.jsonl", {"role": "system", "content": "Be brief."}
    for entry in {"prompt": "the café"}, {"messages": MESSAGES, "tools": [], "id": 7}:
        path.write_text(json.dumps(entry | {"system": "Be brief."}))
        assert contents(*read_workloads([path], 1)) == [[system, *MESSAGES]]
    path.write_text(json.dumps({"messages": MESSAGES, "tools": [{"type": "function"}]}))
    with pytest.raises(ConfigError, match='line 1 has "tools"'):
        read_workloads([path], 1)


def test_repeats_are_left_out_and_files_of_one_name_stay_apart(tmp_path):
    first, second = tmp_path / "a.jsonl", tmp_path / "a.txt"
    first.write_text(f'{LINE}\n{LINE}\n{{"prompt": "b"}}', encoding="utf-8")
    second.write_text('{"prompt": "the café"}\n{"prompt": "c"}', encoding="utf-8")
    read = {w.name: contents(w) for w in read_workloads([first, second], 2)}
    assert read == {str(first): [MESSAGES, "b"], str(second): ["c"]}
    with pytest.raises(ConfigError, match="only repeated prompts"):
        read_workloads([first, first], 2)


def test_count_limits_the_built_in_workloads():
    sizes = {w.name: len(w.prompts) for w in built_in_workloads(5)}
    assert sizes == {"chat": 5, "edit": 5, "grounded": 4}


@pytest.fixture(scope="module")
def service(target):
    with serving(target, max_model_len=64) as running:
        yield running


def test_plain_text_is_a_users_message_unless_raw(service):
    prompt = Prompt("the café", "here")
    assert encode(service.prompts, prompt).tokens == service.prompts.encode_chat(MESSAGES)
    assert encode(service.prompts, prompt, raw=True).tokens == service.prompts.encode("the café")


def test_batches_are_full_and_small_workloads_are_mixed(service):
    def batches(size):
        workloads = [workload("x", *"abcde"), workload("y", *"fg")]
        found = batches_by_workload(service, workloads, size, raw=True)
        return {name: ["".join(c.content for c in b) for b in found[name]] for name in found}

    assert batches(2) == {"x": ["ab", "cd"], "y": ["fg"]}
    assert batches(3) == {"mixed": ["afb", "gcd"]}
    with pytest.raises(ConfigError, match="there are 7"):
        batches(8)


def test_only_a_built_in_prompt_may_be_too_long(service):
    texts = "the", "x" * 100
    [[[case]]] = batches_by_workload(service, [workload("a", *texts, built_in=True)], 1).values()
    assert case.content[0]["content"] == "the"
    with pytest.raises(ConfigError, match=r"a\.jsonl, line 7: the prompt is too long"):
        batches_by_workload(service, [workload("a", *texts)], 1)
