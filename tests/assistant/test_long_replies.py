"""Long replies are read in bounded pieces, and read the same as short ones."""

import pytest

from tests.assistant.support import DAYS, FORMATS, called, parse, template, vocabulary

BLANK = " \n" * 1500


@pytest.mark.parametrize("size", [1, 7, 1024, 10**6])
def test_long_runs_of_whitespace_and_many_calls_are_read_the_same_in_any_pieces(size):
    sign, write = FORMATS["hermes"]
    plan = vocabulary("text").plan(template(sign + "<think>", ""))

    def read(text):
        return parse(plan, [text[start : start + size] for start in range(0, len(text), size)])

    assert read(BLANK) == ("", BLANK, [], "stop")
    assert read(f"{BLANK}<thi{BLANK}") == ("", f"{BLANK}<thi{BLANK}", [], "stop")
    assert read(f"a<tool_call>{BLANK}b") == ("", f"a<tool_call>{BLANK}b", [], "stop")
    assert read(f"{BLANK}<think>a</think>{write([DAYS])}{BLANK}") == called(DAYS, reasoning="a")
    assert read(write([DAYS] * 100)) == called(*[DAYS] * 100)
