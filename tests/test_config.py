import pytest

import tf_dtensor_rewrite as dr


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("collectives", "nccl"),
        ("uneven", "drop"),
        ("fuse", "no"),
        ("bf16_max_group_size", -1),
        ("bf16_max_group_size", 2.5),
        ("bf16_max_group_size", True),
        ("oplist", [1]),
        ("oplist", 3),
        ("cluster_policy", "by_mesh"),
        ("after_pass", 1),
    ],
)
def test_a_bad_option_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=f"Config.{field} is"):
        dr.Config(**{field: value})


def test_every_spelling_of_an_oplist_gives_one_config():
    assert len({dr.Config(oplist="tf.AddV2, Sub"), dr.Config(oplist=["AddV2", "tf.Sub"])}) == 1
