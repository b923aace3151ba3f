"""Pipelines whose stages lie in different processes. Adds to CHECKS."""

import tf_dtensor_rewrite as dr
from tests.cluster.checks import assert_holds, check, halves
from tests.stages import chain, check_failure, check_training, meshes


@check
def a_pipeline_trains_with_fsdp_in_its_stages(folder):
    path = halves()
    for schedule, laps in (("zero_bubble", 1), ("interleaved", 2)):
        config = dr.Config(microbatches=5, schedule=schedule)
        check_training(chain(path * laps), path * laps, config, 38, ("x", None), assert_holds)


@check
def a_failure_in_one_stage_ends_the_call_in_all(folder):
    for failing in (0, 3):
        check_failure(meshes(4, 1), failing, dr.Config(microbatches=4), assert_holds)
