"""GLM-5.3-Flash in NVFP4 and a DFlash2 head, under all the adaptive overlay's variables."""

import json

from outrider import SamplingParams
from tests.support.heads.cases import CASES
from tests.support.heads.coaching import coaching, texts_of
from tests.support.modern import glm5_next
from tests.support.running import essence, random_tokens, rows_counted, serving
from tests.support.settings import ADAPTIVE_ENVIRONMENT, settings_of

PARAMS = SamplingParams(max_tokens=60, temperature=0.7, seed=2, logprobs=1, ignore_eos=True)
PROMPTS = [random_tokens(30 + 11 * i, seed=i) for i in range(3)]
CHOSEN = glm5_next.SHAPE["num_experts_per_tok"]


def test_cut_drafts_are_free_replies_are_exact_and_a_second_turn_is_warm(tmp_path):
    head = CASES["dflash2 for glm5_next"].write(tmp_path, None, in_nvfp4=True)
    target = head.target
    with serving(target, speculation="off", prefix_cache=False) as service:
        expected = service.complete(PROMPTS, PARAMS)
        second_turn = [*texts_of(PROMPTS, expected)[0], *random_tokens(9, seed=9)]
        expected += service.complete([second_turn], PARAMS)

    length_file, cut_file, log = (tmp_path / name for name in ("length", "cut", "log"))
    variables = ADAPTIVE_ENVIRONMENT | {
        "DFLASH_MODEL": str(head.path),
        "VLLM_ADAPTIVE_K_ONLINE": "0",  # Their table of costs then stands in for a clock.
        "VLLM_ADAPTIVE_K_CONTROL": str(length_file),
        "VLLM_DRAFT_TRUNC_CONTROL": str(cut_file),
        "VLLM_DRAFT_TRUNC_LOG": str(log),
    }
    config = settings_of(f"{target} --quantization modelopt", in_image=True, **variables).config()
    settings = {name: value for name, value in vars(config).items() if name != "model"}

    def run(service, prompts, length="auto", cut="auto"):
        """The replies, and each step after the prefill with its drafts."""
        length_file.write_text(length)
        cut_file.write_text(cut)
        log.write_text("")
        replies, steps = service.complete(prompts, PARAMS), []
        for event in map(json.loads, log.read_text().splitlines()):
            if event["event"] == "step":
                steps.append((event, []))
            elif event["event"] == "draft":
                steps[-1][1].append(event)
        return list(map(essence, replies)), [(s, d) for s, d in steps if len(d) == s["requests"]]

    texts, expected = texts_of([*PROMPTS, second_turn], expected), list(map(essence, expected))
    with coaching(head, texts, **settings) as service:
        assert "NVFP4" in service.model.plan.weights.type_names.upper()
        replies, adaptive = run(service, PROMPTS)
        assert replies == expected[:3]
        with rows_counted(service.model.worker) as rows:
            replies, forced = run(service, [second_turn], length="force 7")
        assert (replies, rows[0]) == (expected[3:], 10)  # No cached block is dropped for the head.
        replies, all_cut = run(service, PROMPTS[1:2], length="force 7", cut="live 0")
        assert replies == expected[1:2]

    assert sum(draft["accepted"] for _, drafts in adaptive for draft in drafts) > 30
    for step, drafts in adaptive + forced + all_cut:
        assert step["rows"] == sum(1 + d["verified"] + len(d["leaves"]) for d in drafts)
        assert step["experts"] <= CHOSEN * step["rows"]
        for draft in drafts:
            assert draft["verified"] <= 7
            assert (
                draft["exploring"] or min(draft["survivals"][: draft["verified"]], default=1) >= 0.3
            )

    whole = [draft for _, [draft] in forced if len(draft["survivals"]) == 7]
    assert {draft["verified"] for draft in whole if draft["exploring"]} == {7}
    assert any(0 < draft["verified"] < 7 for draft in whole)

    # A step for the reply's last token has no room for a guess, even in its turn to be uncut.
    with_room = [draft for _, [draft] in all_cut if draft["stood_down"] != "no_room"]
    uncut = [number for number, draft in enumerate(with_room) if draft["exploring"]]
    assert uncut == list(range(uncut[0], len(with_room), 4))
    seven = [(step, draft) for step, [draft] in all_cut if len(draft["survivals"]) == 7]
    assert {step["experts"] for step, draft in seven if not draft["exploring"]} == {CHOSEN}
    assert min(step["experts"] for step, draft in seven if draft["exploring"]) > CHOSEN
