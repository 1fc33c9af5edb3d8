import pytest


@pytest.mark.parametrize("name", ["moe_block", "expert_parallel", "moe_fine_tune"])
@pytest.mark.exhaustive
def test_it_runs_and_is_silent_under_the_sanitizer(name, python, root):
    assert "matches" in python(root / "examples" / f"{name}.py", TILEKIT_SANITIZE=1).stdout
