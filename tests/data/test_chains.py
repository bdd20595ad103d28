"""Random chains of `Dataset` operations give the rows that plain lists do."""

import pytest

from chain_reference import DatasetChain, seeded_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run_chain(seed, folder):
    with seeded_run(seed, folder) as run:
        DatasetChain.random(run, most_steps=2).take_steps(3)


@pytest.mark.parametrize("first_seed", range(0, 90, 30))
def test_random_chains_against_the_reference(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 30):
        run_chain(seed, tmp_path)
