import io

import numpy as np
import pandas as pd
import pytest

from sb3_sail.demonstrations import DemonstrationError, Demonstrations
from sb3_sail.demonstrations.readers import table_files

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = """episode,obs_0,obs_1,action_0,reward,terminated
0,0.5,1.25,1,-1.0,False
0,1.5,2.25,0,-2.0,True
1,2.5,3.25,2,-3.0,False
"""
EXPECTED = [([[0.5, 1.25], [1.5, 2.25]], [1, 0], [-1, -2], True), ([[2.5, 3.25]], [2], [-3], False)]


def contents(demonstrations):
    return [
        (e.observations.tolist(), e.actions.ravel().tolist(), e.rewards.tolist(), e.terminated) for e in demonstrations
    ]


@pytest.fixture(params=[2, 1000], ids=["in chunks", "whole"])
def load(tmp_path, request, monkeypatch):
    monkeypatch.setattr(table_files, "_ROWS_PER_CHUNK", request.param)

    def load(text, encoding="utf-8", **arguments):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return Demonstrations.load(tmp_path / "a.csv", **arguments)

    return load


AS_SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "capitals": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , ").replace("obs_", "Obs "),
    "title": "Recorded on Monday, by hand\n\n" + CLEAN,
    "empty last column": CLEAN.replace("\n", ",\n"),
    "flags as numbers": CLEAN.replace("False", "").replace("True", "1"),
    "named episodes": CLEAN.replace("\n0,", "\nsecond,").replace("\n1,", "\nfirst,"),
    "episodes 1.1 and 1.10": CLEAN.replace("\n0,", "\n1.1,").replace("\n1,", "\n1.10,"),
    "other names": CLEAN.replace("episode", "episode_index").replace("terminated", "dones").replace("action", "acts"),
    "a flag that stays on": CLEAN.replace("-1.0,False", "-1.0,True"),
    "a comma in a note": CLEAN.replace(",", ";").replace("\n", ";well, yes\n"),
    "no episode column": "".join(line.partition(",")[2] for line in CLEAN.splitlines(keepends=True)),
    "index column": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_tables_as_people_save_them(load, form):
    assert contents(load(AS_SAVED[form])) == EXPECTED


def test_parquet_and_data_frames_with_the_episode_as_index(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN)).set_index("episode").assign(terminated=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, tmp_path / "a.parquet"):
        assert contents(Demonstrations.load(source)) == [(*parts[:3], False) for parts in EXPECTED]


def test_points_beside_a_late_decimal_comma_separate_thousands(load):
    (episode,) = load("obs_0;action\n" + "1;0\n" * 60 + "1.250,5;0\n1.000.000;0\n")
    assert episode.observations[-3:, 0].tolist() == [1, 1250.5, 1e6]


def test_a_cell_may_hold_a_matrix(tmp_path):
    actions = np.arange(12.0).reshape(3, 4, 1)
    pd.DataFrame({"obs": [[0.0, 1.0]] * 3, "action": actions.tolist()}).to_parquet(tmp_path / "a.parquet")
    np.testing.assert_array_equal(Demonstrations.load(tmp_path / "a.parquet")[0].actions, actions[..., 0])


def test_columns_sort_by_number(load):
    numbers = sorted(map(str, range(12)))
    (episode,) = load(",".join(f"obs_{number}" for number in numbers) + "\n" + ",".join(numbers))
    np.testing.assert_array_equal(episode.observations, [range(12)])


def test_other_names_are_given_as_arguments(load):
    text = CLEAN.replace("episode,obs_0,obs_1,action_0", "Run,x,X,push")
    assert contents(load(text, columns={"observations": ["x", "X"], "actions": "push", "episode": "run"})) == EXPECTED
    with pytest.warns(UserWarning, match="no actions column.*push"):
        assert not load(text, columns={"observations": ["x", "X"], "episode": "run"}).has_actions
    with pytest.raises(DemonstrationError, match=r"0 of the columns .* are called 'y'"):
        load(text, columns={"observations": ["x", "y"]})
    with pytest.raises(DemonstrationError, match=r"keys \['obs'\]"):
        load(CLEAN, columns={"obs": ["x"]})


@pytest.mark.parametrize("flags", [("True", ""), ("False", "True")])
def test_a_closing_row_without_an_action_is_the_last_observation(load, flags):
    episode = load(CLEAN.replace("True", "{}\n0,8,9,,,{}".format(*flags)))[0]
    assert contents([episode]) == [([[0.5, 1.25], [1.5, 2.25], [8, 9]], [1, 0], [-1, -2], True)]


REFUSED = {
    "line 5 has 'high' in column 'obs_0'": "\n" + CLEAN.replace("2.5,", "high,"),
    "line 3 has a blank or NaN in column 'obs_1'": CLEAN.replace("2.25", ""),
    "line 2 has a blank or NaN in column 'action_0'": CLEAN.replace("1.25,1", "1.25,"),
    "line 3 has 'maybe' in column 'terminated'": CLEAN.replace("True", "maybe"),
    "line 2 is marked as an end": CLEAN.replace("True", "no").replace("False", "True"),
    "line 4 has no episode": CLEAN.replace("\n1,", "\n,"),
    "line 5 goes back to an earlier episode": CLEAN + "0,1,1,1,1,False\n",
    "line 3 has a step that does not follow": CLEAN.replace("reward", "step"),
    "does not match the header.*line 3": CLEAN.replace("2.25", "2,25"),
    "does not match the header.*line 2": CLEAN.replace(".", ","),
    "does not match the header.*line 4": CLEAN.replace("3.25", "3,25"),
    "same decimal mark": CLEAN.replace(",", ";").replace("2.25", "2,250"),
    "line 3 has '1.250'.*thousands": AS_SAVED["decimal commas"].replace("1,5", "1.250").replace("0,5", "3"),
    "repeat or a gap": CLEAN.replace("obs_1", "OBS_0"),
    r"\['obs_0', 'obs_2'\]": CLEAN.replace("obs_1", "obs_2"),
    "found the columns .*'x_0'.* expected .*obs_0": CLEAN.replace("obs", "x"),
    "no steps": CLEAN.splitlines()[0],
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_place(load, message):
    with pytest.raises(DemonstrationError, match=rf"a\.csv: .*{message}"):
        load(REFUSED[message])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_names_with_units_in_any_usual_encoding(load, encoding):
    text = AS_SAVED["decimal commas"].replace("obs_0;obs_1", "Außen °C;Preis €")
    assert contents(load(text, encoding, columns={"observations": ["Außen °C", "Preis €"]})) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("name", ["€", "Preis €", "µ", "m²", "ä", "°C"])
def test_a_sign_in_a_short_table(load, encoding, name):
    for names in ([name, "y"], ["y", name]):
        assert load(",".join(names) + "\n0.5,0.25\n1,2\n", encoding, columns={"observations": names}).n_steps


def test_the_only_sign_may_come_late(tmp_path):
    text = "episode,obs,action,note\n" + f"a,1,1,{'x' * 2**16}\n" * 17 + "ä,2,1,\nö,3,1,\n"
    (tmp_path / "a.csv").write_bytes(text.encode("cp1252"))
    assert [episode.n_steps for episode in Demonstrations.load(tmp_path / "a.csv")] == [17, 1, 1]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (CLEAN + "Total,4.5,6.75,3,-6.0,1\n", 5),
        (CLEAN + "\nGrand Total:,,,,-6.0,\n", 6),
        (CLEAN + ",Sum,6.75,3,-6.0,\n", 5),
        (CLEAN.replace("\n1,", "\n0 Total,2,3.5,1,-3,1\n1,"), 4),
        (CLEAN + "Average of all runs,1.5,2.25,1,-2,\n", 5),
        (CLEAN + "Totals (3 steps),4.5,6.75,3,-6.0,1\n", 5),
        (CLEAN + "\nMean,1.5,2.25,1,-2,\nStd. dev.,1,1,1,1,\n", 6),
        (CLEAN.replace("\n", ",\n") + ",1.5,2.25,1,-2,,Average\n", 5),
        (AS_SAVED["index column"] + "TOTAL,1,4.5,6.75,3,-6.0,1\n", 5),
        (AS_SAVED["decimal commas"] + "Summe;4,5;6,75;3;-6;\n", 5),
    ],
)
def test_a_total_row_is_no_episode(load, text, line):
    loaded = load(text)
    assert contents(loaded) == EXPECTED
    assert f"episode {int(line > 4)}: line {line} sums up other rows" in loaded.inferred[0]


def test_a_total_row_in_any_language_shows_in_its_sums(load):
    rows = "".join(f"{step // 5},{step},1\n" for step in range(10))
    assert [episode.n_steps for episode in load(f"episode,obs,action\n{rows}Yhteensä,45,10\n")] == [5, 5]
    assert [episode.n_steps for episode in load(f"episode,obs,action\n{rows}2,44,10\n")] == [5, 5, 1]


def test_an_episode_may_be_called_mean(load):
    assert contents(load(CLEAN.replace("\n0,", "\nmean,"))) == EXPECTED
    assert contents(load(CLEAN.replace("\n1,", "\nMax,"))) == EXPECTED


def test_a_blank_action_beside_the_reset_shows_that_actions_come_late(load):
    text = "episode,obs_0,obs_1,action,reward,done\n0,0.5,1.25,,,0\n0,1.5,2.25,1,-1,0\n0,8,9,0,-2,1\n"
    assert contents(load(text)) == [([[0.5, 1.25], [1.5, 2.25], [8, 9]], [1, 0], [-1, -2], True)]


def test_large_files_are_refused(load):
    with pytest.raises(DemonstrationError, match="max_bytes"):
        load(CLEAN, max_bytes=10)
