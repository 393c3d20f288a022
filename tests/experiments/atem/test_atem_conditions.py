import pytest

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.conditions import Conditions, resolve_conditions


def test_explicit_options_override_the_preset():
    assert resolve_conditions("default") == Conditions(None, None, "tags")
    assert resolve_conditions("dcvc") == Conditions(96, 32, "dcvc")
    assert resolve_conditions("dcvc", frame_count=10, intra_period=96) == Conditions(10, 96, "dcvc")
    assert resolve_conditions("dcvc", intra_period=0) == Conditions(96, None, "dcvc")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["dcvd"], "'dcvc'"), (["dcvc", 0], "test_frames"), (["dcvc", 1, -1], "intra_period")]
)
def test_invalid_conditions_are_rejected(arguments, message):
    with pytest.raises(UsageError, match=message):
        resolve_conditions(*arguments)
