from sb3_sail.experiments.arguments import parse_assignments


def test_values_are_read_and_never_evaluated():
    texts = ["a=1e-3", "b=None", "c=False", "d=mlp", "e.f={g: [1, 2E2]}", "e.h=1_000", "i=print(1)", "j=x=y"]
    expected = {"a": 0.001, "b": None, "c": False, "d": "mlp", "e": {"f": {"g": [1, 200.0]}, "h": 1000}}
    assert parse_assignments(texts) == expected | {"i": "print(1)", "j": "x=y"}
