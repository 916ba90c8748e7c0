from collections import Counter

from tests.state.differential import compare


def outcomes(folder, seeds, drift, **options):
    found = Counter()
    for seed in seeds:
        try:
            found[compare(folder / str(seed), seed, drift, **options)] += 1
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    return found


def test_an_unchanged_script_gets_what_torch_gives_it_and_no_warning(tmp_path):
    assert outcomes(tmp_path, range(60), drift=False) == {"equal": 60}


def test_a_run_whose_state_has_drifted_gets_what_was_saved_or_is_told(tmp_path):
    assert outcomes(tmp_path, range(150), drift=True).keys() == {"equal", "told", "refused"}
