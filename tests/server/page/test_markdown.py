"""Replies as Markdown. The parser runs in the browser, and is judged by the elements it makes."""

import random
import re

import pytest

from tests.server.page.driving import PHONE, expect, finished, submit

pytestmark = pytest.mark.browser

SHOW = """async () => {
  const { FormattedText } = await import("./page/formatted.js");
  window.show = (pieces) => {
    const text = new FormattedText();
    for (const piece of pieces) text.add(piece);
    text.draw();
    return text.element;
  };
}"""
TAGS = re.compile(
    r"p|h[1-6]|hr|pre|code|blockquote|[uo]l|li|t(able|head|body|[rhd])|a|em|strong|del"
)
ATTRIBUTES = {"href", "title", "target", "rel", "value", "class", "data-language"}


@pytest.fixture
def page(visit, url):
    page = visit(url)
    page.evaluate(SHOW)
    return page


def code(text, language=""):
    return f'<pre data-language="{language}"><code>{text}</code></pre>'


FORMATTED = {
    "# A\n### B *c* ##\nD\n===": "<h1>A</h1><h3>B <em>c</em></h3><h1>D</h1>",
    "a\r\nb\r\n\r\n---\r\nc": "<p>a\nb</p><hr><p>c</p>",
    "*a* **b** _c_ ~~d~~": "<p><em>a</em> <strong>b</strong> <em>c</em> <del>d</del></p>",
    "***a* b** **c *d***": "<p><strong><em>a</em> b</strong> <strong>c <em>d</em></strong></p>",
    "**Note:** 这是**重点**吗": "<p><strong>Note:</strong> 这是<strong>重点</strong>吗</p>",
    r"`*a*` `` b`c `` \*d\*": "<p><code>*a*</code> <code>b`c</code> *d*</p>",
    "a:\n```py\n# b\n\n\t*c*\n```\nd": "<p>a:</p>" + code("# b\n\n\t*c*", "py") + "<p>d</p>",
    "````\n```\na\n```\n````": code("```\na\n```"),
    "```js\nnot yet closed": code("not yet closed", "js"),
    "a\n\n    b\n      c": "<p>a</p>" + code("b\n  c"),
    "> a\nb\n> > c": "<blockquote><p>a\nb</p><blockquote><p>c</p></blockquote></blockquote>",
    "- a\n  - b\n\n* c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n   ```\n   b\n   ```\n7. c": (
        f'<ol><li value="3"><p>a</p>{code("b")}</li><li value="7"><p>c</p></li></ol>'
    ),
    "a | b\n:-:|--:\nc \\| d | *e* | f": (
        '<table><thead><tr><th class="center">a</th><th class="end">b</th></tr></thead><tbody><tr>'
        '<td class="center">c | d</td><td class="end"><em>e</em></td><td class="start">f</td>'
        "</tr></tbody></table>"
    ),
    "[*a*](https://b.test/c_(d))": '<p><a href="https://b.test/c_(d)"><em>a</em></a></p>',
    "(see http://a.test/b_c_.d).": (
        '<p>(see <a href="http://a.test/b_c_.d">http://a.test/b_c_.d</a>).</p>'
    ),
    "![a](http://b.test/c.png)": '<p><a href="http://b.test/c.png">a</a></p>',
}
LEFT_AS_TEXT = [
    "2*3*4 and x**2 + y**2 and (a+b)*(c+d)*(e) and a * b * c",
    "snake_case_name, имя_файла_тут, f(*args, **kwargs), ~5 to ~6, C:\\Users",
    "**not yet closed, `nor this, [nor](http",
    "#hashtag -1 1.5 a | b",
    "<script>alert(1)</script> <img src=x onerror=alert(1)> <!-- c --> &amp; &#60;",
    "[a](javascript:alert(1)) [b]( JaVaScRiPt:c) [d](data:text/html,e) [f](//g.test) [h](/health)",
]


def test_each_construct_is_formatted_and_all_else_stays_text(page):
    for source, expected in FORMATTED.items():
        markup = page.evaluate("source => show([source]).innerHTML", source)
        assert re.sub(r' (title|target|rel)="[^"]*"', "", markup) == expected
    for source in LEFT_AS_TEXT:
        shown = "source => [...show([source]).querySelectorAll('*')].map(it => it.textContent)"
        assert page.evaluate(shown, source) == [source]


FRAGMENTS = [
    *["\n", "\n", "\n", "\n\n", "\r\n", "\r", " ", " ", "  ", "    ", "\t", "\u2028", "\0", "é😀"],
    *["*", "**", "***", "_", "__", "~~", "`", "``", "```", "~~~", "\\", "# ", "## ", "> ", "- "],
    *["1. ", "23) ", "---", "===", "|", "|-|-|\n", "\n|:-|\n", "|k|l|\n", "[", "![", "]", "(", ")"],
    *["](http://x.test/", '](http://x.test "Y")', "](javascript:", "https://x.test", '"', "&lt;"],
    *["<b>", "<img src=x>", "</p>", *"ABCDEFGH"],
]
EXAMINE = """(pieces) => {
  const whole = show([pieces.join("")]);
  const elements = [...whole.querySelectorAll("*")];
  const textOf = (it) => it.data ?? [
    it.dataset.language, ...[...it.childNodes].map(textOf), it.textContent !== it.title && it.title
  ].filter(Boolean).join("");
  return {
    whole: whole.innerHTML,
    streamed: show(pieces).innerHTML,
    tags: elements.map((it) => it.localName),
    attributes: elements.flatMap((it) => it.getAttributeNames()),
    links: [...whole.querySelectorAll("a")].map((it) => it.getAttribute("href")),
    nested: whole.querySelectorAll("a a").length,
    text: textOf(whole),
  };
}"""


def test_any_text_gives_safe_elements_loses_no_word_and_streams_to_the_same(page):
    rng, cases, seen = random.Random(0), [], set()
    for _ in range(3000):
        source = "".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 60)))
        step = rng.randrange(1, 5)
        cases.append([source[start : start + step] for start in range(0, len(source), step)])
    results = page.evaluate(f"cases => cases.map({EXAMINE})", cases)
    for pieces, result in zip(cases, results, strict=True):
        source, capitals = "".join(pieces), iter(result["text"])
        assert result["streamed"] == result["whole"], source
        assert all(map(TAGS.fullmatch, result["tags"])), source
        assert set(result["attributes"]) <= ATTRIBUTES, source
        assert all(re.match("https?://", link) for link in result["links"]), source
        assert not result["nested"], source
        assert all(letter in capitals for letter in re.findall("[A-Z]", source)), source
        seen.update(result["tags"])
    assert seen >= {"h1", "hr", "pre", "blockquote", "ul", "ol", "td", "a", "em", "strong", "del"}


# Each would take a careless parser quadratic time, which at this length is minutes, or overflow
# its stack.
RUNS = ["*a ", "*a _b ", "**a*", "[", "[a](http://(", "http://.", "`a``", "> ", "- ", "1. a\n"]
RUNS += [" ", "\n", "#", "|", "|-", "|\n", "`", "\\", "a* ", " #", "![[]()", "> a\nb\n"]


@pytest.mark.parametrize("start", ["", "# ", "- a\n", "a|b\n-|-\n"])
def test_hostile_text_of_any_length_is_parsed(page, start):
    depth = """async ([start, runs]) => {
      const { parseBlocks } = await import("./page/markdown.js");
      const deepest = (nodes = []) =>
        nodes.reduce((most, node) => Math.max(most, 1 + deepest(node.children)), 0);
      const texts = runs.map((run) => start + run.repeat(200_000 / run.length) + "a");
      return texts.map((text) => deepest(parseBlocks(text.split("\\n"))));
    }"""
    assert max(page.evaluate(depth, [start, RUNS])) < 100


@pytest.mark.parametrize("unit", ["some words\n\n", "- an item\n", "one long line "])
def test_the_text_parsed_while_streaming_grows_no_faster_than_the_reply(page, unit):
    parsed = """([unit, count]) => {
      const { split } = String.prototype;
      let characters = 0;
      String.prototype.split = function (...rest) {
        characters += this.length;
        return split.apply(this, rest);
      };
      show(Array(count).fill(unit).flatMap((text) => [...text]));
      String.prototype.split = split;
      return characters;
    }"""
    short, long = (page.evaluate(parsed, [unit, count]) for count in (200, 800))
    assert 0 < long < 6 * short


def test_a_reply_is_formatted_while_it_streams_if_origins_are_hidden(visit, url, go_on):
    page = visit(url)
    page.get_by_role("switch").uncheck()
    submit(page, "chat", "the", limit=40)
    formatted = page.locator(".formatted p")
    expect(formatted).to_contain_text("0123456789")
    formatted.evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 2, p.firstChild, 5)")
    go_on.set()
    finished(page)
    assert page.evaluate("getSelection().toString()") == "234"


def test_the_switch_changes_the_look_alone_and_nothing_loads(visit, url, say):
    wide = "w" * 45
    say(source := f"# A\n![b]({url}/c.png) <img src=d>\n```\n{wide}\n```\n|{wide}|\n|-|")
    page, asked = visit(url, **PHONE), []
    page.on("request", lambda request: asked.append(request.url))
    submit(page, "chat", "the", limit=300)
    reply = finished(page)
    expect(reply.get_by_role("heading")).to_be_hidden()
    page.get_by_role("switch").tap()
    expect(reply.get_by_role("heading")).to_have_text("A")
    expect(reply.get_by_role("link", name="b")).to_have_attribute("rel", "noreferrer")
    expect(reply.locator(".answer")).to_be_hidden()
    assert page.locator("#chat-view .scroller").evaluate("it => it.scrollWidth <= it.clientWidth")
    with page.expect_request("**/page/reply") as sent:
        submit(page, "chat", "next", limit=1)
    assert sent.value.post_data_json["messages"][1]["content"] == source
    assert all("/page/" in address for address in asked)
