"""A schema is inferred by the documented rules, and then applied strictly."""

import json
import pickle
import re
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import fedlib as fl
from fedlib import cli
from fedlib.data import holdout, sources
from fedlib.data.preparation import Standardise
from fedlib.data.tables.columns import Summariser, Table
from fedlib.data.tables.sheets import Misfit, Sheet
from fedlib.store.files import as_json
from fedlib.sweeps.tasks import Task

pytestmark = pytest.mark.filterwarnings("ignore:no test set", "ignore:.*is no input")
N = 120


def people(count=N, **columns):
    rng = np.random.default_rng(0)
    usual = {
        "age": rng.integers(20, 90, count),
        "sex": rng.choice(["F", "M"], count),
        "label": rng.choice(["ill", "well"], count),
    }
    return pd.DataFrame(usual | {name: np.resize(own, count) for name, own in columns.items()})


@pytest.fixture
def saved(tmp_path):
    def save(rows, name="rows.csv", tail="", **options):
        text = rows if isinstance(rows, str) else rows.to_csv(**{"index": False} | options)
        (tmp_path / name).write_text(text + tail, "utf-8")
        return tmp_path / name

    return save


def size(data):
    return len(data.y_train) + len(data.y_test)


def in_given_order(data, name):
    x = np.concatenate([data.x_train, data.x_test])
    return x[np.argsort(data.given_rows), data.preparation.inputs.index(name)]


def on_both_sides(data, ids):
    ids, cut = np.asarray(ids)[data.given_rows], len(data.y_train)
    return set(ids[:cut]) & set(ids[cut:])


# Rows


def test_a_row_that_spells_the_header_is_a_sample_only_if_its_class_has_others(saved):
    words = pd.DataFrame({"smoker": ["smoker", "no"] * 30, "label": ["label", "other", "x"] * 20})
    assert size(fl.load(saved(words))) == 60
    for rows in (people(), people().drop(columns="age")):
        with pytest.raises(fl.InputError, match="row 122.*header"):
            fl.load(saved(rows.to_csv(index=False) * 8))


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ({9: "30,a"}, "row 13 .* header's 3 cells"),
        ({9: "30,x,y,a"}, "row 13 .* header's 3 cells"),
        ({9: '30,"open,a', 40: '31,5",b'}, "quote in row 13 "),
        ({9: "30,5,x,"}, "row 13 .* header's 3 cells"),
        ({59: "Total,x,a"}, "row 63.*looks like a total"),
        ({0: "kg,cm,class"}, "row 4.*looks like a total"),
        ({58: "2970,x,30"}, "row 62.*looks like a total"),
        ({9: '30,"open,a'}, "row 13 .* stray quote"),
        ({2: '30,"two\nlines",a', 9: "old,x,a"}, "row 14, column 'age': 'old'"),
        ({9: "30,#REF!,a"}, "row 13, column 'note': '#REF!'"),
        ({59: "2970,,Summe"}, "row 63.*'Summe' looks like a total"),
        ({20: "Subtotal,,7"}, "row 24.*'7' looks like a total"),
        ({20: ",,see the notes"}, "row 24.*looks like a total or a note"),
    ],
)
def test_a_row_that_does_not_fit_is_named_as_an_editor_numbers_it(lines, named, saved):
    rows = [lines.get(i, f"{20 + i * 7 % 50},{'xy'[i % 3 > 0]},{'ab'[i % 2]}") for i in range(60)]
    with pytest.raises(fl.InputError, match=named):
        fl.load(saved("\n".join(["A title", "", "age,note,label", *rows])))


def test_row_names_without_a_name_shift_nothing(saved):
    with pytest.raises(fl.InputError, match="row 2 .*row names"):
        fl.load(saved(people(), "rows.tsv", sep="\t", index=True, index_label=False))
    with pytest.raises(fl.InputError, match="row 2 .*row names"):
        fl.load(saved(people(remark=None), index=True, index_label=False))
    trailing = people().to_csv(index=False).replace("\n", ",\n").replace("label,", "label")
    assert fl.load(saved(trailing)).digest == fl.load(people()).digest


def test_every_row_gets_an_answer_but_a_blank_line_is_no_row(saved):
    table = fl.load(people()).preparation
    assert len(table(saved("age,sex\n30,F\n,\n\n  \n80,M\n"))) == 3


def test_a_workbooks_hidden_sheets_are_passed_over_and_its_errors_are_no_gaps(tmp_path):
    path = tmp_path / "rows.xlsx"
    with pd.ExcelWriter(path) as writer:
        people(40).to_excel(writer, sheet_name="old", index=False)
        people().to_excel(writer, sheet_name="new", index=False)
        writer.book["old"].sheet_state = "hidden"
        writer.book["new"]["A3"] = None
    assert size(fl.load(path)) == N
    for cell, content in [("A5", "#N/A"), ("A5", "=A2+1"), ("B5", "#REF!"), ("C5", "=C2")]:
        book = openpyxl.load_workbook(path)
        book["new"][cell] = content
        book.save(tmp_path / "bad.xlsx")
        with pytest.raises(fl.InputError, match="row 5.*#ERROR!"):
            fl.load(tmp_path / "bad.xlsx")


def test_a_single_columns_blank_line_is_a_row(saved):
    table = fl.load(people().drop(columns="sex")).preparation
    assert len(table(saved("age\n30\n\n40\n\n"))) == 3


def test_notes_titles_and_empty_rows_change_nothing(saved):
    rows = people(note=["a, b, c, d\ne", "x"])
    text = "Target,diagnosis,,\n" + rows.to_csv(index=False) + ",,,\n"
    data = fl.load(saved(text))
    assert (data.digest, data.notes) == (fl.load(rows).digest, [])


def test_another_encoding_is_refused(tmp_path):
    people(label=["患者、", "健康"]).to_csv(tmp_path / "rows.csv", encoding="shift_jis")
    with pytest.raises(fl.InputError, match="save it as UTF-8"):
        fl.load(tmp_path / "rows.csv")


def test_an_index_with_a_name_and_merged_cells_are_columns(tmp_path):
    rows = people(patient_id=WHO, ward=[*"wxyz"]).set_index(["patient_id", "ward"])
    rows.to_excel(tmp_path / "rows.xlsx")
    for given in (rows, tmp_path / "rows.xlsx"):
        assert fl.load(given).digest == fl.load(rows.reset_index()).digest


# Columns

DAYS = pd.date_range("2021-01-01", periods=N, freq="3D")


@pytest.mark.parametrize(
    "form",
    ["%d%b%Y", "%d%b%Y:%H:%M:%S", "%d %B %Y %H:%M", "%b %d, %Y", "%d-%b-%y", "%Y/%m/%d"]
    + ["%d/%m/%Y %H:%M:%S.000", "%m/%d/%Y %I:%M %p", "%d.%m.%y", "%Y-%m-%dT%H:%M:%SZ"]
    + ["%m/%d/%Y 01:00:00 +0100"],
)
def test_dates(form, saved):
    data = fl.load(saved(people(seen=DAYS.strftime(form))))
    assert in_given_order(data, "seen").tolist() == (DAYS - pd.Timestamp(0)).days.tolist()


def test_a_doubt_about_dates_is_settled_by_the_line_that_the_refusal_names(saved, tmp_path):
    path, out = saved(people(born=["01/02/55", "03/04/75"])), tmp_path / "schema.toml"
    result = CliRunner().invoke(cli.app, ["schema", str(path), "--out", str(out)])
    assert "keep one of `formats" in str(result.exception)
    out.write_text(out.read_text("utf-8").replace(', "%m/%d/%y"', ""), "utf-8")
    with pytest.raises(fl.InputError, match="'01/02/55' could be in either century"):
        fl.load(path, schema=out)
    out.write_text(out.read_text("utf-8") + "last_year = 2020\n", "utf-8")
    born = in_given_order(fl.load(path, schema=out), "born")[0]
    assert born == (pd.Timestamp("1955-02-01") - pd.Timestamp(0)).days
    assert "edited" in str(
        CliRunner().invoke(cli.app, ["schema", str(path), "--out", out]).exception
    )


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["−1.5", "(2)", "3"], [-1.5, -2, 3]),
        (["€1.234,5", "-€2", "€0,5"], [1234.5, -2, 0.5]),
        (["24 kg/m2", "31.5 kg/m2"], [24, 31.5]),
        (["TRUE", "false"], [1, 0]),
        (["1 year", "2 years"], [1, 2]),
        (["1 days 12:00:00", "0 days 06:00:00", "18:00:00"], [1.5, 0.25, 0.75]),
    ],
)
def test_numbers(written, meant, saved):
    data = fl.load(saved(people(x=written)))
    assert in_given_order(data, "x")[: len(meant)].tolist() == meant


@pytest.mark.parametrize(
    "values",
    [["0", "1", "3+"], ["1st", "3rd"], ["+", "-"], ["AA", "Aa", "aa"], ["mild", "none"]]
    + [
        ["2", "4", "more"],
        ["1A", "2A"],
        ["01", "23", "46", "7p"],
        ["1:40", "1:160"],
        ["1,000", "1", "3+"],
        [*"1234567", "8+"],
    ],
)
def test_a_handful_of_codes_are_categories(values):
    inputs = fl.load(people(x=values)).preparation.inputs
    assert {name[3:] for name in inputs if name.startswith("x")} == set(values)


@pytest.mark.parametrize(
    "values",
    [[*range(1, 11), "1O"], ["60 kg", "70 kg", "132 lb"], [f"{n} mW" for n in range(9)] + ["3 MW"]],
)
def test_a_stray_cell_among_a_few_numbers_is_refused(values):
    with pytest.raises(Misfit, match=f"'{values[-1]}' .*`categories`"):
        fl.load(people(x=values))


def test_a_decimal_point_is_never_taken_to_part_thousands(saved):
    rows = people(b=["1,5", "2,5"]).assign(a=[1.125, 2.375, "?"] * (N // 3))
    data = fl.load(rows)
    assert in_given_order(data, "a")[:2].tolist() == [1.125, 2.375]
    with pytest.raises(Misfit, match="'1.125' has a point.*cell$"):
        data.preparation(saved(rows.assign(b=1)))
    with pytest.raises(Misfit, match="'1,25' is not a number"):
        fl.load(people(a=["1,234.5"])).preparation(people(a=["1,25", "1.5"]))


def test_a_frame_and_its_files_are_read_alike(saved, tmp_path):
    rows = people(flag=[True, False], stay=pd.to_timedelta(np.arange(N) * 5, "h"), seen=DAYS)
    rows["postcode"] = ["01234", "43210"] * (N // 2)
    rows.to_parquet(tmp_path / "rows.parquet")
    table = fl.load(rows, categories=["postcode"]).preparation
    for given in (saved(rows), pd.read_csv(saved(rows)), tmp_path / "rows.parquet"):
        assert np.array_equal(table(given), table(rows))


@pytest.mark.parametrize(
    ("north", "south"),
    [(["60 kg", "70 kg"], ["132 lb", "154 lb"]), (["45%", "5%"], [0.45, 0.05]), ([0, 1], [*"ny"])],
)
def test_sites_that_write_a_column_differently_are_refused(north, south, saved, tmp_path):
    saved(people(x=north), "north.csv")
    saved(people(x=south), "south.csv")
    with pytest.raises(fl.InputError, match="'x' holds .*north.csv but .*south.csv"):
        fl.load(tmp_path)


def test_a_misfit_gives_its_column_apart_from_its_row_and_value():
    table = fl.load(people(weight=["60 kg", "70 kg"])).preparation
    row = {"age": 50, "sex": "F"}
    assert np.array_equal(table(row | {"weight": 70}), table(row | {"weight": "70kg"}))
    with pytest.raises(Misfit, match="row 0, column 'weight': '154 lb'") as refusal:
        table(row | {"weight": "154 lb"})
    assert pickle.loads(pickle.dumps(refusal.value)).column == "weight"


def test_a_column_that_is_empty_in_training_moves_no_prediction():
    data = fl.load(people(dose=np.nan), people(dose=[5.5, 900]))
    assert data.preparation.inputs == ["age", "sex: F", "sex: M"]


# Classes


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (["Yes", "Yes", "yes", "No", "No", "NO"], ("No", "Yes")),
        (["AA", "Aa", "aa"], ("AA", "Aa", "aa")),
        (["hid", "hId", "had", "hAd"], ("hAd", "hId", "had", "hid")),
        (["mild", "none"], ("mild", "none")),
        (["Android", "Android", "android", "iOS"], ("Android", "iOS")),
        (["-2", "-1", "0", "1"], ("-2", "-1", "0", "1")),
        (["0", "1.0", "1", ".", "none", "-1"], ("0", "1")),
        (["-1", "1"], ("-1", "1")),
        (range(20), tuple(map(str, range(20)))),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no label")
def test_classes(written, classes, saved):
    assert fl.load(saved(people(label=list(written)))).class_names == classes


@pytest.mark.parametrize(
    "written",
    [[*"YyNn"], ["01", "1", "2"], [0.5, 1.5, 2.25], range(40, 60), [1] * 30 + [*range(2, 15)]]
    + [["AABB", "AABb", "AAbb", "CCDD"], ["1,000", "1", "2"], ["True", "False", "1", "0"]],
)
def test_what_may_not_be_classes_is_refused_unless_it_is_named_in_categories(written):
    rows = people(860, label=list(written))
    with pytest.raises(fl.InputError, match="name 'label' in `categories`"):
        fl.load(rows)
    assert fl.load(rows, categories=["label"]).classes == len(set(written))


@pytest.mark.parametrize("written", [["-1", "0", "1"], ["NA", "AS", "EU"], ["None", "1", "2"]])
@pytest.mark.filterwarnings("ignore:.*have no label")
def test_a_mark_that_could_be_a_class_is_named_and_can_be_kept(written):
    with pytest.warns(UserWarning, match=f"'{written[0]}'.* mean no label.*`categories`"):
        assert fl.load(people(label=written)).classes == 2
    assert set(fl.load(people(label=written), categories=["label"]).class_names) == set(written)


def test_a_short_stay_is_no_class():
    with pytest.raises(fl.InputError, match="counts or measurements"):
        fl.load(people(length_of_stay=range(9)), label_column="length_of_stay")


@pytest.mark.parametrize(
    ("south", "tail", "named"),
    [(["benign", "malign"], "", "several ways"), ([0, 1], "5000,F,60\n", "looks like a total")],
)
def test_sites_invent_no_classes(south, tail, named, saved, tmp_path):
    saved(people(label=[0, 1]), "north.csv", tail)
    saved(people(label=south), "south.csv", tail)
    with pytest.raises(fl.InputError, match=named):
        fl.load(tmp_path)


def test_a_rare_class_is_tested_if_it_can_be_and_otherwise_said_not_to_be():
    rows = people(client=[*"abc"], label="well")
    rows.loc[[7, 50], "label"] = "ill"
    assert all(set(fl.load(rows, seed=seed).y_test) == {0, 1} for seed in range(8))
    rows.loc[50, "label"] = "well"
    with pytest.warns(UserWarning, match="too rare to be tested: 'ill'"):
        fl.load(rows)


# People

WHO = np.repeat(np.random.default_rng(1).permutation(9000)[: N // 4], 4)


@pytest.mark.parametrize(
    ("name", "ids", "options"),
    [
        ("patient_nbr", WHO, {}),
        ("SubjectID", WHO % 7, {}),
        ("USUBJID", WHO, {}),
        ("household_id", WHO, {}),
        ("patient_id", WHO, {"ignore": ["patient_id"]}),
        ("patient_id", WHO, {"categories": ["patient_id"]}),
        ("who", [f"P{number}" for number in WHO], {}),
        ("who", [f"P{number}" for number in WHO], {"ignore": ["who"]}),
        ("who", [f"{'CP'[number % 2]}{number}" for number in WHO], {}),
        ("who", WHO, {"group_column": "Who"}),
        ("patient_id", WHO, {"group_column": "visit_id"}),
        ("subject", [*WHO[:-4], *["207a"] * 4], {}),
        *((name, WHO, {}) for name in ("case", "RID", "childid", "nhs_number", "nr")),
    ],
)
def test_people_stay_on_one_side_across_sites(name, ids, options):
    rows = people(client=["a", "b"], visit_id=np.arange(N) // 2, **{name: ids})
    is_person = name.lower().startswith(("patient", "subject", "usubj"))
    data = fl.load(rows if is_person else rows.drop(columns="visit_id"), **options)
    assert data.preparation.inputs == ["age", "sex: F", "sex: M"]
    assert not on_both_sides(data, ids)


@pytest.mark.parametrize("name", ["patient_paid", "lipid", "PT", "NO", "family_member_num"])
def test_a_measurement_is_no_id(name):
    assert name in fl.load(people(**{name: WHO % 90})).preparation.inputs


def test_what_may_be_an_id_is_never_silently_an_input():
    assert "x" not in fl.load(people(x=np.arange(N) ** 2)).preparation.inputs
    for column in (
        {"ward_id": [1, 2, 3]},
        {"x": np.sort(WHO)},
        {"x": WHO + 10**8},
        {"name": [*"abcde"]},
        {"x": [f"P{n:02}" for n in range(15)]},
    ):
        with pytest.warns(UserWarning, match="looks like an id, but is an input"):
            fl.load(people(**column))
    with pytest.raises(fl.InputError, match="'dog_id' and 'vet_id'.*group_column"):
        fl.load(people(dog_id=WHO, vet_id=np.arange(N) % 30))


def test_a_guess_that_removes_a_column_or_groups_by_it_is_announced():
    with pytest.warns(UserWarning, match="'dose' is no input, and groups no rows"):
        fl.load(people(dose=np.arange(N) ** 2))
    with pytest.warns(UserWarning, match="'case' is no input, and keeps its rows together"):
        fl.load(people(case=WHO))
    assert (
        "diag: I10"
        in fl.load(people(600, diag=[f"I{n}" for n in range(10, 40)])).preparation.inputs
    )


def test_ids_are_judged_over_all_files(saved, tmp_path):
    for year in ("2020", "2021"):
        saved(people(person=[0, 1], firm=7 * np.arange(N)), f"{year}.csv")
    data = fl.load(tmp_path)
    assert "person" in data.preparation.inputs
    assert not on_both_sides(data, np.tile(np.arange(N), 2))


def test_copies_and_people_of_several_clients_stay_on_one_side():
    twice = pd.concat([people(60, dose=np.arange(60) / 7)] * 2).assign(patient_id=[*range(119), 59])
    assert not on_both_sides(fl.load(twice), np.tile(np.arange(60), 2))
    chained = twice.assign(patient_id=np.r_[np.arange(60) // 2, 30 + np.arange(1, 61) // 2])
    assert len(fl.load(chained).y_test) < N / 3
    with pytest.raises(fl.InputError, match="2 people"):
        fl.load(people(client=[*"abcd"], patient_id=[1, 1, 2, 2]))


def test_people_stay_together_in_subsets_validation_and_folds():
    rows = people(client=["a", "b", "b"], patient_id=WHO, marker=WHO + 0.5)
    with pytest.warns(UserWarning, match="8 of the given test rows share an id"):
        data = fl.load(rows, rows[:8], size=100)
    federation = fl.Federation(data, validation=True)
    chosen, marker = federation.dataset, data.preparation.inputs.index("marker")
    assert not set(chosen.x_train[:, marker]) & set(chosen.x_test[:, marker])
    folds = pd.Series(federation.folds(3))
    assert folds.groupby(np.asarray(chosen.x_train[:, marker])).nunique().max() == 1
    assert set(folds) == {0, 1, 2}


def test_clients_who_are_people_can_still_be_scored():
    with pytest.warns(UserWarning, match="each client is one person"):
        data = fl.load(people(client=[*"abc"], subject_id=[1, 2, 3]))
    assert set(data.test_clients) == {*"abc"}


def test_folds_are_even_and_a_site_can_deal_its_own():
    rng = np.random.default_rng(0)
    labels, owners = rng.integers(3, size=500), rng.integers(4, size=500)
    folds = holdout.folds(labels, owners, count=5, seed=3)
    for rows in (owners, [owners, labels]):
        assert np.ptp(pd.crosstab(rows, folds).to_numpy(), axis=1).max() == 1
    own = owners == 2
    assert (holdout.folds(labels[own], count=5, seed=3) == folds[own]).all()
    assert (holdout.folds(labels, owners, count=5, seed=4) != folds).any()


def test_a_sweep_draws_a_hold_out_for_each_seed(saved, tmp_path):
    path, read = saved(people(client=["a", "b"])), {}
    jobs = [fl.Job(fl.Federation(path, seed=seed), "fedavg") for seed in (0, 1)]
    digests = [Task(job, tmp_path, False, False, read).data_digest for job in jobs]
    assert digests == [job.federation.source.digest for job in jobs]


def test_the_seed_draws_the_hold_out(saved):
    path, already = saved(people(client=["a", "b"])), {}
    digests = [sources.load_once(path, seed, already).digest for seed in (0, 1, 0)]
    assert digests[0] == digests[2] != digests[1] == fl.Federation(path, seed=1).dataset.digest


# The schema's file, and preparation


def test_a_saved_schema_reads_the_same_data_and_obeys_edits(saved, tmp_path):
    rows = people(site=["a", "b"], dose=["5,5 mg", "7,25 mg", "?"], score=[1, 2, -99], mrn=WHO)
    path, file = saved(rows), tmp_path / "schema.toml"
    data = fl.load(path, client_column="site")
    data.schema.save(file)
    assert fl.Schema.load(file) == data.schema
    assert fl.load(path, schema=file, client_column="site").digest == data.digest
    for said in ("Clients: a (", "Classes: ill (", "Read as missing: '?' (40)", "a number, in mg"):
        assert said in repr(data)
    text = file.read_text("utf-8")
    file.write_text(text.replace("[columns.score]", "[columns.score]\nmissing = [-99]"), "utf-8")
    assert in_given_order(fl.load(path, schema=file), "score: missing").sum() == 40
    for other, named in [
        (rows.assign(sex="female"), "row 0, column 'sex': 'female' is not among"),
        (rows.replace("ill", "sick"), "'sick' is not among the label's"),
        (rows.drop(columns="mrn"), "lack the column 'mrn'"),
    ]:
        with pytest.raises(Misfit, match=named):
            fl.load(other, schema=file)
    with pytest.raises(fl.InputError, match="the schema differs"):
        fl.load(path, schema=file, ignore=["age"])


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[columns.a", "not a usable schema"),
        ('[columns.a]\nrole = "lable"', "did you mean 'label'"),
        ('[columns.a]\nkind = "number"\nunits = "kg"', "did you mean 'unit'"),
        ('[columns.a]\nkind = "category"\ncategories = "x"', "must be a list"),
        ('[columns.a]\nkind = "number"\nunit = 5', "must be text"),
        ('[columns.a]\nkind = "number"\ncategories = [5]', "takes no `categories`"),
        ('[columns.a]\nkind = "date"\nformats = ["%Q"]', "must be like"),
        (
            '[columns.label]\nrole = "label"\ncategories = ["ill", "well"]\n'
            '[columns.sx]\nrole = "client"',
            "lack the column 'sx'",
        ),
        ('[columns.a]\nkind = "number"', "no column with `role"),
        ("format = 9", "newer fedlib"),
    ],
)
def test_a_mistake_in_a_schema_is_named(text, named, saved):
    with pytest.raises(fl.InputError, match=named):
        fl.load(people(), schema=saved(text, "schema.toml"))


def test_sites_that_send_only_counts_get_the_simulations_preparation():
    rng = np.random.default_rng(0)
    rows = people(301, client=[*"aabc"], ward=[*"xy"] * 40 + ["z"])
    rows = rows.assign(a=rng.normal(size=301) * 1e6, b=-rng.lognormal(size=301).round(1))
    rows.loc[::7, "a"] = np.nan
    data = fl.load(rows, rows)
    own = [data.schema.read_inputs(Sheet(name, site)) for name, site in rows.groupby("client")]

    def ask(question):
        sent = json.loads(as_json(question))
        return [json.loads(as_json(Summariser(data.schema, x).answer(sent))) for x in own]

    table = Table.merged(data.schema, ask)
    assert table == data.preparation == Table.from_dict(json.loads(as_json(table.to_dict())))
    assert [e.fill for e in table.encodings[:3]] == rows[["a", "age", "b"]].median().tolist()
    summaries = [Standardise.summarise(torch.tensor(table.encode(x))) for x in own]
    merged, pooled = Standardise.merged(json.loads(as_json(summaries))), data.tensors[0].double()
    assert merged.mean[0].tolist() == pytest.approx(pooled.mean(0).tolist(), rel=1e-4)
    assert merged.deviation[0, 0].item() == pytest.approx(pooled[:, 0].numpy().std(), rel=1e-5)


def test_rare_categories_are_pooled_and_their_names_are_not_saved(tmp_path):
    rows = people(client=["a", "b"], job=["clerk", "nurse"] * 57 + ["spy"] * 4 + ["poet"] * 2)
    run = fl.train(fl.Federation(fl.load(rows, rows[:20])), "fedavg", fl.Recipe("mlp:4", 1))
    fl.save(run, tmp_path)
    assert not re.search("spy|poet", (tmp_path / "run.json").read_text())
    table = fl.load_model(tmp_path).preparation
    with warnings.catch_warnings(action="error"):
        x = table(rows[:3].assign(job=["spy", "unheard of", "Nurse"]))
    assert x[:, table.inputs.index("job: (rare)")].tolist() == [1, 1, 0]


def test_test_rows_shape_no_input():
    train = people(job=["a", "b"] * 59 + ["a", "spy"], grade=range(10))
    data = fl.load(train, people(job=["spy", "secret"], grade=1))
    assert not re.search("spy|secret", str(data.schema))
    with pytest.raises(Misfit, match="'oops' is not a number"):
        fl.load(train, train.assign(grade="oops"))
    held_out = fl.load(people(label=["ill", "well"], job=["a", "b"] * 57 + ["a"] + ["spy"] * 5))
    assert "job: spy" not in held_out.preparation.inputs
    assert "spy" not in str(held_out.preparation.to_dict())


def test_a_split_or_client_column_can_be_ignored():
    data = fl.load(people(split=["train", "test"], client=[*"ab"]), ignore=["split", "client"])
    assert (data.held_out, data.clients) == (True, None)


def test_validation_rows_do_not_move_the_median():
    rows = people(client=1, dose=np.random.default_rng(0).lognormal(size=N))
    rows.loc[::7, "dose"] = np.nan
    data = fl.Federation(fl.load(rows), validation=True).dataset
    dose, gaps = np.asarray(data.x_train)[:, 1:3].T
    assert set(dose[gaps == 1]) == {np.median(dose[gaps == 0])}
    assert data.preparation({"age": 1, "sex": "F", "dose": None})[0, 1] == dose[gaps == 1][0]


def test_a_validation_split_of_one_class_is_refused():
    rows = people(client=1, split=["train"] * 80 + ["validation"] * 20 + ["test"] * 20)
    rows.loc[80:99, "label"] = "well"
    with pytest.raises(fl.InputError, match="one class"):
        fl.Federation(fl.load(rows), validation=True).dataset  # noqa: B018
