import html
import re

from hypothesis import given
from hypothesis import strategies as st

from nemo_like.logging import printable
from nemo_like.markup import speech, tag
from nemo_like.viewer.render import section


@given(st.text("<>&\"' =/ab\u202e\x00"))
def test_any_text_stays_text(text):
    match = re.fullmatch(r'<p title="([^"<>]*)">([^<>]*)</p>', tag("p", [text], title=text))
    assert [html.unescape(part) for part in match.groups()] == [printable(text)] * 2


def test_a_fault_in_one_section_is_a_plain_message_there(caplog):
    assert "That failed (division by zero)" in section("Sum", lambda: 1 / 0)
    assert "Traceback" in caplog.text


def test_a_text_runs_in_the_direction_of_most_of_its_words():
    for text, direction in (("iPhone را دیروز خریدم", "rtl"), ("سلام means hello", "ltr"), ("12", "auto")):
        assert f'dir="{direction}"' in speech("div", [tag("del", word + " ") for word in text.split()], None)
