"""No client can read another's text from what the caches save it."""

import pytest

from tests.support.checkpoints import write_folder
from tests.support.running import FREE_ROWS, client_of, random_tokens, rows_counted, wait_until

DIGITS = range(40, 50)
PIN = [49, 47, 48, 49, 40, 47]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def http(folder, draft):
    with client_of(folder, draft=str(draft), speculation="fixed", max_draft_tokens=4) as client:
        yield client


@pytest.fixture(scope="module")
def lookup_only(folder):
    with client_of(folder, controls=FREE_ROWS) as client:
        yield client


def post(http, route, body):
    response = http.post(route, json={"max_tokens": 3, "ignore_eos": True} | body)
    assert response.status_code == 200, response.text
    return response.json()


def complete(http, prompt, **fields):
    return post(http, "/v1/completions", {"prompt": prompt} | fields)


def reply_tokens(http, prompt, **fields):
    return post(http, "/completion", {"prompt": prompt, "return_tokens": True} | fields)["tokens"]


def chat(http, *texts, **fields):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return post(http, "/v1/chat/completions", {"messages": messages} | fields)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def observed(http, prompt, **fields):
    """What a guess shows: its hit, the work that its time reveals, and the pages that it takes."""
    model = http.service.model
    workers = model.worker, model.draft.worker
    before = model.worker.pages.idle
    with rows_counted(workers[0]) as rows, rows_counted(workers[1]) as draft_rows:
        hit = cached(complete(http, prompt, allowed_token_ids=[9], **fields))
    return hit, rows[0], draft_rows[0], model.worker.pages.idle - before


@pytest.mark.parametrize("known_length", [5, 15, 31, 63])
@pytest.mark.parametrize("fields", [{}, {"user": "gateway"}], ids=str)
def test_a_right_guess_at_a_prompts_next_token_looks_like_a_wrong_one(http, known_length, fields):
    known = random_tokens(known_length, seed=known_length)
    complete(http, [*known, *PIN], **fields)
    assert len({observed(http, [*known, digit, 7], **fields) for digit in DIGITS}) == 1


def test_the_same_guesses_succeed_under_a_shared_salt(http):
    known = random_tokens(5)
    complete(http, [*known, *PIN], cache_salt="team")
    hits = {d: observed(http, [*known, d, 7], cache_salt="team")[0] for d in DIGITS}
    assert [digit for digit, hit in hits.items() if hit > len(known)] == PIN[:1]


@pytest.mark.parametrize(
    "steering", [{"temperature": 1}, {"temperature": 0, "logit_bias": {"44": 100}}], ids=str
)
def test_knowing_the_whole_prompt_does_not_open_a_reply_that_it_leaves_open(http, steering):
    prompt = random_tokens(20, seed=100 + len(steering))
    reply = reply_tokens(http, prompt, max_tokens=8, **steering)
    guesses = [[*prompt, *reply[:2], reply[2] ^ error, 7, 7] for error in range(4)]
    assert {observed(http, guess)[0] for guess in guesses} == {len(prompt)}


def test_a_reply_that_its_client_gave_up_has_no_boundary_at_its_end(http):
    prompt, engine = random_tokens(20, seed=200), http.service.loop.engine
    body = {"prompt": prompt, "n_predict": -1, "ignore_eos": True, "stream": True, "seed": 1}
    with http.stream("POST", "/completion", json=body | {"temperature": 1}) as stream:
        lines = stream.iter_lines()
        next(lines)
        [request] = engine.scheduler.running
        wait_until(lambda: request.generated > 5)
    wait_until(lambda: engine.scheduler.idle)
    hit = cached(complete(http, [*request.tokens, 7]))
    assert hit in request.boundaries.between(0, len(request.tokens) - 2)


@pytest.mark.parametrize(("fields", "found"), [({}, False), ({"cache_salt": "team"}, True)])
def test_a_reply_is_drafted_for_another_prompt_only_under_a_shared_salt(lookup_only, fields, found):
    def lookups(prompt, regex):
        reply = complete(lookup_only, prompt, guided_regex=regex, max_tokens=40, **fields)
        return reply["speculation"]["by_drafter"].get("lookup")

    lookups("Tell me", "My PIN is 978907")
    right, wrong = (lookups("?", f"My PIN is {digit}[xy]") for digit in "91")
    assert (right != wrong) == found


def test_a_greedy_reply_is_drafted_for_whoever_sends_its_whole_prompt(lookup_only):
    def accepted(prompt):
        reply = complete(lookup_only, prompt, temperature=0, max_tokens=40)
        return reply["timings"]["draft_n_accepted"]

    prompt = random_tokens(20, seed=300)
    first = accepted(prompt)
    assert accepted(prompt) > first + 15


@pytest.mark.parametrize(
    ("route", "naming"),
    [
        ("/v1/chat/completions", lambda name: {"user": name}),
        ("/v1/chat/completions", lambda name: {"safety_identifier": name, "cache_salt": "s"}),
        ("/v1/messages", lambda name: {"metadata": {"user_id": name}}),
    ],
)
def test_named_end_users_are_kept_apart(http, route, naming):
    def hit(name):
        engine = http.service.loop.engine
        before = engine.cached_tokens
        body = {"messages": [{"role": "user", "content": f"Hello, {route}"}], "max_tokens": 1}
        assert http.post(route, json=body | naming(f"{naming(name)}")).status_code == 200
        return engine.cached_tokens > before

    assert [hit(name) for name in ("first", "second", "first")] == [False, False, True]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_next_turn_computes_only_its_new_tokens(http, temperature):
    prompt = random_tokens(37, seed=400 + temperature)
    for turn in range(3):
        reply = reply_tokens(http, prompt, max_tokens=21, temperature=temperature)
        prompt = [*prompt, *reply, *random_tokens(9, seed=turn)]
        # A reply's last token has never been run.
        assert cached(complete(http, prompt, max_tokens=1)) == len(prompt) - 10


def test_a_shared_system_prompt_is_reused_and_the_next_message_is_not(http):
    system = "Answer in rhyme, and be brief about it."
    first = chat(http, system, "My PIN is 978907")
    right, wrong = (cached(chat(http, system, f"My PIN is {digit}")) for digit in "91")
    without = chat(http, "", "My PIN is 978907")["usage"]["prompt_tokens"]
    assert right == wrong >= first["usage"]["prompt_tokens"] - without


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_long_document_is_reused_but_for_its_last_block(http, separator):
    document = separator.join(f"Clause {number} holds." for number in range(90))
    chat(http, "", f"{document} Who signs?")
    second = chat(http, "", f"{document} What is owed?")
    assert second["usage"]["prompt_tokens"] > 800
    assert second["usage"]["prompt_tokens"] - cached(second) < 256 + 40
