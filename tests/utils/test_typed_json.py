from typing import NotRequired, TypedDict

import pytest

from hf_ladder.utils.typed_json import check_json


class Inner(TypedDict):
    share: float | None


class Outer(TypedDict):
    rows: list[Inner]
    names: NotRequired[dict[str, int]]


@pytest.mark.parametrize(
    ("good", "bad", "error"),
    [
        ({"rows": [], "new": 1}, {"new": 1}, KeyError),
        ({"rows": [{"share": None}, {"share": 1}]}, {"rows": [{"share": "1"}]}, TypeError),
        ({"rows": [], "names": {"a": 1}}, {"rows": [], "names": {"a": 1.5}}, TypeError),
        ({"rows": [{"share": 2**40}]}, {"rows": [{"share": 2**70}]}, ValueError),
    ],
)
def test_json_is_checked_against_its_type(good, bad, error):
    check_json(good, Outer, "the file")
    with pytest.raises(error):
        check_json(bad, Outer, "the file")
