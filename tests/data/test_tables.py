"""A table as a spreadsheet saves it gives the same data as its clean twin, or a named cause."""

import numpy as np
import pandas as pd
import pytest

import fedlib as fl
from fedlib.data.tables import sheets

from support import patients

pytestmark = pytest.mark.filterwarnings("ignore:no test set")
ROLES = {"label_column": "diagnosis", "client_column": "hospital"}
ROWS = patients()


def same(data):
    clean = fl.load(ROWS, **ROLES)
    return (data.digest, data.class_names) == (clean.digest, clean.class_names)


def csv(rows=ROWS, **options):
    return rows.to_csv(index=False, **options)


def dated(form):
    return ROWS.assign(admitted=pd.to_datetime(ROWS["admitted"]).dt.strftime(form))


def dosed(spell):
    return ROWS.assign(dose=ROWS["dose"].map(spell, na_action="ignore"))


SAVED = {
    "plain": csv(),
    "tabs": csv(sep="\t"),
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "a byte-order mark and CRLF": "\ufeff" + csv(lineterminator="\r\n"),
    "a title": "Patients, spring\n\n" + csv(),
    "a padded title and empty rows": "Patients;;;;;;\n;;;;;;\n"
    + csv(sep=";").replace("\nP00009", "\n;;;;;;\n\nP00009"),
    "spaces and capitals": csv(ROWS.rename(columns=lambda name: f" {name.title()} ")).replace(
        ",daily", ", Daily ", 9
    ),
    "question marks": csv(na_rep="?"),
    "NA": csv(na_rep="NA"),
    "thousands": csv(dosed("{:,.2f}".format)),
    "continental thousands": csv(
        dosed(lambda v: f"{v:,.2f}".translate({44: ".", 46: ","})), sep=";"
    ),
    "a unit": csv(dosed("{} mg".format)),
    "day first": csv(dated("%d.%m.%Y")),
    "month first": csv(dated("%m/%d/%y")),
    "an index": ROWS.to_csv(),
    "other column order": csv(ROWS.iloc[:, ::-1]),
}


@pytest.mark.parametrize("habit", SAVED)
def test_text_files(habit, tmp_path):
    (tmp_path / "rows.csv").write_bytes(SAVED[habit].encode())
    assert same(fl.load(tmp_path / "rows.csv", **ROLES))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_encodings(encoding, tmp_path):
    (tmp_path / "rows.csv").write_bytes(csv().replace(",ill", ",fièvre").encode(encoding))
    assert fl.load(tmp_path / "rows.csv", **ROLES).class_names == ("fièvre", "well")


def test_excel_and_parquet(tmp_path):
    typed = ROWS.assign(admitted=pd.to_datetime(ROWS["admitted"]))
    with pd.ExcelWriter(tmp_path / "rows.xlsx") as book:
        pd.DataFrame({"About": ["made up"]}).to_excel(book, sheet_name="notes")
        typed.to_excel(book, sheet_name="rows", index=False, startrow=2, startcol=1)
    typed.to_parquet(tmp_path / "rows.parquet")
    assert same(fl.load(tmp_path / "rows.xlsx", **ROLES))
    assert same(fl.load(tmp_path / "rows.parquet", **ROLES))


def test_a_file_for_each_client_in_its_own_dialect(tmp_path):
    dialects = [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}]
    for (name, rows), options in zip(ROWS.groupby("hospital"), dialects, strict=True):
        shuffled = rows.drop(columns="hospital").sample(frac=1, axis=1, random_state=len(rows))
        shuffled.to_csv(tmp_path / f"{name}.csv", index=False, **options)
    data = fl.load(tmp_path, label_column="Diagnosis")
    assert same(data)
    assert set(data.clients) == {"east", "north", "south"}
    (tmp_path / "west.csv").write_text(
        csv(ROWS.drop(columns="hospital").rename(columns={"age": "agr"}))
    )
    with pytest.raises(fl.InputError, match="'age' that .*west.csv lacks"):
        fl.load(tmp_path, label_column="diagnosis")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (
            csv(ROWS.assign(age=["<18", *ROWS["age"][1:]])),
            "row 2, column 'age': '<18' is not a number",
        ),
        (csv(dosed(lambda v: f"{v:,.0f}")), "'dose'.* decimals or thousands"),
        (csv(ROWS.assign(admitted=["01/02/2024", "03/04/2024"] * 120)), "day or their month"),
        (csv(ROWS.assign(diagnosis=ROWS["dose"])), "too many for classes"),
        (csv(ROWS.assign(hospital=[None, *ROWS["hospital"][1:]])), "1 rows name no client"),
        (csv().replace("dose", "Age"), "2 columns called 'age'"),
        (csv().replace("P00007,", "P00007,,"), "under no column"),
        (csv().replace("diagnosis", "outcome"), "no 'diagnosis'.*outcome"),
        ("", "rows.csv"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_what_is_ambiguous_is_named(text, named, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(fl.InputError, match=named):
        fl.load(tmp_path / "rows.csv", **ROLES)


def test_each_column_is_treated_as_the_display_says_from_training_rows_alone():
    train, test = ROWS[:200].copy(), ROWS[200:].assign(dose=np.nan, smokes="pipe")
    train.loc[0, "diagnosis"] = None
    with pytest.warns(UserWarning, match="1 train samples have no label"):
        data = fl.load(train.assign(note=1), test.assign(note=1), ignore=["note"], **ROLES)
    x = pd.DataFrame(data.x_test, columns=data.preparation.inputs)
    assert x["dose"].tolist() == pytest.approx([train["dose"][1:].median()] * 40)
    assert x["dose: missing"].all()
    assert not x.filter(like="smokes").any(axis=None)
    assert x["admitted"][0] == (pd.Timestamp(ROWS["admitted"][200]) - pd.Timestamp(0)).days
    for said in (
        "id: left out",
        "note: left out",
        "admitted: a date",
        "smokes: an input for each of 3",
    ):
        assert said in repr(data)
    assert "age: 55" in fl.load(ROWS, categories=["age"], **ROLES).preparation.inputs


def test_one_patients_visits_stay_on_one_side():
    visits = pd.concat(
        [ROWS.assign(who=np.arange(240) / 2, dose=ROWS["dose"] + visit) for visit in range(3)]
    )
    data = fl.load(visits, **ROLES)
    who = data.preparation.inputs.index("who")
    assert not set(data.x_train[:, who]) & set(data.x_test[:, who])


def test_a_table_beyond_the_limit_is_refused_unread(tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text(csv())
    monkeypatch.setattr(sheets, "MOST_BYTES", 999)
    monkeypatch.delattr(sheets, "_read_text")
    with pytest.raises(fl.InputError, match="limit"):
        fl.load(tmp_path / "rows.csv", **ROLES)


@pytest.mark.parametrize(
    ("files", "clients", "tested"),
    [
        ("train external_test", "", 40),
        ("north_train north_test south_train south_test", "north south", 80),
        ("data1 data2 2021", "2021 data1 data2", 24),
        ("part-0 part-1", "", 16),
    ],
)
def test_files_names_give_splits_and_clients(files, clients, tested, tmp_path):
    for seed, name in enumerate(files.split()):
        patients(40, seed).drop(columns=["hospital", "id"]).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    data = fl.load(tmp_path, label_column="diagnosis")
    assert (sorted({*(data.clients if clients else data.clients or ())}), len(data.y_test)) == (
        clients.split(),
        tested,
    )


def test_a_file_that_could_be_a_client_or_a_test_set_is_refused(tmp_path):
    for name in ("north", "final_test"):
        ROWS.drop(columns="hospital").to_csv(tmp_path / f"{name}.csv", index=False)
    with pytest.raises(fl.InputError, match="'final_test'.*layout='clients'"):
        fl.load(tmp_path, label_column="diagnosis")
    assert len(set(fl.load(tmp_path, label_column="diagnosis", layout="clients").clients)) == 2
