"""Models that were saved from tables, in format 2, answer as they did when they were saved."""

import json
from pathlib import Path

import pytest

import fedlib as fl

pytestmark = pytest.mark.filterwarnings("ignore:.*'cigar' is a category that training never saw")
SAMPLES = Path(__file__).parent / "formats" / "run-2-tables"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.mark.parametrize("name", ["shared", "personal"])
def test_units_decimal_commas_dates_categories_and_gaps_are_read_as_they_were(name):
    model, expected = fl.load_model(SAMPLES / name), EXPECTED[name]
    assert model.predict_proba(SAMPLES / "new.csv")[:, 0] == pytest.approx(expected["file"], 1e-6)
    assert model.predict_proba(EXPECTED["row"])[0, 0] == pytest.approx(expected["row"], 1e-6)
    assert list(model.predictions(SAMPLES / "new.csv")) == expected["columns"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [("5 Sept 2021", "2021-09-05"), ("03/25/2021", "2021-03-25"), ("05/03/2021", "2021-03-05")]
    + [("25.03.2021 01:00:00 +0100", "2021-03-25")],
)
def test_a_date_may_have_any_form(written, meant):
    table, row = fl.load_model(SAMPLES / "shared").preparation, EXPECTED["row"]
    assert (table(row | {"seen": written}) == table(row | {"seen": meant})).all()
