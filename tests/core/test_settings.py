import numpy as np
import pytest

import proposal_jax as pj
from proposal_jax.cli.flags import parse_setting_flags
from proposal_jax.methods.cascade.layout import Layout


def test_parse_setting_flags_text_becomes_typed_settings():
    flags = {
        "eta": "2/3",
        "mirror": "False",
        "classes": "cat, dog",
        "overlap": "none",
        "segments": "4",
        "margin": None,
    }
    assert pj.CascadeSettings(**parse_setting_flags(flags)) == pj.CascadeSettings(
        eta=2 / 3, mirror=False, classes=("cat", "dog"), overlap=None, segments=4
    )


def test_settings_numpy_number_is_stored_as_builtin():
    assert type(pj.CascadeSettings(filter_size=np.int64(4)).filter_size) is int


@pytest.mark.parametrize(
    "change",
    [
        {"eta": 1},
        {"eta": np.nan},
        {"eta": "x"},
        {"eta": None},
        {"filter_size": 2.5},
        {"segments": 3},
        {"classes": "cat"},
        {"mirror": "no"},
        {"stage1_solver": "l3"},
        {"stretch": False},
    ],
    ids=str,
)
def test_settings_invalid_value_is_named(change):
    with pytest.raises(pj.InputError, match=next(iter(change))):
        pj.CascadeSettings(**change)


def test_layout_mosaic_past_limit_is_refused():
    with pytest.raises(pj.InputError, match="limit"):
        Layout(pj.CascadeSettings(eta=0.85, min_side=4, filter_size=16))
